// Data-parallel training of a small network. Each rank computes the gradient of its share of every
// batch, so any number of ranks follows the same curve: mpirun -np 3 example-trainer

#include <array>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include <tutti/tutti.h>

namespace {

constexpr size_t kHidden = 16;
constexpr int kBatch = 120;
constexpr int kSteps = 400;
constexpr double kRate = 0.1;

// y = sum over units of out * tanh(in * x + bias). Adds one sample's gradient, and returns its
// loss.
double learn(const std::vector<double>& weights, double x, double target,
             std::vector<double>& gradient) {
  const auto in = [](size_t unit) { return 3 * unit; };
  const auto bias = [](size_t unit) { return 3 * unit + 1; };
  const auto out = [](size_t unit) { return 3 * unit + 2; };

  std::array<double, kHidden> hidden{};
  double error = -target;
  for (size_t unit = 0; unit < kHidden; ++unit) {
    hidden[unit] = std::tanh(weights[in(unit)] * x + weights[bias(unit)]);
    error += weights[out(unit)] * hidden[unit];
  }
  for (size_t unit = 0; unit < kHidden; ++unit) {
    const double slope = error * weights[out(unit)] * (1 - hidden[unit] * hidden[unit]);
    gradient[in(unit)] += slope * x;
    gradient[bias(unit)] += slope;
    gradient[out(unit)] += error * hidden[unit];
  }
  return error * error / 2;
}

}  // namespace

int main() {
  auto comm = tutti::Communicator::from_environment();

  // Each rank draws its own weights, and all start from rank 0's.
  std::mt19937 own(comm.rank());
  std::vector<double> weights(3 * kHidden);
  for (double& weight : weights) weight = std::uniform_real_distribution(-1.0, 1.0)(own);
  comm.broadcast(weights, /*root=*/0);

  std::mt19937 data(2026);  // The same batches on every rank.
  for (int step = 0; step <= kSteps; ++step) {
    std::vector<double> gradient(weights.size());
    std::array<double, 1> loss{};
    for (int sample = 0; sample < kBatch; ++sample) {
      const double x = std::uniform_real_distribution(-3.0, 3.0)(data);
      if (sample % comm.size() == comm.rank()) loss[0] += learn(weights, x, std::sin(x), gradient);
    }
    comm.allreduce_batch({gradient, loss}, {.scale = 1.0 / kBatch});
    for (size_t i = 0; i < weights.size(); ++i) weights[i] -= kRate * gradient[i];
    if (comm.rank() == 0 && step % 100 == 0) std::printf("step %3d  loss %.8f\n", step, loss[0]);
  }
}
