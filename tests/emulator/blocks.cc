#include "tests/emulator/blocks.h"

#include <semaphore.h>

#include <array>
#include <atomic>
#include <mutex>
#include <random>
#include <utility>

#include <boost/context/fiber.hpp>
#include <boost/context/fixedsize_stack.hpp>

#include "tests/emulator/backoff.h"

namespace tutti::emulator {

// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables)
__thread uint3 threadIdx, blockIdx, blockDim, gridDim;
__thread cudaStream_t kernel_stream;
Observer tutti_emulator_observer = nullptr;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

namespace {

using boost::context::fiber;

constexpr unsigned kLanes = 32;
// Not a power of two, or the tops of all stacks would share a few sets of the cache.
constexpr size_t kStackBytes = size_t{96} * 1024 + 320;

// std::counting_semaphore can miss a wake-up in GCC 12's library.
class Semaphore {
 public:
  Semaphore() { sem_init(&count_, 0, 0); }
  void release() { sem_post(&count_); }
  void acquire() {
    while (sem_wait(&count_) != 0) {
    }
  }

 private:
  sem_t count_{};
};

class Block {
 public:
  void run(unsigned threads, const std::function<void()>& body) {
    // No kernel can count on the order in which its blocks start.
    if (gridDim.x > 1 && random_() % 8 == 0) hold_up();
    body_ = &body;
    live_ = threads;
    warps_.resize((threads + kLanes - 1) / kLanes);
    while (fibers_.size() < threads) add_fiber();
    for (unsigned thread = 0; thread < threads; ++thread) ready_.push_back(thread);
    for (unsigned idle_passes = 0; live_ > 0;) {
      if (ready_.empty()) std::abort();  // Some threads wait for a block, and some for a warp.
      has_polled_ = has_advanced_ = false;
      run_ready();
      idle_passes = has_advanced_ ? 0 : idle_passes + (has_polled_ ? 1 : 0);
      // An LL thread polls each of its sources once, even when all data is there.
      if (has_polled_ && idle_passes > 2) back_off(idle_passes - 3);
    }
  }

  bool synchronize(bool vote) {
    votes_ |= vote;
    at_barrier_.push_back(threadIdx.x);
    open_barrier_if_full();
    suspend();
    return verdict_;
  }

  // Two sets of values take turns, since a lane may give its next before others have read this one.
  const unsigned* gather(unsigned value) {
    Warp& warp = warps_[threadIdx.x / kLanes];
    unsigned* values = warp.values[warp.arrivals / kLanes % 2].data();
    values[threadIdx.x % kLanes] = value;
    if (++warp.arrivals % kLanes == 0) {
      for (unsigned lane = 0; lane < kLanes; ++lane)
        ready_.push_back(threadIdx.x / kLanes * kLanes + lane);
    }
    suspend();
    return values;
  }

  void poll() {
    has_polled_ = true;
    step_aside();
  }

  void jitter() {
    const unsigned draw = random_();
    if (draw % 65536 == 0) hold_up();
    if (draw % 8 == 0) step_aside();
  }

 private:
  struct Warp {
    std::array<std::array<unsigned, kLanes>, 2> values;
    unsigned arrivals;
  };

  // Forwards or backwards, so that no kernel can count on an order.
  void run_ready() {
    running_.swap(ready_);
    if (random_() % 2 == 0) std::reverse(running_.begin(), running_.end());
    for (const unsigned thread : running_) {
      threadIdx.x = thread;
      fibers_[thread] = std::move(fibers_[thread]).resume();
    }
    running_.clear();
  }

  void add_fiber() {
    fibers_.emplace_back(std::allocator_arg, boost::context::fixedsize_stack(kStackBytes),
                         [this](fiber&& scheduler) -> fiber {
                           for (scheduler_ = std::move(scheduler);; suspend()) {
                             run_body();
                             --live_;
                             has_advanced_ = true;
                             open_barrier_if_full();
                           }
                         });
  }

  // Threads pass each other pointers into their arguments, which on a GPU outlive every thread. The
  // gap keeps what this fiber calls next from overwriting its copy.
  [[gnu::noinline]] void run_body() {
    std::array<char, 8192> gap;
    (*body_)();
    asm volatile("" : : "r"(gap.data()) : "memory");
  }

  void open_barrier_if_full() {
    if (at_barrier_.size() < live_) return;
    verdict_ = std::exchange(votes_, false);
    ready_.insert(ready_.end(), at_barrier_.begin(), at_barrier_.end());
    at_barrier_.clear();
    has_advanced_ = true;
  }

  static void hold_up() { std::this_thread::sleep_for(std::chrono::microseconds(300)); }
  void step_aside() {
    ready_.push_back(threadIdx.x);
    suspend();
  }
  void suspend() { scheduler_ = std::move(scheduler_).resume(); }

  const std::function<void()>* body_ = nullptr;
  std::vector<fiber> fibers_;
  fiber scheduler_;
  std::vector<unsigned> ready_;
  std::vector<unsigned> running_;
  std::vector<unsigned> at_barrier_;
  std::vector<Warp> warps_;
  unsigned live_ = 0;
  bool votes_ = false;
  bool verdict_ = false;
  bool has_polled_ = false;
  bool has_advanced_ = false;
  std::minstd_rand random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): seeded on purpose.
};

__thread Block* this_block;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

struct Cluster {
  static constexpr unsigned kThreads = kLanes * kLanes;

  std::array<float, kLanes> of_warps;
  std::atomic<unsigned> arrivals;
};
__thread Cluster* this_cluster;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

// A thread of the host with a Block. It never ends, since its fibers take a while to make.
class Multiprocessor {
 public:
  static void start(std::function<void()> job) {
    const std::lock_guard lock(pool().mutex);
    if (pool().idle.empty()) pool().idle.push_back(new Multiprocessor);
    Multiprocessor* taken = pool().idle.back();
    pool().idle.pop_back();
    taken->job_ = std::move(job);
    taken->has_job_.release();
  }

 private:
  struct Pool {
    std::mutex mutex;
    std::vector<Multiprocessor*> idle;
  };
  static Pool& pool() {
    static auto* pool = new Pool;
    return *pool;
  }

  Multiprocessor() {
    std::thread([this] {
      for (this_block = &block_;;) {
        has_job_.acquire();
        job_();
        const std::lock_guard lock(pool().mutex);
        pool().idle.push_back(this);
      }
    }).detach();
  }

  Block block_;
  std::function<void()> job_;
  Semaphore has_job_;
};

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& body,
              cudaStream_t stream) {
  Semaphore ended;
  std::vector<Cluster> clusters(blocks * threads / Cluster::kThreads + 1);
  for (unsigned block = 0; block < blocks; ++block) {
    Multiprocessor::start([=, &body, &ended, &clusters] {
      blockIdx = {block, 0, 0};
      blockDim = {threads, 1, 1};
      gridDim = {blocks, 1, 1};
      kernel_stream = stream;
      this_cluster = &clusters[block * threads / Cluster::kThreads];
      this_block->run(threads, body);
      ended.release();
    });
  }
  for (unsigned block = 0; block < blocks; ++block) ended.acquire();
}

bool synchronize_block(bool vote) { return this_block->synchronize(vote); }
const unsigned* gather_in_warp(unsigned value) { return this_block->gather(value); }
float gather_in_cluster(float value) {
  this_cluster->of_warps[(blockIdx.x * blockDim.x + threadIdx.x) / kLanes % kLanes] = value;
  for (++this_cluster->arrivals; this_cluster->arrivals < Cluster::kThreads;) poll();
  return this_cluster->of_warps[threadIdx.x % kLanes];
}
void poll() { this_block->poll(); }
void jitter() { this_block->jitter(); }

}  // namespace tutti::emulator
