#pragma once

// The small network that the trainers teach a sine.

#include <array>
#include <cmath>
#include <random>
#include <vector>

#include <tutti/tutti.h>

inline constexpr size_t kHidden = 16;
inline constexpr int kBatch = 120;
inline constexpr int kSteps = 400;
inline constexpr double kRate = 0.1;

// y = sum over units of out * tanh(in * x + bias). Adds one sample's gradient, and returns its
// loss.
inline double learn(const std::vector<double>& weights, double x, double target,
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

inline std::vector<double> draw_weights(int seed) {
  std::mt19937 random(seed);
  std::vector<double> weights(3 * kHidden);
  for (double& weight : weights) weight = std::uniform_real_distribution(-1.0, 1.0)(random);
  return weights;
}

// Each rank computes the gradient of its share of the batch, so any number of ranks follows the
// same curve. Returns the loss.
inline double train(tutti::Communicator& comm, std::vector<double>& weights, int step) {
  std::mt19937 data(step);  // The same batch on every rank.
  std::vector<double> gradient(weights.size());
  std::array<double, 1> loss{};
  for (int sample = 0; sample < kBatch; ++sample) {
    const double x = std::uniform_real_distribution(-3.0, 3.0)(data);
    if (sample % comm.size() == comm.rank()) loss[0] += learn(weights, x, std::sin(x), gradient);
  }
  comm.allreduce_batch({gradient, loss}, {.scale = 1.0 / kBatch});
  for (size_t i = 0; i < weights.size(); ++i) weights[i] -= kRate * gradient[i];
  return loss[0];
}
