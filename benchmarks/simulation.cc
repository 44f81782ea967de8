// --simulate: the simulated time of the algorithm that tutti would choose, beside the cost model's.

#include <fstream>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "benchmarks/modes.h"
#include "benchmarks/schedule_simulator.h"
#include "benchmarks/shapes.h"
#include "core/error.h"

namespace tutti::bench {

void simulate(const Flags& flags) {
  const int ranks = flags.threads;
  if (ranks < 2) throw_invalid("--simulate needs two ranks or more");
  if (flags.root >= ranks)
    throw_invalid("the root is {}, but there are {} ranks", flags.root, ranks);
  const Settings settings = read_settings({});
  const Costs costs{.latency = flags.latency, .byte = 8e-3 / flags.bandwidth};
  const size_t element_bytes = size_of(flags.types[0]);
  nlohmann::json rows = nlohmann::json::array();
  fmt::print("# SIMULATION, not a measurement: {} hosts with a rank each, {} us, {} Gbit/s\n",
             ranks, flags.latency, flags.bandwidth);
  fmt::print("# {:<14} {:>13} {:>19} {:>14} {:>14}\n", "collective", "bytes", "algorithm",
             "simulated, us", "cost model, us");
  for (const Kind kind : flags.kinds) {
    const char* collective = name(kind);
    const std::optional<CollShape> roles = tunable_shape(kind);
    if (!roles) throw_invalid("{} has no schedule to simulate", collective);
    CollShape shape{roles->from, roles->to, static_cast<uint8_t>(element_bytes), ranks, flags.root};
    const size_t parts = shape.has_parts() ? ranks : 1;
    for (const size_t size : flags.sizes) {
      shape.bytes = std::max<size_t>(size / parts / element_bytes, 1) * element_bytes;
      // The choice ignores `costs`, because a real job does not know its network either.
      const AlgorithmChoice choice = choose_algorithm(shape, settings, settings.reproducible);
      const Simulated time = tutti::simulate(choice, shape, costs);
      const double model = estimate(choice, shape, costs);
      fmt::print("  {:<14} {:>13} {:>19} {:>14.1f} {:>14.1f}{}\n", collective, shape.bytes * parts,
                 name(choice.algorithm), time.microseconds, model,
                 time.sampled ? "  (sampled ranks)" : "");
      rows.push_back({{"collective", collective},
                      {"bytes", shape.bytes * parts},
                      {"algorithm", name(choice.algorithm)},
                      {"simulated_us", time.microseconds},
                      {"model_us", model},
                      {"sampled", time.sampled}});
    }
  }
  const nlohmann::json all{{"version", 1},
                           {"simulation", true},
                           {"ranks", ranks},
                           {"latency_us", flags.latency},
                           {"bandwidth_gbit_s", flags.bandwidth},
                           {"rows", rows}};
  if (!flags.json.empty() && !(std::ofstream(flags.json) << all.dump(1) << std::endl))
    fail_errno("write " + in_quotes(flags.json));
}

}  // namespace tutti::bench
