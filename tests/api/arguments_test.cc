#include <numeric>

#include "tests/support/ranks.h"

namespace tutti::test {
namespace {

TEST(Arguments, AreRefusedByNameBeforeAnythingIsWritten) {
  run_ranks(layout("memory"), 3, [](Communicator& comm) {
    std::vector<float> data(64);
    std::iota(data.begin(), data.end(), comm.rank());
    const std::vector<float> before = data;
    const auto at = [&](size_t first, size_t count) { return Buffer{&data[first], count}; };
    const Buffer ints{data.data(), 4, DataType::i32};
    const auto refused = [&](const std::vector<std::string>& words,
                             const std::function<void()>& call) {
      expect_error(ErrorCode::invalid_argument, words, call);
      EXPECT_EQ(data, before);
      std::array one{1};
      comm.allreduce(one);
      EXPECT_EQ(one[0], 3);
    };

    refused({"null", "count of 4"}, [&] { comm.allreduce({static_cast<float*>(nullptr), 4}); });
    refused({"out is null"}, [&] { comm.allreduce(at(0, 4), {static_cast<float*>(nullptr), 4}); });
    refused({"count of -1"}, [&] { comm.allreduce({data.data(), -1}); });
    refused({"not aligned for f32"}, [&] {
      comm.allreduce({reinterpret_cast<char*>(data.data()) + 1, 4, DataType::f32});
    });
    refused({"unknown type"}, [&] { comm.allreduce({data.data(), 4, static_cast<DataType>(99)}); });
    refused({"root is 3", "0 to 2"}, [&] { comm.broadcast(data, 3); });
    refused({"root is -1"}, [&] { comm.reduce(at(0, 4), at(4, 4), -1); });
    refused({"op is bit_xor", "f32"}, [&] { comm.allreduce(data, {.op = Op::bit_xor}); });
    refused({"op is avg", "boolean"}, [&] {
      comm.allreduce({data.data(), 4, DataType::boolean}, {.op = Op::avg});
    });
    refused({"in and out overlap"}, [&] { comm.allreduce(at(0, 8), at(4, 8)); });
    refused({"in has 8", "out has 9"}, [&] { comm.allreduce(at(0, 8), at(8, 9)); });
    refused({"in is i32", "out is f32"}, [&] { comm.allreduce(ints, at(8, 4)); });
    refused({"scale", "i32"}, [&] { comm.allreduce(ints, {.scale = 2}); });
    refused({"scale"}, [&] { comm.broadcast(data, 0, {.scale = 2}); });
    refused({"timeout"}, [&] { comm.barrier({.timeout = -1s}); });
    refused({"stream", "host"}, [&] { comm.allreduce(data, {.stream = nullptr}); });
    refused({"once for each rank"}, [&] { comm.allgather(at(0, 4), at(8, 11)); });
    refused({"once for each rank"}, [&] { comm.reduce_scatter(at(0, 11), at(16, 4)); });
    refused({"multiple of the ranks"}, [&] { comm.alltoall(at(0, 8), at(8, 8)); });
    refused({"in-place form"},
            [&] { comm.allgather(at((comm.rank() + 1UL) % 3 * 4, 4), at(0, 12)); });
    refused({"counts has 2 entries"}, [&] { comm.allgatherv(at(0, 1), at(8, 2), {1, 1}); });
    refused({"out has 4", "make it 3"}, [&] { comm.allgatherv(at(0, 1), at(8, 4), {1, 1, 1}); });
    refused({"counts has a count"}, [&] {
      comm.reduce_scatterv(at(0, 1), at(8, 1), {SIZE_MAX, 1, 1});
    });
    refused({"send itself"}, [&] { comm.alltoallv(at(0, 3), at(8, 6), {1, 1, 1}, {2, 2, 2}); });
    refused({"peer is 3"}, [&] { comm.send(data, 3); });
    refused({"peer is -1"}, [&] { comm.send(data, any_source); });
    refused({"tag"}, [&] { comm.recv(data, 0, {.tag = -1}); });
    refused({"overlaps"}, [&] { comm.exchange({{at(0, 8), 0}}, {{at(7, 8), 1}}); });
    refused({"replicas is empty"}, [&] { comm.allreduce_multi({}); });
    refused({"replica 1 is f32 x 5"}, [&] { comm.allreduce_multi({{at(0, 4)}, {at(8, 5)}}); });
    refused({"replicas overlap"}, [&] { comm.allreduce_multi({{at(0, 4)}, {at(3, 4)}}); });
    refused({"root_replica"}, [&] { comm.broadcast_multi({{at(0, 4)}}, comm.rank(), 1); });
    refused({"buffer 1 is i32"}, [&] { comm.allreduce_batch({at(8, 4), ints}); });
    refused({"buffers overlap"}, [&] { comm.allreduce_batch({at(0, 4), at(8, 4), at(11, 4)}); });
    refused({"buffers overlap"}, [&] { comm.allreduce_batch({at(8, 4), at(40, 0), at(5, 4)}); });
    refused({"twice"}, [&] { comm.subgroup({0, 1, 2, 1}); });
    refused({"does not list this rank"}, [&] { comm.subgroup({}); });
    refused({"rank 1", "cannot allocate"},
            [&] { comm.allocate(comm.rank() == 1 ? size_t{1} << 60 : 64); });
  });
}

TEST(Arguments, AMovedFromCommunicatorSaysSo) {
  Communicator comm = Communicator::connect(0, 1, "file:///unused");
  const Communicator other = std::move(comm);
  // NOLINTNEXTLINE(bugprone-use-after-move)
  expect_error(ErrorCode::invalid_argument, {"moved from"}, [&] { comm.barrier(); });
}

}  // namespace
}  // namespace tutti::test
