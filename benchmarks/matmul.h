#pragma once

#include <memory>

namespace tutti::bench {

// Imitates a model's compute that overlaps the collectives: a bf16 product of 8192 x 4096 by
// 4096 x 4096, on its own stream.
class Matmul {
 public:
  virtual ~Matmul() = default;
  virtual void queue() = 0;
  virtual void synchronize() = 0;
};

// `device` must be current.
std::unique_ptr<Matmul> make_matmul(int device);

}  // namespace tutti::bench
