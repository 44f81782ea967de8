#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>

#include <tutti/communicator.h>

#include "bindings/python/work.h"

namespace tutti::python {

// Python's Communicator: it owns the library's, and its open calls. The GIL guards every member.
class CommHandle {
 public:
  static nb::object make(Communicator comm);
  CommHandle(const CommHandle&) = delete;
  CommHandle& operator=(const CommHandle&) = delete;
  ~CommHandle();

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool is_closed() const { return is_closed_; }
  // For methods that do not wait. Refuses if it is closed.
  Communicator& get();

  // Returns `function(communicator)`, run without the GIL. If a signal handler raises meanwhile,
  // this aborts the communicator, since nothing else makes a call let go of its arrays.
  template <class Function>
  auto run(Function function) {
    refuse_in_signal_handler();
    const Use use(*this);
    std::optional<nb::python_error> raised;
    try {
      auto result = [&] {
        const AbortOnInterrupt scope(raised, *this);
        return function(*comm_);
      }();
      if (!raised) return result;
    } catch (const Error&) {
      if (!raised) throw;
    }
    throw nb::python_error(std::move(*raised));
  }

  // Returns `read()`, which converts the arguments of a collective. If it throws, the call still
  // takes its number, or this rank's next call would pair with the others' last.
  template <class Read>
  auto read_collective(Read read) {
    try {
      return read();
    } catch (...) {
      number_refused_call();
      throw;
    }
  }

  // Returns the Work of a call that goes on.
  nb::object add_open_call(Work work, Operands operands, bool only_receives);
  // Lets go of the arrays of calls whose Work was dropped, and which are done.
  void drop_finished_calls() {
    if (!open_calls_.empty()) poll_open_calls();
  }
  nb::object add_registration(std::shared_ptr<Registration> registration);
  void keep_registrations(Operands& operands);

  void check();
  void abort();
  bool has_unfinished_calls();
  // Waits for the open calls. If a thread is in a call, that thread closes it afterwards instead.
  void close();
  // At exit: closes each communicator with a call that somebody depends on.
  static void finish_all();

 private:
  // A call in progress, during which the library's communicator must stay.
  class Use {
   public:
    explicit Use(CommHandle& owner);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() {
      if (--owner_.users_ == 0 && owner_.is_closed_) owner_.close_without_raising();
    }

   private:
    CommHandle& owner_;
  };

  class AbortOnInterrupt final : public Interruptible {
   public:
    AbortOnInterrupt(std::optional<nb::python_error>& raised, CommHandle& owner)
        : Interruptible(raised), owner_(owner) {}

   private:
    void interrupt() override { owner_.comm_->abort(); }
    void before_handlers() override { owner_.handler_thread_ = PyThread_get_thread_ident(); }
    void after_handlers() override { owner_.handler_thread_.reset(); }
    void on_wait() override;

    CommHandle& owner_;
  };

  explicit CommHandle(Communicator comm);
  void refuse_in_signal_handler() const;
  void number_refused_call();
  void poll_open_calls();
  void close_without_raising() noexcept;

  std::unique_ptr<Communicator> comm_;
  const int rank_;
  const int size_;
  int users_ = 0;
  bool is_closed_ = false;
  bool is_destroying_ = false;            // The library's destructor is running.
  std::atomic<bool> wants_abort_{false};  // Asks the thread in that destructor. Publishes nothing.
  std::optional<unsigned long> handler_thread_;  // It runs a signal handler in the midst of a call.
  std::deque<std::shared_ptr<OpenCall>> open_calls_;
  std::vector<std::weak_ptr<Registration>> registrations_;
};

}  // namespace tutti::python
