#include "transport/ucx/ucx_context.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>

#include "transport/ucx/ucx_mutex.h"

namespace tutti {
namespace {

using UcxSettings = std::vector<std::pair<const char*, std::string>>;

UcxMutex& contexts_mutex() {
  static UcxMutex& mutex = *new UcxMutex;  // Outlives static objects.
  return mutex;
}

void require_ucx() {
  if (const std::string why = why_no_ucx(); !why.empty()) fail(ErrorCode::unsupported, "{}", why);
}

// `settings` override the UCX_ variables.
ucp_context_h make_ucx_context(const UcxSettings& settings, bool with_events, int ranks) {
  const Ucx& ucx = Ucx::get();
  make_room_for_ucx();
  const BlockedSignals blocked;  // UCX starts a thread.
  ucp_config_t* read = nullptr;
  ucx.check(ucx.ucp_config_read(nullptr, nullptr, &read), "read its settings");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config(read, ucx.ucp_config_release);
  for (const auto& [name, value] : settings)
    ucx.check(ucx.ucp_config_modify(read, name, value.c_str()), fmt::format("set {}", name));
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED |
                      UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
  // Asked for events, UCX passes over the transports that have none.
  params.features = UCP_FEATURE_TAG | (with_events ? UCP_FEATURE_WAKEUP : 0);
  params.mt_workers_shared = 1;
  params.estimated_num_eps = ranks;  // With many, UCX prefers transports that scale, such as DC.
  ucp_context_h context = nullptr;
  ucx.check(ucx.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, read, &context), "start");
  return context;
}

// UCX 1.12 has no query for this. Its description of a context has a line for each resource, which
// ends in "<transport>/<device>".
std::vector<std::string> list_ucx_resources(const UcxSettings& settings) {
  const Ucx& ucx = Ucx::get();
  const std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context(
      make_ucx_context(settings, false, 1), ucx.ucp_cleanup);
  std::string text(64 * kKiB, '\0');
  FILE* stream = fmemopen(text.data(), text.size() - 1, "w");
  if (stream == nullptr) fail_errno("list UCX's devices");
  ucx.ucp_context_print_info(context.get(), stream);
  (void)std::fclose(stream);
  std::vector<std::string> resources;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line.find(" resource ") != std::string::npos)
      resources.push_back(line.substr(line.rfind(' ') + 1));
  }
  return resources;
}

bool would_use_tcp(const UcxSettings& settings) {
  const std::vector<std::string> resources = list_ucx_resources(settings);
  return std::any_of(resources.begin(), resources.end(),
                     [](const std::string& resource) { return resource.starts_with("tcp/"); });
}

bool is_ucx_before(unsigned minor_version) {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  Ucx::get().ucp_get_version(&major, &minor, &release);
  return major == 1 && minor < minor_version;
}

UcxSettings settings_of(const UcxConfig& config, const Rail& rail) {
  // A sender must not write to the receiver's memory itself: one that was stopped could resume, and
  // write to the buffer of a call that has failed meanwhile. Under the protocols that are the
  // default from 1.16, "get_zcopy" would turn rendezvous off on a NIC that cannot do it. Before
  // 1.18 those protocols also fail an assertion, and end the process, if a receiver gives up.
  UcxSettings settings =
      is_ucx_before(18)
          ? UcxSettings{{"PROTO_ENABLE", "n"}, {"RNDV_SCHEME", "get_zcopy"}}
          : UcxSettings{{"PROTO_ENABLE", "y"}, {"RNDV_SCHEME", "auto"}, {"PROTOS", "^rndv/put/*"}};
  settings.emplace_back("RNDV_THRESH", std::to_string(kMaxUcxEagerBytes + 1));
  // The OOB socket watches the peer. UCX's keepalives would start a wireup early, and make
  // endpoints of their own for the replies.
  settings.emplace_back("KEEPALIVE_INTERVAL", "inf");
  settings.emplace_back("RESOLVE_REMOTE_EP_ID", "n");
  // Or else 1.12 may name an endpoint by its address, which a late message would use once freed.
  settings.emplace_back("PROTO_INDIRECT_ID", "on");
  if (!rail.device.empty()) settings.emplace_back("NET_DEVICES", rail.device);
  // UCX warns of a setting for a back end that it does not use.
  if (config.is_rdma || !would_use_tcp(settings)) return settings;
  // A blocking connect over a dead link would outlast the call's timeout.
  settings.emplace_back(is_ucx_before(17) ? "CONN_NB" : "TCP_CONN_NB", "y");
  if (config.ports.first != 0) {
    settings.emplace_back(is_ucx_before(17) ? "PORT_RANGE" : "TCP_PORT_RANGE",
                          fmt::format("{}-{}", config.ports.first, config.ports.last));
  }
  return settings;
}

}  // namespace

void make_room_for_ucx() {
  // More than a context, a worker or an endpoint opens.
  std::array<Descriptor, 16> room;
  for (Descriptor& one : room) one = Descriptor::event();
}

ucp_context_h ucx_context(const UcxConfig& config, int rail) {
  using ContextKey = std::tuple<std::string, bool, int, int>;
  static auto& contexts =
      *new std::map<ContextKey, ucp_context_h, std::less<>>;  // Outlives static objects.
  const Rail& own = config.rails[rail];
  const std::lock_guard lock(contexts_mutex());
  const auto key = std::tie(own.device, own.has_events, config.ports.first, config.ports.last);
  if (const auto found = contexts.find(key); found != contexts.end()) return found->second;
  ucp_context_h context = make_ucx_context(settings_of(config, own), own.has_events, config.ranks);
  contexts.emplace(key, context);
  return context;
}

bool try_register(ucp_context_h context, const void* data, size_t bytes) {
  const Ucx& ucx = Ucx::get();
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = const_cast<void*>(data);
  params.length = bytes;
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  ucp_mem_h handle = nullptr;
  if (ucx.ucp_mem_map(context, &params, &handle) != UCS_OK) return false;
  ucx.ucp_mem_unmap(context, handle);
  return true;
}

ucp_datatype_t copied_datatype() {
  using Bytes = Transport::Bytes;
  static const ucp_datatype_t type = [] {
    ucp_generic_dt_ops_t ops{};
    ops.start_pack = [](void*, const void* bytes, size_t) { return const_cast<void*>(bytes); };
    ops.start_unpack = [](void*, void* bytes, size_t) { return bytes; };
    ops.packed_size = [](void* bytes) { return static_cast<Bytes*>(bytes)->size; };
    ops.pack = [](void* bytes, size_t offset, void* to, size_t room) {
      const auto [data, size] = *static_cast<Bytes*>(bytes);
      const size_t length = std::min(room, size - offset);
      std::memcpy(to, static_cast<const char*>(data) + offset, length);
      return length;
    };
    ops.unpack = [](void* bytes, size_t offset, const void* from, size_t length) {
      const auto [data, size] = *static_cast<Bytes*>(bytes);
      if (offset > size || length > size - offset) return UCS_ERR_MESSAGE_TRUNCATED;
      std::memcpy(static_cast<char*>(const_cast<void*>(data)) + offset, from, length);
      return UCS_OK;
    };
    ops.finish = [](void*) {};
    ucp_datatype_t made = 0;
    Ucx::get().check(Ucx::get().ucp_dt_create_generic(&ops, nullptr, &made), "make a data type");
    return made;
  }();
  return type;
}

std::string why_no_ucx() {
  try {
    return Ucx::get().is_inherited() ? "a forked child cannot use the UCX that its parent loaded"
                                     : "";
  } catch (const Error& error) {
    return message_of(error);
  }
}

std::vector<std::string> list_ucx_devices(bool all) {
  require_ucx();
  const std::lock_guard lock(contexts_mutex());
  std::vector<std::string> devices =
      list_ucx_resources(all ? UcxSettings{{"NET_DEVICES", "all"}} : UcxSettings{});
  for (std::string& device : devices) device.erase(0, device.rfind('/') + 1);
  return devices;
}

void start_ucx(const UcxConfig& config) {
  require_ucx();
  for (int rail = 0; rail < std::ssize(config.rails); ++rail) ucx_context(config, rail);
}

void register_with_ucx(const UcxConfig& config, const void* data, size_t bytes) {
  for (int rail = 0; rail < std::ssize(config.rails) && config.is_rdma && !config.copies; ++rail) {
    ucp_context_h context = ucx_context(config, rail);
    const std::lock_guard lock(contexts_mutex());
    try_register(context, data, bytes);
  }
}

}  // namespace tutti
