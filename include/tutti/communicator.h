#pragma once

// Communicator: connecting ranks, collectives, and point-to-point messages.

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <tutti/buffer.h>
#include <tutti/config.h>
#include <tutti/counters.h>
#include <tutti/export.h>
#include <tutti/memory.h>
#include <tutti/options.h>
#include <tutti/store.h>
#include <tutti/work.h>

namespace tutti {

/// One of a rank's several buffers in a `*_multi` call, as when one rank drives several GPUs.
/// Without a stream it uses the call's, or else the communicator's own stream for its GPU.
struct Replica {
  Buffer buffer;
  StreamView stream{};
};

/// The messages of an `exchange`.
struct Send {
  ConstBuffer in;
  int peer;
  int tag = 0;
};
struct Receive {
  Buffer out;
  int peer;
  int tag = 0;
};

class Communicator;

/// For <tutti/mpi.h> and tutti's own programs. Not part of the API.
namespace detail {
int count_hosts(const Communicator& comm);
/// Collective, for libtutti-nccl. Frees the collectives' scratch memory on the GPU, and brings it
/// back.
TUTTI_API void suspend(Communicator& comm);
TUTTI_API void resume(Communicator& comm);
/// Gathers `bytes` from every rank into `all`. Returns false at the timeout.
using Allgather = std::function<bool(const void* own, void* all, std::size_t bytes,
                                     std::chrono::milliseconds timeout)>;
TUTTI_API Communicator connect_through(int rank, int size, const Allgather& allgather,
                                       const Config& config);
}  // namespace detail

/// One rank of a group. All ranks make the same collective calls in the same order.
///
/// A call with no stream is done on return, unless it is `async`. A call with a stream is ordered
/// on that stream and returns at once. After any error but `invalid_argument` and `unsupported`
/// the communicator has failed, and every later call says why.
class TUTTI_API Communicator {
 public:
  /// Joins the job of torchrun, srun, mpirun or another PMIx or PMI launcher, or the one that
  /// TUTTI_RANK, TUTTI_SIZE and TUTTI_RENDEZVOUS describe. With none, this process is the only
  /// rank.
  static Communicator from_environment(const Config& config = {});
  /// `rendezvous` is "tcp://host:port", where rank 0 listens, "file:///directory", or what `invite`
  /// returned.
  static Communicator connect(int rank, int size, const std::string& rendezvous,
                              const Config& config = {});
  static Communicator connect(int rank, int size, Store& store, const Config& config = {});
  /// Like `ncclGetUniqueId`: starts a rendezvous server for one job in this process, which runs
  /// until the timeout. Pass the result, a secret of at most 127 characters, to all ranks by any
  /// means, as the `rendezvous` of `connect`.
  static std::string invite(const Config& config = {});

  Communicator(Communicator&&) noexcept;
  Communicator& operator=(Communicator&&) noexcept;
  /// Waits for this rank's queued calls, until their deadlines, and for their callbacks and the
  /// calls that those make. Call `abort()` first not to wait.
  ~Communicator();

  int rank() const;
  int size() const;

  Work allreduce(Buffer inout, const Options& options = {});
  Work allreduce(ConstBuffer in, Buffer out, const Options& options = {});
  Work broadcast(Buffer inout, int root, const Options& options = {});
  /// `out` is used only on the root.
  Work reduce(ConstBuffer in, Buffer out, int root, const Options& options = {});
  /// `out` holds `size()` times `in`, in rank order. In place, `in` is this rank's part of `out`.
  Work allgather(ConstBuffer in, Buffer out, const Options& options = {});
  /// `in` holds `size()` times `out`. In place, `out` is this rank's part of `in`.
  Work reduce_scatter(ConstBuffer in, Buffer out, const Options& options = {});
  /// As `allgather`, but `out` is used only on the root.
  Work gather(ConstBuffer in, Buffer out, int root, const Options& options = {});
  /// `in` holds `size()` times `out`, and is used only on the root.
  Work scatter(ConstBuffer in, Buffer out, int root, const Options& options = {});
  /// Part r of `in` goes to rank r, and part r of `out` comes from it. `in` may be `out`.
  Work alltoall(ConstBuffer in, Buffer out, const Options& options = {});
  /// Done once every rank has made the call. With a stream: once every rank's stream has reached
  /// it.
  Work barrier(const Options& options = {});

  /// As above, with rank r's part `counts[r]` elements long. All ranks pass the same counts.
  Work allgatherv(ConstBuffer in, Buffer out, const std::vector<std::size_t>& counts,
                  const Options& options = {});
  Work reduce_scatterv(ConstBuffer in, Buffer out, const std::vector<std::size_t>& counts,
                       const Options& options = {});
  Work gatherv(ConstBuffer in, Buffer out, const std::vector<std::size_t>& counts, int root,
               const Options& options = {});
  Work scatterv(ConstBuffer in, Buffer out, const std::vector<std::size_t>& counts, int root,
                const Options& options = {});

  /// This rank sends `in_counts[r]` elements to rank r, and receives `out_counts[r]` from it.
  Work alltoallv(ConstBuffer in, Buffer out, const std::vector<std::size_t>& in_counts,
                 const std::vector<std::size_t>& out_counts, const Options& options = {});

  /// An alltoallv in which only the sender knows its counts. They are buffers of one `i64` for each
  /// rank, in the same kind of memory as the data, and are read when the stream reaches the call.
  /// The call writes `out_counts`. Both `in` and `out` are packed in rank order, and may have room
  /// to spare. Counts that are negative or do not fit fail the communicator with `mismatch`.
  Work alltoallv_dynamic(ConstBuffer in, Buffer out, ConstBuffer in_counts, Buffer out_counts,
                         const Options& options = {});

  /// Adds the ranks' sum of `in` to `residual`. Then `out` is each row of that, times
  /// `1 / sqrt(mean of its squares + epsilon)`, times `weight`, which is one row long. For `f16`,
  /// `bf16` and `f32`. `in` may be `out`.
  Work allreduce_rms_norm(ConstBuffer in, Buffer residual, ConstBuffer weight, Buffer out,
                          float epsilon, const Options& options = {});

  /// Matches the peer's first pending `recv` with the same tag, which must have the same type and
  /// count. Like `MPI_Send`, it may wait until that receive is posted.
  Work send(ConstBuffer in, int peer, const Options& options = {});
  Work recv(Buffer out, int peer, const Options& options = {});
  /// Grouped sends and receives, as in an NCCL group or PyTorch's `batch_isend_irecv`. They
  /// progress together, so their order cannot deadlock.
  Work exchange(const std::vector<Send>& sends, const std::vector<Receive>& receives,
                const Options& options = {});

  /// Allreduces each buffer in place, fusing the small ones. All have one type and one location.
  Work allreduce_batch(const std::vector<Buffer>& buffers, const Options& options = {});

  /// Reduces all replicas of all ranks into every one of them. Ranks may differ in how many they
  /// have, except for `avg`.
  Work allreduce_multi(const std::vector<Replica>& replicas, const Options& options = {});
  /// Copies the root's replica number `root_replica` into every replica of every rank.
  Work broadcast_multi(const std::vector<Replica>& replicas, int root, int root_replica,
                       const Options& options = {});

  /// Collective. Allocates registered memory, which the other ranks on this host can access
  /// directly. It is not initialised.
  RegisteredMemory allocate(std::size_t bytes, Location where = Location::host());
  /// Collective. Registers `buffer`, like `ncclCommRegister`, so that the other ranks on this host
  /// can access it directly, if its kind of memory allows. The buffer must outlive the result.
  RegisteredMemory register_memory(Buffer buffer);

  /// Collective. Names this rank's GPUs and sets them up; otherwise the first device call does so.
  /// Set-up blocks, and so cannot be captured in a CUDA graph.
  void prepare(const std::vector<int>& devices);

  /// Collective. Ranks of one `color` form a new communicator, ordered by `key`, then by rank.
  Communicator split(int color, int key = 0);
  /// A new communicator of `ranks`, in that order. Only they call it, all with the same list.
  Communicator subgroup(const std::vector<int>& ranks);
  /// The same, with a default timeout of its own, which also limits the wait for the members.
  Communicator subgroup_with_timeout(const std::vector<int>& ranks,
                                     std::chrono::milliseconds timeout);

  /// Returns a working communicator of the surviving ranks, in their old order. Each survivor calls
  /// it once, usually after an error; if there was none, this communicator finishes its calls and
  /// then fails. Throws if this rank was left out, or if the ranks that called are not a majority
  /// of those not proven dead.
  Communicator shrink();
  /// For each rank, its number in the communicator that `shrink`, `split` or `subgroup` was called
  /// on. Otherwise 0, 1, 2, ...
  std::vector<int> parent_ranks() const;

  /// Any thread may call it, also after a failure.
  Counters counters() const;
  /// Throws if the communicator has failed.
  void check() const;
  /// Fails the communicator on every rank. Any thread may call it; it returns at once.
  void abort();
  /// Like `ncclCommFinalize`: waits for this rank's queued calls as the destructor does, but
  /// another thread may `abort()` meanwhile. Make no further calls. `check()` tells how they ended.
  void finalize();

 private:
  friend Communicator detail::connect_through(int, int, const detail::Allgather&, const Config&);
  friend int detail::count_hosts(const Communicator&);
  friend void detail::suspend(Communicator&);
  friend void detail::resume(Communicator&);
  class Impl;
  explicit Communicator(std::unique_ptr<Impl> impl) noexcept;
  Impl& impl() const;
  const Impl& view() const;

  std::unique_ptr<Impl> impl_;
};

}  // namespace tutti
