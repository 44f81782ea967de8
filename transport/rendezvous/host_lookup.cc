#include "transport/rendezvous/host_lookup.h"

#include <sys/utsname.h>

#include <algorithm>
#include <cctype>
#include <future>
#include <thread>

#include "core/threads.h"

namespace tutti {
namespace {

// Thousands of waiting ranks may share one name server.
constexpr auto kQueryInterval = 1s;
// A name that is still missing by then may well be misspelt.
constexpr auto kMissingNameWarningTime = 10s;

bool is_own_name(const std::string& host) {
  utsname system{};
  uname(&system);
  const std::string_view own = system.nodename;
  return host.substr(0, host.find('.')) == own.substr(0, own.find('.'));
}

// getaddrinfo cannot be interrupted and may block for many seconds, so it gets a thread, which is
// abandoned at the deadline.
std::vector<Address> resolve_within(const std::string& host, int port, const Countdown& deadline) {
  using Query = std::packaged_task<std::vector<Address>()>;
  const auto query = std::make_shared<Query>([=] { return Address::resolve(host, port); });
  auto answer = query->get_future();
  std::thread thread = start_thread("tutti-resolve", [query] { (*query)(); });
  try {
    while (answer.wait_for(deadline.next_sleep()) != std::future_status::ready) {
      if (!deadline.is_over()) continue;
      thread.detach();
      return {};
    }
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
  return answer.get();
}

}  // namespace

HostLookup::HostLookup(std::string host, int port) : host_(std::move(host)), port_(port) {
  const auto is_legal = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view(".-_:%").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (host_.empty() || !std::all_of(host_.begin(), host_.end(), is_legal))
    throw_invalid("the host of the rendezvous is {}; give a name or an address", in_quotes(host_));
}

const std::vector<Address>& HostLookup::find(const Countdown& deadline) {
  if (Clock::now() < next_query_) return addresses_;
  try {
    if (auto found = resolve_within(host_, port_, deadline); !found.empty())
      addresses_ = std::move(found);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_argument) throw;
    failure_ = message_of(error);
    // A host often cannot resolve its own name, though others can.
    if (is_own_name(host_) || host_ == "localhost")
      addresses_ = Address::resolve("127.0.0.1", port_);
  }
  next_query_ = Clock::now() + kQueryInterval;
  return addresses_;
}

const std::vector<Address>& HostLookup::await(const BootstrapArgs& bootstrap) {
  Deadline warn_at = Clock::now() + kMissingNameWarningTime;
  while (find(bootstrap.deadline).empty()) {
    if (bootstrap.deadline.is_over()) {
      fail(ErrorCode::timeout, "the rendezvous at {} was not found within {}: {}", describe(),
           tutti::describe(bootstrap.timeout), failure_);
    }
    if (Clock::now() > warn_at) {
      Log{bootstrap.log, bootstrap.rank}(LogLevel::warn, "{}; still trying", failure_);
      warn_at = Deadline::max();
    }
    std::this_thread::sleep_for(bootstrap.deadline.next_sleep());
  }
  return addresses_;
}

bool HostLookup::means_loopback() const {
  return host_.starts_with("localhost") || host_.starts_with("127.") || host_ == "::1";
}

std::string HostLookup::describe() const { return fmt::format("{} port {}", host_, port_); }

}  // namespace tutti
