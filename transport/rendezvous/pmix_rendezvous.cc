// A rendezvous through the launcher's PMIx server, as under mpirun: put, commit, fence, get.

#include "core/error.h"
#include "transport/rendezvous/rendezvous.h"

#ifdef TUTTI_HAVE_PMIX

#include <pmix.h>

#include <atomic>
#include <cstdlib>
#include <future>

#include "core/shared_library.h"
#include "core/threads.h"

namespace tutti {
namespace {

struct Pmix {
  SharedLibrary library{"libpmix.so.2", "starting under mpirun"};
  TUTTI_IMPORT(PMIx_Init);
  TUTTI_IMPORT(PMIx_Finalize);
  TUTTI_IMPORT(PMIx_Put);
  TUTTI_IMPORT(PMIx_Commit);
  TUTTI_IMPORT(PMIx_Fence_nb);
  TUTTI_IMPORT(PMIx_Get);
  TUTTI_IMPORT(PMIx_Error_string);
};

pmix_info_t flag(std::string_view key) {
  pmix_info_t info{};
  key.copy(info.key, PMIX_MAX_KEYLEN);
  info.value.type = PMIX_BOOL;
  info.value.data.flag = true;
  return info;
}

class PmixRendezvous final : public Rendezvous {
 public:
  explicit PmixRendezvous(const BootstrapArgs& bootstrap) : bootstrap_(bootstrap) {
    const BlockedSignals blocked;  // PMIx starts a thread.
    check(pmix_.PMIx_Init(&self_, nullptr, 0), "PMIx_Init");
  }
  // mpirun fails a job whose client exits without this.
  ~PmixRendezvous() override { pmix_.PMIx_Finalize(nullptr, 0); }

  std::vector<std::string> exchange(const std::string& payload) override {
    // The server keeps keys for the life of the job, so each exchange needs its own.
    static std::atomic<int> exchanges;
    const std::string key = fmt::format("tutti.{}", exchanges++);
    pmix_value_t value{};
    value.type = PMIX_BYTE_OBJECT;
    value.data.bo = {const_cast<char*>(payload.data()), payload.size()};
    check(pmix_.PMIx_Put(PMIX_GLOBAL, key.c_str(), &value), "PMIx_Put");
    check(pmix_.PMIx_Commit(), "PMIx_Commit");

    const bool fenced = fence();
    std::vector<std::string> payloads;
    std::vector<int> absent;
    for (int rank = 0; rank < bootstrap_.size; ++rank) {
      const auto found = rank == bootstrap_.rank ? payload : get(rank, key, fenced);
      if (found)
        payloads.push_back(*found);
      else
        absent.push_back(rank);
    }
    if (!absent.empty()) BootstrapError::timed_out(bootstrap_, absent).throw_if_set();
    return payloads;
  }

 private:
  void check(pmix_status_t status, const char* call) const {
    if (status != PMIX_SUCCESS)
      fail(ErrorCode::system, "{} failed: {}", call, pmix_.PMIx_Error_string(status));
  }

  // A barrier that also distributes the committed values. False if it fails or times out.
  bool fence() {
    using Promise = std::promise<pmix_status_t>;
    auto promise = std::make_unique<Promise>();
    auto result = promise->get_future();
    static const pmix_info_t collect = flag(PMIX_COLLECT_DATA);
    const auto done = [](pmix_status_t status, void* data) {
      std::unique_ptr<Promise>(static_cast<Promise*>(data))->set_value(status);
    };
    const pmix_status_t status = pmix_.PMIx_Fence_nb(nullptr, 0, &collect, 1, done, promise.get());
    if (status == PMIX_OPERATION_SUCCEEDED) return true;
    check(status, "PMIx_Fence_nb");
    (void)promise.release();  // NOLINT(bugprone-unused-return-value): the callback owns it now.
    while (result.wait_for(bootstrap_.deadline.next_sleep()) != std::future_status::ready) {
      if (bootstrap_.deadline.is_over()) return false;
    }
    return result.get() == PMIX_SUCCESS;
  }

  // After a failed fence this does not wait, so that the absent ranks can be named.
  std::optional<std::string> get(int rank, const std::string& key, bool fenced) {
    pmix_proc_t peer = self_;
    peer.rank = static_cast<pmix_rank_t>(rank);
    const pmix_info_t no_waiting = flag(PMIX_IMMEDIATE);
    pmix_value_t* value = nullptr;
    if (pmix_.PMIx_Get(&peer, key.c_str(), fenced ? nullptr : &no_waiting, fenced ? 0 : 1,
                       &value) != PMIX_SUCCESS) {
      return std::nullopt;
    }
    std::string payload(value->data.bo.bytes, value->data.bo.size);
    std::free(value->data.bo.bytes);
    std::free(value);
    return payload;
  }

  BootstrapArgs bootstrap_;
  Pmix pmix_;
  pmix_proc_t self_{};
};

}  // namespace

std::unique_ptr<Rendezvous> pmix_rendezvous(const BootstrapArgs& bootstrap) {
  return std::make_unique<PmixRendezvous>(bootstrap);
}

}  // namespace tutti

#else

std::unique_ptr<tutti::Rendezvous> tutti::pmix_rendezvous(const BootstrapArgs& /*bootstrap*/) {
  fail(ErrorCode::unsupported,
       "this build has no PMIx, which mpirun needs: rebuild with libpmix-dev, or set "
       "TUTTI_RENDEZVOUS");
}

#endif
