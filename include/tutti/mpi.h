#pragma once

// Creates a communicator from an MPI communicator. All of this is inline, so it works with
// whichever MPI the program uses.

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include <tutti/tutti.h>

namespace tutti::mpi {
namespace detail {

/// Runs the bootstrap's allgathers, with a timeout. They use a duplicate of the MPI communicator,
/// so they cannot match any of the program's own calls.
class BootstrapAllgather {
 public:
  explicit BootstrapAllgather(MPI_Comm comm) : original_(comm) {}
  BootstrapAllgather(const BootstrapAllgather&) = delete;
  BootstrapAllgather& operator=(const BootstrapAllgather&) = delete;
  ~BootstrapAllgather() {
    // MPI cannot cancel a collective. After a timeout it may still use the buffers, so leak them.
    if (request_ != MPI_REQUEST_NULL)
      static_cast<void>(in_flight_.release());  // NOLINT(bugprone-unused-return-value)
    else if (in_flight_->comm != MPI_COMM_NULL)
      MPI_Comm_free(&in_flight_->comm);
  }

  bool allgather(const void* own, void* all, std::size_t bytes, int ranks,
                 std::chrono::milliseconds timeout) {
    std::chrono::nanoseconds left = timeout;
    if (in_flight_->comm == MPI_COMM_NULL) {
      check(MPI_Comm_idup(original_, &in_flight_->comm, &request_), "MPI_Comm_idup");
      if (!wait(left)) return false;
    }
    in_flight_->own.assign(static_cast<const char*>(own), bytes);
    in_flight_->all.resize(bytes * ranks);
    const int count = static_cast<int>(bytes);
    check(MPI_Iallgather(in_flight_->own.data(), count, MPI_BYTE, in_flight_->all.data(), count,
                         MPI_BYTE, in_flight_->comm, &request_),
          "MPI_Iallgather");
    if (!wait(left)) return false;
    in_flight_->all.copy(static_cast<char*>(all), in_flight_->all.size());
    return true;
  }

  static void check(int status, const std::string& call) {
    if (status == MPI_SUCCESS) return;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    MPI_Error_string(status, text, &length);
    throw Error(ErrorCode::system, call + " failed: " + text);
  }

 private:
  struct InFlight {
    MPI_Comm comm = MPI_COMM_NULL;
    std::string own;
    std::string all;
  };

  // Polls the request, and subtracts the time taken from `left`. Returns false if that runs out.
  bool wait(std::chrono::nanoseconds& left) {
    auto last_poll = std::chrono::steady_clock::now();
    for (int done = 0;; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
      check(MPI_Test(&request_, &done, MPI_STATUS_IGNORE), "MPI_Test");
      if (done != 0 || left.count() < 0) return done != 0;
      // A gap over 250 ms means that the job was suspended, which must not use up the timeout.
      const auto before = std::exchange(last_poll, std::chrono::steady_clock::now());
      left -=
          std::min<std::chrono::nanoseconds>(last_poll - before, std::chrono::milliseconds(250));
    }
  }

  MPI_Comm original_;
  MPI_Request request_ = MPI_REQUEST_NULL;
  std::unique_ptr<InFlight> in_flight_ = std::make_unique<InFlight>();
};

}  // namespace detail

/// Collective over `comm`. Each process keeps its MPI rank. The result makes no MPI call, and may
/// outlive MPI.
inline Communicator connect(MPI_Comm comm, const Config& config = {}) {
  const auto require = [](bool holds, const char* otherwise) {
    if (!holds) throw Error(ErrorCode::invalid_argument, otherwise);
  };
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  require(started != 0 && ended == 0, "mpi::connect must come between MPI_Init and MPI_Finalize");
  require(comm != MPI_COMM_NULL, "comm is MPI_COMM_NULL");
  int inter = 0;
  int rank = 0;
  int size = 0;
  detail::BootstrapAllgather::check(MPI_Comm_test_inter(comm, &inter), "MPI_Comm_test_inter");
  require(inter == 0, "comm is an intercommunicator; merge it first");
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);

  detail::BootstrapAllgather bootstrap(comm);
  return tutti::detail::connect_through(
      rank, size,
      [&](const void* own, void* all, std::size_t bytes, std::chrono::milliseconds timeout) {
        return bootstrap.allgather(own, all, bytes, size, timeout);
      },
      config);
}

}  // namespace tutti::mpi
