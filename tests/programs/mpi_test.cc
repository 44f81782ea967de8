// The same calls through tutti and through MPI, under mpirun.

#include <mpi.h>
#include <unistd.h>

#include <numeric>
#include <random>

#include <gtest/gtest.h>
#include <tutti/mpi.h>

namespace tutti {
namespace {

// Per-rank counts in both libraries' forms.
struct Counts {
  std::vector<size_t> ours;
  std::vector<int> sizes{ours.begin(), ours.end()};
  std::vector<int> starts = [this] {
    std::vector<int> sums(sizes.size());
    std::exclusive_scan(sizes.begin(), sizes.end(), sums.begin(), 0);
    return sums;
  }();
  size_t total = starts.back() + sizes.back();
};

template <class T>
void compare_all(Communicator& comm, MPI_Datatype type, Op op, MPI_Op their_op,
                 std::mt19937& shared) {
  const int rank = comm.rank();
  const size_t ranks = comm.size();
  const size_t n = shared() % (shared() % 4 == 0 ? 40'000 : 100);
  const int count = static_cast<int>(n);
  const int root = static_cast<int>(shared() % ranks);
  std::vector<size_t> table(ranks * ranks);
  for (size_t& entry : table) entry = shared() % (n + 1);
  const auto line = [&](size_t first, size_t step) {
    std::vector<size_t> counts(ranks);
    for (size_t i = 0; i < ranks; ++i) counts[i] = table[first + i * step];
    return Counts{counts};
  };
  const Counts parts = line(0, 1);
  const Counts sent = line(rank * ranks, 1);
  const Counts taken = line(rank, ranks);
  const size_t own = parts.ours[rank];

  // Small whole numbers, so that the order of operations cannot matter.
  std::mt19937 random(shared() + rank);
  std::vector<T> input(n * ranks + 1);
  for (T& value : input) value = static_cast<T>(1 + random() % 9);
  const T* in = input.data();
  MPI_Comm world = MPI_COMM_WORLD;
  const Options options{.op = op};
  const auto compare = [&](const char* what, auto ours, auto theirs) {
    std::vector<T> a = input;
    std::vector<T> b = input;
    ours(a.data());
    theirs(b.data());
    EXPECT_TRUE(a == b) << what << ", " << name(op) << ", count " << n << ", rank " << rank;
  };

  compare(
      "allreduce",
      [&](T* out) {
        comm.allreduce({in, n}, {out, n}, options);
      },
      [&](T* out) { MPI_Allreduce(in, out, count, type, their_op, world); });
  compare(
      "broadcast",
      [&](T* out) {
        comm.broadcast({out, n}, root);
      },
      [&](T* out) { MPI_Bcast(out, count, type, root, world); });
  compare(
      "reduce",
      [&](T* out) {
        comm.reduce({in, n}, {out, n}, root, options);
      },
      [&](T* out) { MPI_Reduce(in, out, count, type, their_op, root, world); });
  compare(
      "allgather",
      [&](T* out) {
        comm.allgather({in, n}, {out, n * ranks});
      },
      [&](T* out) { MPI_Allgather(in, count, type, out, count, type, world); });
  compare(
      "reduce_scatter",
      [&](T* out) {
        comm.reduce_scatter({in, n * ranks}, {out, n}, options);
      },
      [&](T* out) { MPI_Reduce_scatter_block(in, out, count, type, their_op, world); });
  compare(
      "alltoall",
      [&](T* out) {
        comm.alltoall({in, n * ranks}, {out, n * ranks});
      },
      [&](T* out) { MPI_Alltoall(in, count, type, out, count, type, world); });
  compare(
      "gather",
      [&](T* out) {
        comm.gather({in, n}, {out, n * ranks}, root);
      },
      [&](T* out) { MPI_Gather(in, count, type, out, count, type, root, world); });
  compare(
      "scatter",
      [&](T* out) {
        comm.scatter({in, n * ranks}, {out, n}, root);
      },
      [&](T* out) { MPI_Scatter(in, count, type, out, count, type, root, world); });
  compare(
      "allgatherv",
      [&](T* out) {
        comm.allgatherv({in, own}, {out, parts.total}, parts.ours);
      },
      [&](T* out) {
        MPI_Allgatherv(in, parts.sizes[rank], type, out, parts.sizes.data(), parts.starts.data(),
                       type, world);
      });
  compare(
      "reduce_scatterv",
      [&](T* out) {
        comm.reduce_scatterv({in, parts.total}, {out, own}, parts.ours, options);
      },
      [&](T* out) { MPI_Reduce_scatter(in, out, parts.sizes.data(), type, their_op, world); });
  compare(
      "gatherv",
      [&](T* out) {
        comm.gatherv({in, own}, {out, parts.total}, parts.ours, root);
      },
      [&](T* out) {
        MPI_Gatherv(in, parts.sizes[rank], type, out, parts.sizes.data(), parts.starts.data(), type,
                    root, world);
      });
  compare(
      "scatterv",
      [&](T* out) {
        comm.scatterv({in, parts.total}, {out, own}, parts.ours, root);
      },
      [&](T* out) {
        MPI_Scatterv(in, parts.sizes.data(), parts.starts.data(), type, out, parts.sizes[rank],
                     type, root, world);
      });
  compare(
      "alltoallv",
      [&](T* out) {
        comm.alltoallv({in, sent.total}, {out, taken.total}, sent.ours, taken.ours);
      },
      [&](T* out) {
        MPI_Alltoallv(in, sent.sizes.data(), sent.starts.data(), type, out, taken.sizes.data(),
                      taken.starts.data(), type, world);
      });
  const int next = (rank + 1) % comm.size();
  const int previous = (rank + comm.size() - 1) % comm.size();
  compare(
      "exchange",
      [&](T* out) {
        comm.exchange({{{in, n}, next}}, {{{out, n}, previous}});
      },
      [&](T* out) {
        MPI_Sendrecv(in, count, type, next, 0, out, count, type, previous, 0, world,
                     MPI_STATUS_IGNORE);
      });
}

TEST(Mpi, GivesTheSameResults) {
  Communicator comm = Communicator::from_environment();
  int rank = -1;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  ASSERT_EQ(comm.rank(), rank);
  std::mt19937 shared(comm.size());
  const std::vector<std::pair<Op, MPI_Op>> ops{
      {Op::sum, MPI_SUM},      {Op::product, MPI_PROD}, {Op::min, MPI_MIN},     {Op::max, MPI_MAX},
      {Op::bit_and, MPI_BAND}, {Op::bit_or, MPI_BOR},   {Op::bit_xor, MPI_BXOR}};
  for (const auto& [op, theirs] : ops) {
    compare_all<int32_t>(comm, MPI_INT32_T, op, theirs, shared);
    compare_all<uint64_t>(comm, MPI_UINT64_T, op, theirs, shared);
    if (op >= Op::bit_and) continue;
    compare_all<float>(comm, MPI_FLOAT, op, theirs, shared);
    compare_all<double>(comm, MPI_DOUBLE, op, theirs, shared);
  }
}

TEST(Mpi, ConnectDisturbsNoMessageOfTheProgram) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Comm reversed = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
  const int own = size - 1 - rank;
  int got = -1;
  MPI_Request anything = MPI_REQUEST_NULL;
  MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &anything);

  Communicator comm = mpi::connect(reversed);
  EXPECT_EQ(comm.rank(), own);
  int done = 0;
  MPI_Test(&anything, &done, MPI_STATUS_IGNORE);
  EXPECT_EQ(done, 0);
  std::vector sum{own + 1};
  comm.allreduce(sum);
  EXPECT_EQ(sum[0], size * (size + 1) / 2);

  MPI_Send(&own, 1, MPI_INT, (own + 1) % size, 5, reversed);
  MPI_Wait(&anything, MPI_STATUS_IGNORE);
  EXPECT_EQ(got, (own + size - 1) % size);
  MPI_Comm_free(&reversed);
  EXPECT_THROW(mpi::connect(MPI_COMM_NULL), Error);
}

}  // namespace
}  // namespace tutti

int main(int argc, char** argv) {
  alarm(240);
  MPI_Init(&argc, &argv);
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
