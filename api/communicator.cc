// The public methods, each of which only hands its arguments on.

#include "api/impl.h"

namespace tutti {

Communicator::Communicator(std::unique_ptr<Impl> impl) noexcept : impl_(std::move(impl)) {}
Communicator::Communicator(Communicator&&) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  const Communicator old(std::exchange(impl_, std::move(other.impl_)));
  return *this;
}

Communicator::~Communicator() {
  // In a forked child, closing would speak for the parent, and wait for threads that are not there.
  // And exit() destroys a static communicator even while another thread waits in one of its calls.
  if (impl_ && (impl_->fork_guard().is_inherited() || impl_->is_in_use()))
    std::ignore = impl_.release();
  // Here rather than only in ~Impl, since a WaitHook may call `abort()` during the wait.
  if (impl_) impl_->begin_closing();
}

const Communicator::Impl& Communicator::view() const {
  if (!impl_) throw_invalid("the communicator has been moved from");
  return *impl_;
}

Communicator::Impl& Communicator::impl() const {
  view().host_comm().health()->enter();
  return *impl_;
}

int Communicator::rank() const { return view().host_comm().rank(); }
int Communicator::size() const { return view().host_comm().size(); }
std::vector<int> Communicator::parent_ranks() const { return view().parent_ranks(); }
Counters Communicator::counters() const { return view().counters(); }

Work Communicator::allreduce(Buffer inout, const Options& options) {
  return impl().run({Collective::allreduce, inout, inout}, options);
}

Work Communicator::allreduce(ConstBuffer in, Buffer out, const Options& options) {
  return impl().run({Collective::allreduce, in, out}, options);
}

Work Communicator::broadcast(Buffer inout, int root, const Options& options) {
  return impl().run({Collective::broadcast, inout, inout, root}, options);
}

Work Communicator::reduce(ConstBuffer in, Buffer out, int root, const Options& options) {
  return impl().run({Collective::reduce, in, out, root}, options);
}

Work Communicator::allgather(ConstBuffer in, Buffer out, const Options& options) {
  return impl().run({Collective::allgather, in, out}, options);
}

Work Communicator::reduce_scatter(ConstBuffer in, Buffer out, const Options& options) {
  return impl().run({Collective::reduce_scatter, in, out}, options);
}

Work Communicator::gather(ConstBuffer in, Buffer out, int root, const Options& options) {
  return impl().run({Collective::gather, in, out, root}, options);
}

Work Communicator::scatter(ConstBuffer in, Buffer out, int root, const Options& options) {
  return impl().run({Collective::scatter, in, out, root}, options);
}

Work Communicator::alltoall(ConstBuffer in, Buffer out, const Options& options) {
  return impl().run({Collective::alltoall, in, out}, options);
}

Work Communicator::barrier(const Options& options) { return impl().barrier(options); }

Work Communicator::allgatherv(ConstBuffer in, Buffer out, const std::vector<size_t>& counts,
                              const Options& options) {
  return impl().run({Collective::allgather, in, out, 0, &counts}, options);
}

Work Communicator::reduce_scatterv(ConstBuffer in, Buffer out, const std::vector<size_t>& counts,
                                   const Options& options) {
  return impl().run({Collective::reduce_scatter, in, out, 0, &counts}, options);
}

Work Communicator::gatherv(ConstBuffer in, Buffer out, const std::vector<size_t>& counts, int root,
                           const Options& options) {
  return impl().run({Collective::gather, in, out, root, &counts}, options);
}

Work Communicator::scatterv(ConstBuffer in, Buffer out, const std::vector<size_t>& counts, int root,
                            const Options& options) {
  return impl().run({Collective::scatter, in, out, root, &counts}, options);
}

Work Communicator::alltoallv(ConstBuffer in, Buffer out, const std::vector<size_t>& in_counts,
                             const std::vector<size_t>& out_counts, const Options& options) {
  return impl().run({Collective::alltoall, in, out, 0, &in_counts, &out_counts}, options);
}

Work Communicator::alltoallv_dynamic(ConstBuffer in, Buffer out, ConstBuffer in_counts,
                                     Buffer out_counts, const Options& options) {
  return impl().run_dynamic(in, out, in_counts, out_counts, options);
}

Work Communicator::allreduce_rms_norm(ConstBuffer in, Buffer residual, ConstBuffer weight,
                                      Buffer out, float epsilon, const Options& options) {
  return impl().run_norm(in, residual, weight, out, epsilon, options);
}

Work Communicator::send(ConstBuffer in, int peer, const Options& options) {
  return impl().exchange({{Send{in, peer, options.tag}}}, {}, options);
}

Work Communicator::recv(Buffer out, int peer, const Options& options) {
  return impl().exchange({}, {{Receive{out, peer, options.tag}}}, options);
}

Work Communicator::exchange(const std::vector<Send>& sends, const std::vector<Receive>& receives,
                            const Options& options) {
  return impl().exchange(sends, receives, options);
}

Work Communicator::allreduce_batch(const std::vector<Buffer>& buffers, const Options& options) {
  return impl().run_batch(buffers, options);
}

Work Communicator::allreduce_multi(const std::vector<Replica>& replicas, const Options& options) {
  return impl().run_replicas(Collective::allreduce, replicas, 0, 0, options);
}

Work Communicator::broadcast_multi(const std::vector<Replica>& replicas, int root, int root_replica,
                                   const Options& options) {
  return impl().run_replicas(Collective::broadcast, replicas, root, root_replica, options);
}

RegisteredMemory Communicator::allocate(size_t bytes, Location where) {
  return RegisteredMemory(impl().allocate(bytes, where));
}

RegisteredMemory Communicator::register_memory(Buffer buffer) {
  return RegisteredMemory(impl().register_memory(buffer));
}

void* RegisteredMemory::data() const noexcept { return region_ ? region_->data : nullptr; }
size_t RegisteredMemory::bytes() const noexcept { return region_ ? region_->bytes : 0; }

void Communicator::prepare(const std::vector<int>& devices) { impl().prepare(devices); }

Communicator Communicator::split(int color, int key) {
  return Communicator(impl().split(color, key));
}

Communicator Communicator::subgroup(const std::vector<int>& ranks) {
  return subgroup_with_timeout(ranks, 0ms);
}

Communicator Communicator::subgroup_with_timeout(const std::vector<int>& ranks,
                                                 milliseconds timeout) {
  return Communicator(impl().subgroup(ranks, timeout));
}

Communicator Communicator::shrink() { return Communicator(impl().shrink()); }

void Communicator::check() const { impl().check(); }
void Communicator::abort() { impl().abort(); }
void Communicator::finalize() { impl().finalize(); }

}  // namespace tutti
