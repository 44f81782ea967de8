#include "core/settings.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <span>

#include <fmt/format.h>

#include "core/error.h"
#include "core/hash.h"
#include "core/tuning_table.h"

namespace tutti {
namespace {

constexpr std::array<std::string_view, 18> kVariables{
    "TUTTI_RANK",      "TUTTI_SIZE",       "TUTTI_RENDEZVOUS",
    "TUTTI_TIMEOUT",   "TUTTI_TRANSPORT",  "TUTTI_ROUTE",
    "TUTTI_ALGORITHM", "TUTTI_INTERFACE",  "TUTTI_REPRODUCIBLE",
    "TUTTI_LOG",       "TUTTI_PORTS",      "TUTTI_SECRET",
    "TUTTI_TLS",       "TUTTI_SILENCE",    "TUTTI_TRACE",
    "TUTTI_TUNING",    "TUTTI_MAX_BLOCKS", "TUTTI_KEEPALIVE_TIMEOUT"};
constexpr size_t kMinScratch = 2 * kMiB;  // Device memory is mapped in pages of this size.

std::string_view trim(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

// Values ignore case, and may have '_' in place of '-'.
std::string normalised(std::string_view text) {
  std::string result;
  for (const unsigned char c : trim(text))
    result += c == '_' ? '-' : static_cast<char>(std::tolower(c));
  return result;
}

// A value, and the name under which the user gave it.
struct Given {
  std::string name;
  std::string text;
};

std::optional<Given> from_variable(const char* name) {
  const auto text = variable(name);
  return text ? std::optional<Given>({name, *text}) : std::nullopt;
}

std::optional<Given> given(const std::string& member, const char* member_name, const char* name) {
  return member.empty() ? from_variable(name)
                        : Given{fmt::format("Config::{}", member_name), member};
}

template <class Enum>
Enum parse_choice(const Given& value, std::span<const char* const> names) {
  const auto found = std::find(names.begin(), names.end(), normalised(value.text));
  if (found == names.end()) {
    throw_invalid("{} is {}; valid values are {}", value.name, in_quotes(value.text),
                  fmt::join(names, ", "));
  }
  return static_cast<Enum>(found - names.begin());
}

bool parse_switch(const Given& value) {
  static constexpr std::array kNames{"0", "1", "false", "true", "no", "yes", "off", "on"};
  return parse_choice<int>(value, kNames) % 2 == 1;
}

milliseconds parse_duration(const Given& value) {
  static constexpr std::array<std::pair<std::string_view, double>, 7> kUnits{
      {{"", 1e3}, {"ms", 1}, {"s", 1e3}, {"sec", 1e3}, {"m", 6e4}, {"min", 6e4}, {"h", 3.6e6}}};
  const std::string text = normalised(value.text);
  double number = 0;
  const char* end = text.data() + text.size();
  const std::string_view unit = trim({std::from_chars(text.data(), end, number).ptr, end});
  for (const auto& [name, factor] : kUnits) {
    if (unit == name && number > 0 && std::isfinite(number)) {
      return milliseconds(
          std::llround(std::clamp<double>(number * factor, 1, kMaxTimeout.count())));
    }
  }
  throw_invalid("{} is {}; give a time above zero, such as 90, 90s, 500ms, 10m or 1.5h", value.name,
                in_quotes(value.text));
}

// "bcube:3" also sets the base.
void parse_algorithm(Given value, Settings& settings) {
  if (normalised(value.text).starts_with("bcube:")) {
    settings.bcube_base =
        parse_integer("the base in " + value.name, normalised(value.text).substr(6), 2, kMaxRanks);
    value.text = "bcube";
  }
  settings.algorithm = parse_choice<Algorithm>(value, kAlgorithmNames);
}

std::vector<std::string> parse_list(std::string_view text) {
  std::vector<std::string> items;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(", "), text.size());
    if (end > 0) items.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return items;
}

PortRange parse_ports(const Given& value) {
  const std::string_view text = value.text;
  const size_t dash = text.find_first_of("-:");
  const auto port = [&](std::string_view part, int min) {
    return parse_integer(fmt::format("a port in {} (a range, such as 50000-50100)", value.name),
                         trim(part), min, 65535);
  };
  const int first = port(text.substr(0, dash), 1);
  return {first, dash == std::string_view::npos ? first : port(text.substr(dash + 1), first)};
}

bool read_switch(std::optional<bool> member, const char* name) {
  const auto value = from_variable(name);
  return member ? *member : value && parse_switch(*value);
}

void read_time(milliseconds member, const char* member_name, const char* name, milliseconds& time) {
  if (member < 0ms) throw_invalid("Config::{} is negative ({})", member_name, describe(member));
  if (member > 0ms) {
    time = std::min(member, kMaxTimeout);
  } else if (const auto value = from_variable(name)) {
    time = parse_duration(*value);
  }
}

// The keepalive timeout has two variables. Returns the one to read, and throws if they conflict.
const char* name_of_silence() {
  const auto silence = from_variable("TUTTI_SILENCE");
  const auto keepalive = from_variable("TUTTI_KEEPALIVE_TIMEOUT");
  if (silence && keepalive && parse_duration(*silence) != parse_duration(*keepalive)) {
    throw_invalid(
        "TUTTI_SILENCE is {} and TUTTI_KEEPALIVE_TIMEOUT is {}, but they are one setting; keep one",
        in_quotes(silence->text), in_quotes(keepalive->text));
  }
  return keepalive ? "TUTTI_KEEPALIVE_TIMEOUT" : "TUTTI_SILENCE";
}

void read_network_settings(const Config& config, Settings& settings) {
  if (const auto value = given(config.interface, "interface", "TUTTI_INTERFACE"))
    settings.interfaces = parse_list(value->text);
  if (const auto value = given(config.ports, "ports", "TUTTI_PORTS"))
    settings.ports = parse_ports(*value);
  if (const auto value = given(config.secret, "secret", "TUTTI_SECRET"))
    settings.secret = trim(value->text);
  settings.tls = read_switch(config.tls, "TUTTI_TLS");
  if (!settings.tls) return;
  if (settings.secret.empty())
    throw_invalid(
        "TUTTI_TLS needs TUTTI_SECRET, the same on all ranks; `openssl rand -hex 32` makes one");
  const auto refuse = [](const std::string& what) {
    throw_invalid("TUTTI_TLS encrypts tutti's own TCP, and cannot cover {}", what);
  };
  if (config.make_transport) refuse("Config::make_transport");
  if (settings.route == RouteKind::nccl) refuse("the nccl route");
  if (settings.keeps_ranks_apart() && settings.transport != TransportKind::tcp)
    refuse(fmt::format("the {} transport", name(settings.transport)));
}

std::string fingerprint_of(const TuningTable& table) {
  uint64_t hash = 1;
  for (const char c : table.to_json()) hash = mix(hash, c);
  return fmt::format("{:016x}", hash);
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  if (value == nullptr || trim(value).empty()) return std::nullopt;
  return std::string(trim(value));
}

int parse_integer(std::string_view what, std::string_view text, int min, int max) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < min || value > max) {
    throw_invalid("{} is {}; give a whole number from {} to {}", what, in_quotes(text), min, max);
  }
  return value;
}

Settings read_settings(const Config& config) {
  Settings settings;
  read_time(config.timeout, "timeout", "TUTTI_TIMEOUT", settings.timeout);
  read_time(config.silence, "silence", config.silence > 0ms ? "" : name_of_silence(),
            settings.silence);
  if (const auto value = given(config.trace, "trace", "TUTTI_TRACE")) settings.trace = value->text;
  settings.reproducible = read_switch(config.reproducible, "TUTTI_REPRODUCIBLE");
  if (const auto value = given(config.transport, "transport", "TUTTI_TRANSPORT")) {
    settings.transport = parse_choice<TransportKind>(*value, kTransportNames);
  }
  if (const auto value = given(config.route, "route", "TUTTI_ROUTE")) {
    settings.route = parse_choice<RouteKind>(*value, kRouteNames);
  }
  if (const auto value = given(config.algorithm, "algorithm", "TUTTI_ALGORITHM")) {
    parse_algorithm(*value, settings);
  }
  if (const auto value = given(config.tuning, "tuning", "TUTTI_TUNING"))
    settings.table = std::make_shared<TuningTable>(TuningTable::read(value->text, value->name));
  read_network_settings(config, settings);
  if (const auto value = given(config.log, "log", "TUTTI_LOG")) {
    settings.log = parse_choice<LogLevel>(*value, std::array{"off", "warn", "info", "debug"});
  }
  if (config.max_blocks < 0)
    throw_invalid("Config::max_blocks is negative ({})", config.max_blocks);
  settings.max_blocks = config.max_blocks;
  if (const auto value = from_variable("TUTTI_MAX_BLOCKS"); value && config.max_blocks == 0)
    settings.max_blocks = parse_integer(value->name, value->text, 1, 1 << 20);
  if (config.max_scratch_bytes > 0) {
    if (config.max_scratch_bytes < kMinScratch) {
      throw_invalid("Config::max_scratch_bytes is {}; the least is {}", config.max_scratch_bytes,
                    kMinScratch);
    }
    settings.max_scratch_bytes = config.max_scratch_bytes / kMinScratch * kMinScratch;
  }
  if (settings.reproducible && settings.route == RouteKind::nccl) {
    throw_invalid("the nccl route cannot be reproducible: NCCL chooses its own order of additions");
  }
  settings.make_transport = config.make_transport;
  return settings;
}

std::string Settings::shared() const {
  return fmt::format(
      "transport={} tls={} route={} algorithm={}{} reproducible={} max_blocks={} "
      "max_scratch_bytes={} tuning={}",
      make_transport ? "custom" : name(transport), tls, name(route), name(algorithm),
      algorithm == Algorithm::bcube ? fmt::format(":{}", bcube_base) : "", reproducible, max_blocks,
      max_scratch_bytes, table ? fingerprint_of(*table) : "none");
}

std::vector<std::string> unknown_variables() {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view name = text.substr(0, text.find('='));
    if (name.starts_with("TUTTI_") && std::count(kVariables.begin(), kVariables.end(), name) == 0) {
      names.emplace_back(name);
    }
  }
  return names;
}

}  // namespace tutti
