#include "rank.h"

#include <future>
#include <thread>

#include "threads.h"

namespace tutti::nccl {
namespace {

constexpr std::chrono::seconds kGraceBeforeAbort{1};

struct Handles {
  std::mutex mutex;
  std::map<ncclComm_t, std::shared_ptr<Rank>> ranks;

  auto find(ncclComm_t handle) {
    const auto found = ranks.find(handle);
    if (found == ranks.end()) throw_invalid("comm is null, destroyed, or not from libtutti-nccl");
    return found;
  }
};
// Never destroyed: at exit, CUDA may shut down before the communicators' destructors would run.
Handles& handles = *new Handles;

}  // namespace

std::shared_ptr<Rank> Rank::make(std::optional<int> device, int max_blocks, ncclComm_t* handle) {
  auto rank = std::make_shared<Rank>();
  rank->device_ = device;
  rank->max_blocks_ = max_blocks;
  required(handle, "comm") = reinterpret_cast<ncclComm_t>(rank.get());
  const std::lock_guard lock(handles.mutex);
  return handles.ranks[*handle] = rank;
}

std::shared_ptr<Rank> Rank::find(ncclComm_t handle) {
  const std::lock_guard lock(handles.mutex);
  return handles.find(handle)->second;
}

std::shared_ptr<Rank> Rank::remove(ncclComm_t handle) {
  const std::lock_guard lock(handles.mutex);
  return std::move(handles.ranks.extract(handles.find(handle)).mapped());
}

void Rank::drop_handle() {
  const std::lock_guard lock(handles.mutex);
  handles.ranks.erase(reinterpret_cast<ncclComm_t>(this));
}

void Rank::connect(Communicator comm) {
  if (device_) comm.prepare({*device_});
  const std::lock_guard lock(mutex_);
  throw_if_aborted();
  comm_ = std::move(comm);
}

void Rank::throw_if_aborted() const {
  if (is_aborted_) throw Error(ErrorCode::aborted, "this rank aborted the communicator");
}

void Rank::abort() {
  const std::lock_guard lock(mutex_);
  is_aborted_ = true;
  if (comm_) comm_->abort();
  if (survivors_) survivors_->abort();
}

Communicator& Rank::comm() {
  const std::lock_guard lock(mutex_);
  if (!comm_) throw_invalid("comm is not connected yet: that takes the end of its group");
  return *comm_;
}

void Rank::revoke() {
  is_revoked_ = true;
  comm().abort();
}

Communicator& Rank::working_comm() try {
  comm().check();
  return comm();
} catch (const Error&) {
  std::unique_lock lock(mutex_);
  throw_if_aborted();
  if (survivors_) return *survivors_;
  lock.unlock();
  Communicator survivors = comm().shrink();
  lock.lock();
  throw_if_aborted();
  return survivors_.emplace(std::move(survivors));
}

Communicator& Rank::complete_comm() {
  if (!is_revoked_) return comm();
  if (working_comm().size() != comm().size())
    throw Error(ErrorCode::peer_lost, "a rank is gone: use ncclCommShrink");
  return working_comm();
}

void Rank::finalize() {
  comm().finalize();
  is_finalized_ = true;
}

// Nothing tells whether a graph is being replayed, except waiting for it.
void Rank::finalize_or_abort() {
  Communicator& own = comm();
  std::promise<void> finalized;
  const auto timer = [&] {
    const BlockedSignals blocked;
    return std::jthread([&own, done = finalized.get_future()] {
      if (done.wait_for(kGraceBeforeAbort) == std::future_status::timeout) own.abort();
    });
  }();
  finalize();
  finalized.set_value();
}

ncclRedOp_t Rank::add(const Factor& factor) {
  const std::lock_guard lock(mutex_);
  const int op = factors_.empty() ? ncclNumOps : factors_.rbegin()->first + 1;
  factors_.emplace(op, factor);
  return static_cast<ncclRedOp_t>(op);
}

std::optional<Factor> Rank::factor(ncclRedOp_t op) const {
  const std::lock_guard lock(mutex_);
  const auto found = factors_.find(op);
  return found == factors_.end() ? std::nullopt : std::optional(found->second);
}

void Rank::remove(ncclRedOp_t op) {
  const std::lock_guard lock(mutex_);
  if (factors_.erase(op) == 0)
    throw_invalid("op is not from ncclRedOpCreatePreMulSum on this comm");
}

ncclWindow_t Rank::add(RegisteredMemory memory) {
  const std::lock_guard lock(mutex_);
  return reinterpret_cast<ncclWindow_t>(&windows_.emplace_back(std::move(memory)));
}

void Rank::remove(ncclWindow_t window) {
  const std::lock_guard lock(mutex_);
  const auto is_it = [&](RegisteredMemory& one) { return &one == static_cast<void*>(window); };
  if (windows_.remove_if(is_it) == 0) throw_invalid("win is not registered with this comm");
}

}  // namespace tutti::nccl
