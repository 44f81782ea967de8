#include "core/tuning_table.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <set>
#include <span>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tutti {
namespace {

using Json = nlohmann::json;

constexpr size_t kTableVersion = 1;
constexpr size_t kMaxTableBytes = 4 * kMiB;
constexpr std::array kMemoryNames{"host", "cuda"};

std::string read_text(const std::string& path) {
  errno = 0;
  std::ifstream file(path);
  std::string text(kMaxTableBytes + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (file.good()) throw_invalid("it is larger than {} MiB", kMaxTableBytes / kMiB);
  if (!file.eof()) throw_invalid("it cannot be read: {}", std::generic_category().message(errno));
  text.resize(file.gcount());
  return text;
}

// Rejects duplicate keys and deep nesting, both of which the JSON parser would accept.
class StrictReader final : public Json::json_sax_t {
 public:
  bool start_object(size_t /*size*/) override { return descend(); }
  bool start_array(size_t /*size*/) override { return descend(); }
  bool end_object() override { return ascend(); }
  bool end_array() override { return ascend(); }
  bool key(std::string& name) override {
    if (!keys_.back().insert(name).second)
      throw_invalid("it has {} twice in one object", in_quotes(name));
    return true;
  }
  // The second pass in `parse_strictly` reports syntax errors.
  bool parse_error(size_t /*at*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }

 private:
  bool descend() {
    if (keys_.size() == 4) throw_invalid("it is nested too deeply");
    keys_.emplace_back();
    return true;
  }
  bool ascend() {
    keys_.pop_back();
    return true;
  }

  std::vector<std::set<std::string>> keys_;  // Of each open object or list.
};

// Two passes, since the parser's own callback takes quadratic time on a long list.
Json parse_strictly(const std::string& text) try {
  StrictReader reader;
  Json::sax_parse(text, &reader, Json::input_format_t::json, true, true);
  return Json::parse(text, nullptr, true, true);
} catch (const Json::exception& error) {
  throw_invalid("it is not JSON: {}", in_quotes(std::strchr(error.what(), ' ') + 1));
}

// The members of one object, each taken once.
class Members {
 public:
  Members(Json object, std::string name) : object_(std::move(object)), name_(std::move(name)) {
    if (!object_.is_object()) throw_invalid("{} is no object", name_);
  }

  Json take(const char* key) {
    if (!object_.contains(key)) throw_invalid("{} has no \"{}\"", name_, key);
    Json value = std::move(object_[key]);
    object_.erase(key);
    return value;
  }

  size_t number(const char* key, size_t min, size_t max) {
    const Json value = take(key);
    if (!value.is_number_unsigned() || value < min || value > max)
      throw_invalid("\"{}\" of {} is {}; give a whole number from {} to {}", key, name_,
                    value.dump(), min, max);
    return value;
  }

  template <class Enum>
  Enum choice(const char* key, std::span<const char* const> names) {
    const Json value = take(key);
    const auto found = std::find(names.begin(), names.end(), value);
    if (found == names.end())
      throw_invalid("\"{}\" of {} is {}; valid values are {}", key, name_, value.dump(),
                    fmt::join(names, ", "));
    return static_cast<Enum>(found - names.begin());
  }

  void require_no_more() const {
    if (!object_.empty())
      throw_invalid("{} has {}, which means nothing", name_, in_quotes(object_.begin().key()));
  }

 private:
  Json object_;
  std::string name_;
};

Rule parse_rule(const Json& object, size_t number) {
  Members members(object, fmt::format("rule {}", number));
  Rule rule;
  rule.ranks = static_cast<int>(members.number("ranks", 2, kMaxRanks));
  rule.hosts = static_cast<int>(members.number("hosts", 1, rule.ranks));
  rule.on_device = members.choice<bool>("memory", kMemoryNames);
  rule.collective =
      kTunableCollectives.at(members.choice<size_t>("collective", kTunableCollectives));
  rule.from_bytes = members.number("from_bytes", 0, PTRDIFF_MAX);
  // A rule may name only a route that can be set up beside the communicator's default route.
  using enum RouteKind;
  const auto routes = rule.on_device ? std::vector{automatic, staged, nccl, pinned}
                                     : std::vector{automatic, network};
  std::vector<const char*> names(routes.size());
  std::transform(routes.begin(), routes.end(), names.begin(),
                 [](RouteKind route) { return name(route); });
  rule.route = routes[members.choice<size_t>("route", names)];
  rule.algorithm = members.choice<Algorithm>("algorithm", kAlgorithmNames);
  members.require_no_more();
  return rule;
}

bool precedes(const Rule& a, const Rule& b) {
  return std::pair(a.subject(), a.from_bytes) < std::pair(b.subject(), b.from_bytes);
}

}  // namespace

TuningTable TuningTable::read(const std::string& path, const std::string& what) try {
  Members members(parse_strictly(read_text(path)), "the table");
  if (const size_t version = members.number("version", 1, INT_MAX); version > kTableVersion)
    throw_invalid("it has version {}, and this tutti reads up to {}", version, kTableVersion);
  const Json rules = members.take("rules");
  if (!rules.is_array()) throw_invalid("\"rules\" is no list");
  members.require_no_more();

  TuningTable table;
  for (const Json& rule : rules) table.rules.push_back(parse_rule(rule, table.rules.size() + 1));
  std::sort(table.rules.begin(), table.rules.end(), precedes);
  const auto twin =
      std::adjacent_find(table.rules.begin(), table.rules.end(), std::not_fn(precedes));
  if (twin != table.rules.end()) {
    throw_invalid("it has two rules for {} on {} ranks from {} bytes", twin->collective,
                  twin->ranks, twin->from_bytes);
  }
  return table;
} catch (const Error& error) {
  throw_invalid("{} names {}, but {}", what, in_quotes(path), message_of(error));
}

std::string TuningTable::to_json() const {
  std::vector<Rule> sorted = rules;
  std::sort(sorted.begin(), sorted.end(), precedes);
  std::vector<std::string> lines;
  lines.reserve(sorted.size());
  for (const Rule& rule : sorted) {
    lines.push_back(nlohmann::ordered_json{{"ranks", rule.ranks},
                                           {"hosts", rule.hosts},
                                           {"memory", kMemoryNames.at(rule.on_device ? 1 : 0)},
                                           {"collective", rule.collective},
                                           {"from_bytes", rule.from_bytes},
                                           {"route", name(rule.route)},
                                           {"algorithm", name(rule.algorithm)}}
                        .dump());
  }
  return fmt::format("{{\"version\": {}, \"rules\": [\n  {}\n]}}\n", kTableVersion,
                     fmt::join(lines, ",\n  "));
}

}  // namespace tutti
