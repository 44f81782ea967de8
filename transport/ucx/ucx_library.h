#pragma once

// Loads libucp at run time, so that tutti also runs where UCX is not installed.

#include <ucp/api/ucp.h>

#include "core/shared_library.h"
#include "core/threads.h"

namespace tutti {

// UCX's entry points, and the one context that all workers of the process share.
class Ucx {
  SharedLibrary library{"libucp.so.0",
                        "the ucx transport"};  // NOLINT(readability-identifier-naming)

 public:
  TUTTI_IMPORT(ucs_status_string);
  TUTTI_IMPORT(ucp_config_read);
  TUTTI_IMPORT(ucp_config_release);
  TUTTI_IMPORT(ucp_init_version);
  TUTTI_IMPORT(ucp_worker_create);
  TUTTI_IMPORT(ucp_worker_destroy);
  TUTTI_IMPORT(ucp_worker_get_address);
  TUTTI_IMPORT(ucp_worker_release_address);
  TUTTI_IMPORT(ucp_worker_get_efd);
  TUTTI_IMPORT(ucp_worker_arm);
  TUTTI_IMPORT(ucp_worker_progress);
  TUTTI_IMPORT(ucp_ep_create);
  TUTTI_IMPORT(ucp_ep_close_nbx);
  TUTTI_IMPORT(ucp_ep_flush_nbx);
  TUTTI_IMPORT(ucp_tag_send_nbx);
  TUTTI_IMPORT(ucp_tag_probe_nb);
  TUTTI_IMPORT(ucp_tag_msg_recv_nbx);
  TUTTI_IMPORT(ucp_request_check_status);
  TUTTI_IMPORT(ucp_request_free);

  static const Ucx& get() {
    static const Ucx instance = [] {
      const KeptSignalHandlers handlers;
      const BlockedSignals blocked;  // UCX starts a thread.
      return Ucx();
    }();
    return instance;
  }

  void check(ucs_status_t status, const char* action) const {
    if (status != UCS_OK)
      fail(ErrorCode::system, "UCX cannot {}: {}", action, ucs_status_string(status));
  }

  ucp_context_h context = nullptr;

 private:
  Ucx() {
    ucp_config_t* config = nullptr;
    check(ucp_config_read(nullptr, nullptr, &config), "read its settings");
    ucp_params_t params{};
    params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
    params.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
    params.mt_workers_shared = 1;
    const ucs_status_t status =
        ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context);
    ucp_config_release(config);
    check(status, "start");
  }
};

}  // namespace tutti
