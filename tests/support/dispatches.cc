#include "tests/support/dispatches.h"

#include <fstream>

#include <nlohmann/json.hpp>

namespace tutti::test {
namespace {

std::vector<nlohmann::json> read_dispatches(const std::string& path, int rank) {
  std::vector<nlohmann::json> found;
  for (const nlohmann::json& event : nlohmann::json::parse(std::ifstream(path))) {
    if (event.value("name", "") == "dispatch" && event.at("pid") == rank + 1)
      found.push_back(event.at("args"));
  }
  return found;
}

}  // namespace

TestLayout Dispatches::tracing(TestLayout layout) const {
  layout.config.trace = path();
  return layout;
}

std::vector<std::string> Dispatches::of(int rank) const {
  std::vector<std::string> texts;
  for (const nlohmann::json& dispatch : read_dispatches(path(), rank)) {
    std::string& text = texts.emplace_back(dispatch.at("route"));
    for (const char* key : {"algorithm", "kernel"}) {
      if (dispatch.contains(key)) text += " " + dispatch.at(key).get<std::string>();
    }
  }
  return texts;
}

std::set<std::string> Dispatches::kernels(int rank) const {
  std::set<std::string> names;
  for (const nlohmann::json& dispatch : read_dispatches(path(), rank)) {
    if (dispatch.contains("kernel")) names.insert(dispatch.at("kernel").get<std::string>());
  }
  return names;
}

unsigned Dispatches::max_blocks(int rank) const {
  unsigned blocks = 0;
  for (const nlohmann::json& dispatch : read_dispatches(path(), rank))
    blocks = std::max(blocks, dispatch.value("blocks", 0U));
  return blocks;
}

}  // namespace tutti::test
