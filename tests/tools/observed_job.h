#pragma once

// A job of processes, and one more process that looks at it as tutti-status does.

#include <sys/mman.h>

#include <csignal>

#include <nlohmann/json.hpp>

#include "tests/support/ranks.h"
#include "tools/status/print.h"

namespace tutti::test {

class ObservedJob {
 public:
  using Json = nlohmann::json;
  static constexpr int kMaxRanks = 256;

  explicit ObservedJob(int ranks) : ranks_(ranks) {}
  ObservedJob(const ObservedJob&) = delete;
  ObservedJob& operator=(const ObservedJob&) = delete;
  ~ObservedJob() { munmap(board_, sizeof *board_); }

  // `observer` starts once all ranks have called `arrive`. They are released when it returns.
  void run(const std::function<void(int rank)>& rank_body, const std::function<void()>& observer,
           const std::set<int>& victims = {}) {
    in_processes(
        ranks_ + 1,
        [&](int process) {
          if (process < ranks_) return rank_body(process);
          for (int rank = 0; rank < ranks_; ++rank) sleep_until([&] { return pid(rank) != 0; });
          const std::shared_ptr<void> at_end(nullptr, [&](void*) { release(); });
          observer();
        },
        victims);
  }

  // For the ranks.
  std::string url() const { return directory_.url(); }
  void arrive(int rank, pid_t pid = getpid()) { board_->pids[rank] = pid; }
  Communicator connect(int rank, Config config = {}) {
    config.timeout = 200s;
    Communicator comm = Communicator::connect(rank, ranks_, url(), config);
    arrive(rank);
    return comm;
  }
  bool is_released() const { return board_->is_released; }
  void sleep_until_released() const {
    sleep_until([&] { return is_released(); });
  }

  // For the observer.
  pid_t pid(int rank) const { return board_->pids[rank]; }
  // Of the job in `rank`'s process that has so many ranks.
  status::Answers ask(int rank, int size = 0) const {
    for (const auto& [id, names] : status::find_jobs_of(pid(rank))) {
      if (names[0].size == (size > 0 ? size : ranks_)) return status::ask(names);
    }
    throw_invalid("rank {} is in no such job", rank);
  }
  // Asks until `is_expected` holds, since the ranks take their time to get there. Returns the text.
  std::string expect_status(int rank,
                            const std::function<bool(const Json& job)>& is_expected) const {
    for (const Deadline end = Clock::now() + 60s;; std::this_thread::sleep_for(200ms)) {
      const status::Answers answers = ask(rank);
      const std::vector<status::JobReport> jobs{{&answers, status::make_overview(answers)}};
      if (is_expected(Json::parse(to_json(jobs))["jobs"][0])) return to_text(jobs);
      if (Clock::now() < end) continue;
      ADD_FAILURE() << "the status is not the expected one:\n" << to_text(jobs);
      return to_text(jobs);
    }
  }

 private:
  struct Board {
    std::array<std::atomic<pid_t>, kMaxRanks> pids;
    std::atomic<bool> is_released;
  };

  static void sleep_until(const std::function<bool()>& condition) {
    while (!condition()) std::this_thread::sleep_for(20ms);
  }
  void release() {
    board_->is_released = true;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (status::is_stopped(pid(rank))) kill(pid(rank), SIGCONT);
    }
  }

  int ranks_;
  TemporaryDirectory directory_;
  Board* board_ = static_cast<Board*>(
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
};

}  // namespace tutti::test
