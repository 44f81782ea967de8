#pragma once

#include <tutti/tutti.h>

#include <list>
#include <map>
#include <mutex>

#include "premultiply.h"
#include "status.h"

namespace tutti::nccl {

// What an ncclComm_t stands for. Calls share it, so that another thread may abort it under them.
class Rank {
 public:
  // Gives out its handle at once, as a group may connect it only later. No device: host memory
  // only.
  static std::shared_ptr<Rank> make(std::optional<int> device, ncclComm_t* handle);
  static std::shared_ptr<Rank> find(ncclComm_t handle);
  static std::shared_ptr<Rank> remove(ncclComm_t handle);

  // Sets the GPU up too, so that the first call can be captured.
  void connect(Communicator comm);
  Communicator& comm();
  std::optional<int> device() const { return device_; }

  // A rank's calls end in order, so the last stands for all.
  void note(Work work);
  Work last() const;

  ncclRedOp_t add(const Factor& factor);
  std::optional<Factor> factor(ncclRedOp_t op) const;
  void remove(ncclRedOp_t op);

  ncclWindow_t add(RegisteredMemory memory);
  void remove(ncclWindow_t window);

 private:
  std::optional<int> device_;
  std::optional<Communicator> comm_;
  mutable std::mutex mutex_;
  Work last_;
  std::map<int, Factor> factors_;
  std::list<RegisteredMemory> windows_;
};

}  // namespace tutti::nccl
