// A rendezvous through the launcher's PMIx server, as under mpirun: put, commit, fence, get.

#include "core/error.h"
#include "transport/rendezvous/rendezvous.h"

#ifdef TUTTI_HAVE_PMIX

#include <pmix.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <mutex>
#include <sstream>
#include <thread>

#include "core/shared_library.h"
#include "core/threads.h"
#include "transport/rendezvous/mpi_state.h"

namespace tutti {
namespace {

struct Pmix {
  SharedLibrary library{"libpmix.so.2", "the launcher", TUTTI_PMIX_LIBDIR};
  TUTTI_IMPORT(PMIx_Init);
  TUTTI_IMPORT(PMIx_Finalize);
  TUTTI_IMPORT(PMIx_Put);
  TUTTI_IMPORT(PMIx_Commit);
  TUTTI_IMPORT(PMIx_Fence_nb);
  TUTTI_IMPORT(PMIx_Get);
  TUTTI_IMPORT(PMIx_Get_nb);
  TUTTI_IMPORT(PMIx_Error_string);

  void check(pmix_status_t status, const char* call) const {
    if (status != PMIX_SUCCESS)
      fail(ErrorCode::system, "{} failed: {}", call, PMIx_Error_string(status));
  }
};

pmix_info_t flag(std::string_view key) {
  pmix_info_t info{};
  key.copy(info.key, PMIX_MAX_KEYLEN);
  info.value.type = PMIX_BOOL;
  info.value.data.flag = true;
  return info;
}

// Before PMIx 6.1, a server answers PMIx_Finalize first and marks the client as finalized second.
// If the socket closes in between, it takes the client for dead, and counts one rank too few in all
// later fences, MPI_Init's included. Nothing shows when the mark is set, so the socket stays open
// for many time slices, in which a preempted server gets to run again.
constexpr milliseconds kPmixLinger{50};

// Runs on PMIx's thread, which PMIx_Finalize joins after the answer and before it closes the
// socket.
void linger_at_thread_exit(pmix_status_t /*status*/, pmix_value_t* /*value*/, void* /*data*/) {
  struct Linger {
    ~Linger() { std::this_thread::sleep_for(kPmixLinger); }
  };
  thread_local const Linger linger;
}

// The process's connection to the server.
struct PmixSession {
  std::mutex mutex;
  std::optional<Pmix> pmix;
  pmix_status_t init_status = PMIX_SUCCESS;
  pmix_proc_t self{};
  pid_t owner = 0;  // The process that initialized `pmix`, as opposed to a forked child.
  int size = 0;
  int exchanges = 0;
  bool interrupted = false;  // An exchange has failed half way.

  static PmixSession& instance() {
    static auto* const session = new PmixSession;  // Outlives the static destructors.
    return *session;
  }

  // Call with `mutex` held.
  void open() try {
    if (pmix) return;
    const Pmix library;
    const BlockedSignals blocked;  // PMIx starts a thread.
    // After a failure, PMIx_Finalize crashes, and another PMIx_Init may make a job of one rank.
    if (init_status == PMIX_SUCCESS) init_status = library.PMIx_Init(&self, nullptr, 0);
    library.check(init_status, "PMIx_Init");
    pmix = library;
    owner = getpid();
    [[maybe_unused]] static const int registered = std::atexit(close_at_exit);
    size = std::stoi(get(PMIX_RANK_WILDCARD, PMIX_JOB_SIZE).value_or("0"));
    // Any request will do that calls back on PMIx's thread.
    pmix_proc_t job = self;
    job.rank = PMIX_RANK_WILDCARD;
    pmix->PMIx_Get_nb(&job, PMIX_JOB_SIZE, nullptr, 0, linger_at_thread_exit, nullptr);
  } catch (const Error& error) {
    fail(error.code(),
         "{}. Put the launcher's own PMIx library on LD_LIBRARY_PATH, or set TUTTI_RENDEZVOUS to "
         "meet elsewhere, or TUTTI_RANK=0 and TUTTI_SIZE=1 to run alone",
         message_of(error));
  }

  // Call with `mutex` held, after a connect. The session ends, so that the program may fork or
  // leave by _exit, unless an MPI_Init may follow: Open MPI 4's does not find its local rank in a
  // second session. Open MPI 5's needs one, since it learns its rank only if it initializes PMIx
  // itself. The barrier that ends a connect keeps the next fence from starting while a socket is
  // closing.
  void release() {
    if (mpi_state() != MpiState::loaded || open_mpi_version() >= 5) close();
  }

  // mpirun fails a job whose client exits without this.
  void close() {
    if (!pmix || owner != getpid()) return;
    pmix->PMIx_Finalize(nullptr, 0);
    pmix.reset();
  }

  static void close_at_exit() {
    PmixSession& session = instance();
    if (const std::unique_lock lock(session.mutex, std::try_to_lock); lock) session.close();
  }

  // A value as bytes, or a number as text. `how` is PMIX_IMMEDIATE not to wait for one.
  std::optional<std::string> get(pmix_rank_t rank, const char* key,
                                 const char* how = nullptr) const {
    pmix_proc_t peer = self;
    peer.rank = rank;
    const pmix_info_t info = flag(how != nullptr ? how : "");
    pmix_value_t* value = nullptr;
    if (pmix->PMIx_Get(&peer, key, how != nullptr ? &info : nullptr, how != nullptr ? 1 : 0,
                       &value) != PMIX_SUCCESS) {
      return std::nullopt;
    }
    std::optional<std::string> result;
    if (value->type == PMIX_UINT32) {
      result = std::to_string(value->data.uint32);
    } else if (value->type == PMIX_STRING && value->data.string != nullptr) {
      result = value->data.string;
      std::free(value->data.string);
    } else if (value->type == PMIX_BYTE_OBJECT) {
      result.emplace(value->data.bo.bytes, value->data.bo.size);
      std::free(value->data.bo.bytes);
    }
    std::free(value);
    return result;
  }
};

class PmixRendezvous final : public Rendezvous {
 public:
  explicit PmixRendezvous(const BootstrapArgs& bootstrap) : bootstrap_(bootstrap) {
    session_.open();
    require_usable_session(session_.owner, session_.interrupted);
    if (session_.size != bootstrap.size ||
        session_.self.rank != static_cast<pmix_rank_t>(bootstrap.rank)) {
      throw_invalid(
          "this is rank {} of {}, but the PMIx server knows it as rank {} of {}: set "
          "TUTTI_RENDEZVOUS to meet elsewhere",
          bootstrap.rank, bootstrap.size, session_.self.rank, session_.size);
    }
  }
  ~PmixRendezvous() override { session_.release(); }

  std::vector<std::string> exchange(const std::string& payload) override {
    // The server keeps keys for the life of the job, so each exchange needs its own.
    const std::string key = fmt::format("tutti.{}", session_.exchanges++);
    const Pmix& pmix = *session_.pmix;
    pmix_value_t value{};
    value.type = PMIX_BYTE_OBJECT;
    value.data.bo = {const_cast<char*>(payload.data()), payload.size()};
    session_.interrupted = true;
    pmix.check(pmix.PMIx_Put(PMIX_GLOBAL, key.c_str(), &value), "PMIx_Put");
    pmix.check(pmix.PMIx_Commit(), "PMIx_Commit");
    if (const auto status = fence(); status != PMIX_SUCCESS) fail_fence(status, key);

    std::vector<std::string> payloads;
    for (int rank = 0; rank < bootstrap_.size; ++rank) {
      auto found = rank == bootstrap_.rank ? payload : session_.get(rank, key.c_str());
      if (!found) {
        throw Error(ErrorCode::peer_lost,
                    fmt::format("rank {} left or skipped connect, and the launcher went on", rank),
                    {rank});
      }
      payloads.push_back(std::move(*found));
    }
    session_.interrupted = false;
    return payloads;
  }

 private:
  // A barrier that also distributes the committed values. Empty if the deadline passes.
  std::optional<pmix_status_t> fence() {
    using Promise = std::promise<pmix_status_t>;
    auto promise = std::make_unique<Promise>();
    auto result = promise->get_future();
    static const pmix_info_t collect = flag(PMIX_COLLECT_DATA);
    const auto done = [](pmix_status_t status, void* data) {
      std::unique_ptr<Promise>(static_cast<Promise*>(data))->set_value(status);
    };
    const pmix_status_t status =
        session_.pmix->PMIx_Fence_nb(nullptr, 0, &collect, 1, done, promise.get());
    if (status == PMIX_OPERATION_SUCCEEDED) return PMIX_SUCCESS;
    if (status != PMIX_SUCCESS) return status;
    (void)promise.release();  // NOLINT(bugprone-unused-return-value): the callback owns it now.
    while (result.wait_for(bootstrap_.deadline.next_sleep()) != std::future_status::ready) {
      if (bootstrap_.deadline.is_over()) return std::nullopt;
    }
    return result.get();
  }

  // Until a fence has succeeded, the server knows only what the ranks of its own host have put.
  [[noreturn]] void fail_fence(std::optional<pmix_status_t> status, const std::string& key) const {
    std::vector<int> absent;
    int local_ranks = 0;
    std::istringstream peers(session_.get(PMIX_RANK_WILDCARD, PMIX_LOCAL_PEERS).value_or(""));
    for (int rank = 0; peers >> rank; peers.ignore(), ++local_ranks) {
      if (rank != bootstrap_.rank && !session_.get(rank, key.c_str(), PMIX_IMMEDIATE))
        absent.push_back(rank);
    }
    std::sort(absent.begin(), absent.end());
    std::string message =
        absent.empty()
            ? fmt::format("not all of the {} ranks connected", bootstrap_.size)
            : fmt::format("{} of {} did not connect", describe_ranks(absent), bootstrap_.size);
    if (status) {
      message += fmt::format(" before the launcher ended its fence with {}",
                             session_.pmix->PMIx_Error_string(*status));
    } else {
      message += " within " + describe(bootstrap_.timeout);
    }
    if (local_ranks < bootstrap_.size)
      message += "; the launcher does not say which ranks of other hosts did";
    if (status == PMIX_ERR_TIMEOUT)
      message += ". Raise the launcher's own limit, which is SLURM_PMIX_TIMEOUT under Slurm";
    throw Error(!status || status == PMIX_ERR_TIMEOUT ? ErrorCode::timeout : ErrorCode::peer_lost,
                message, absent);
  }

  BootstrapArgs bootstrap_;
  PmixSession& session_ = PmixSession::instance();
  std::lock_guard<std::mutex> lock_{session_.mutex};
};

}  // namespace

int pmix_job_size() {
  PmixSession& session = PmixSession::instance();
  const std::lock_guard lock(session.mutex);
  session.open();
  return session.size;
}

void release_pmix() {
  PmixSession& session = PmixSession::instance();
  const std::lock_guard lock(session.mutex);
  if (session.pmix) session.release();
}

std::unique_ptr<Rendezvous> pmix_rendezvous(const BootstrapArgs& bootstrap) {
  return std::make_unique<PmixRendezvous>(bootstrap);
}

}  // namespace tutti

#else

namespace tutti {
namespace {

[[noreturn]] void fail_without_pmix() {
  fail(ErrorCode::unsupported,
       "this build has no PMIx, which the launcher needs: rebuild with libpmix-dev, or set "
       "TUTTI_RENDEZVOUS");
}

}  // namespace

int pmix_job_size() { fail_without_pmix(); }

void release_pmix() {}

std::unique_ptr<Rendezvous> pmix_rendezvous(const BootstrapArgs& /*bootstrap*/) {
  fail_without_pmix();
}

}  // namespace tutti

#endif
