#include "job.h"

#include <algorithm>

namespace tutti::pytorch {
namespace {

class TorchStore final : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }
  std::optional<std::string> get(const std::string& key) override {
    try {
      check_signals();
    } catch (...) {
      interruption = std::current_exception();
      throw;
    }
    return store_->check({key}) ? std::optional(store_->get_to_str(key)) : std::nullopt;
  }

  // What a signal handler raised, such as KeyboardInterrupt. tutti would turn it into an Error, so
  // `connect` rethrows the original.
  std::exception_ptr interruption;

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

Members make_child(const Members& parent, const std::function<Communicator()>& make) {
  Members child;
  run_interruptibly([&] { child.comm = std::make_shared<Communicator>(make()); },
                    [&] { parent.comm->abort(); });
  for (const int rank : child.comm->parent_ranks())
    child.job_ranks.push_back(parent.job_ranks[rank]);
  return child;
}

}  // namespace

Members Members::subgroup(const std::vector<int>& chosen_job_ranks, milliseconds timeout) const {
  std::unordered_map<int, int> rank_of;
  for (int rank = 0; rank < std::ssize(job_ranks); ++rank) rank_of[job_ranks[rank]] = rank;
  std::vector<int> ranks;
  for (const int job_rank : chosen_job_ranks) {
    if (!rank_of.contains(job_rank)) {
      throw Error(ErrorCode::peer_lost, "a shrink has left out a rank of the new group", {},
                  {job_rank});
    }
    ranks.push_back(rank_of[job_rank]);
  }
  return make_child(*this, [&] { return comm->subgroup_with_timeout(ranks, timeout); });
}

Members Members::shrink() const {
  return make_child(*this, [&] { return comm->shrink(); });
}

std::shared_ptr<Job> Job::connect(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                  bool has_gpu, milliseconds connect_timeout,
                                  milliseconds timeout) {
  TorchStore adapter(store);
  Members root;
  try {
    root.comm = std::make_shared<Communicator>(
        Communicator::connect(rank, size, adapter, {.timeout = connect_timeout}));
  } catch (const Error&) {
    if (adapter.interruption) std::rethrow_exception(adapter.interruption);
    throw;
  }
  root.job_ranks = root.comm->parent_ranks();
  // Both numbers decide which communicators are made, so all ranks need the same.
  std::array<int64_t, 2> most{has_gpu ? 1 : 0, timeout != connect_timeout ? 1 : 0};
  root.comm->allreduce(most, {.op = Op::max});
  if (most[1] != 0) root = root.subgroup(root.job_ranks, timeout);
  return std::make_shared<Job>(std::move(root), most[0] != 0);
}

Members Job::root() const {
  const std::lock_guard lock(mutex_);
  return root_;
}

Members Job::shrink() {
  const Members old = root();  // Destroyed after unlocking.
  Members survivors = old.shrink();
  const std::lock_guard lock(mutex_);
  return root_ = std::move(survivors);
}

}  // namespace tutti::pytorch
