#pragma once

// The model of the example trainers: a network with one hidden layer that learns sin(x).

#include <array>
#include <cmath>
#include <random>
#include <vector>

#include <tutti/tutti.h>

inline constexpr size_t kHidden = 16;
inline constexpr int kBatch = 120;
inline constexpr int kSteps = 400;
inline constexpr double kLearningRate = 0.1;

// y = sum over units of out * tanh(in * x + bias). Adds one sample's gradient, and returns its
// loss.
inline double accumulate_gradient(const std::vector<double>& weights, double x, double target,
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

inline std::vector<double> random_weights(int seed) {
  std::mt19937 random(seed);
  std::vector<double> weights(3 * kHidden);
  for (double& weight : weights) weight = std::uniform_real_distribution(-1.0, 1.0)(random);
  return weights;
}

struct Gradient {
  std::vector<double> values;
  double loss = 0;
};

// The gradient of this rank's part of the batch. The whole batch does not depend on the number of
// ranks, so neither does the loss curve.
inline Gradient compute_gradient(const std::vector<double>& weights, int step, int rank,
                                 int ranks) {
  std::mt19937 data(step);  // The same batch on every rank.
  Gradient gradient{std::vector<double>(weights.size())};
  for (int sample = 0; sample < kBatch; ++sample) {
    const double x = std::uniform_real_distribution(-3.0, 3.0)(data);
    if (sample % ranks == rank)
      gradient.loss += accumulate_gradient(weights, x, std::sin(x), gradient.values);
  }
  return gradient;
}

inline void sgd_step(std::vector<double>& weights, const Gradient& gradient) {
  for (size_t i = 0; i < weights.size(); ++i) weights[i] -= kLearningRate * gradient.values[i];
}

// One data-parallel step. Returns the mean loss.
inline double train(tutti::Communicator& comm, std::vector<double>& weights, int step) {
  Gradient gradient = compute_gradient(weights, step, comm.rank(), comm.size());
  comm.allreduce_batch({gradient.values, gradient.loss}, {.scale = 1.0 / kBatch});
  sgd_step(weights, gradient);
  return gradient.loss;
}
