#include "benchmarks/matmul.h"

#include <tutti/cuda.h>

#include "core/shared_library.h"

#if __has_include(<cublas_v2.h>)
#include <cublas_v2.h>

#include <random>

namespace tutti::bench {
namespace {

// Loaded only on request: with eager loading, cuBLAS takes seconds.
struct Cublas {
  SharedLibrary library{fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR).c_str(),
                        "--beside-matmul"};
  TUTTI_IMPORT(cublasCreate);
  TUTTI_IMPORT(cublasDestroy);
  TUTTI_IMPORT(cublasSetStream);
  TUTTI_IMPORT(cublasSgemmEx);
};

class CublasMatmul final : public Matmul {
 public:
  explicit CublasMatmul(int device)
      : stream_(device), in_(kRows * kDepth, device), out_(kRows * kDepth, device) {
    // Random bf16 values: zeros draw less power, so the GPU would run faster than on real data.
    std::vector<uint16_t> values(in_.size());
    std::minstd_rand random(device + 1);
    for (uint16_t& value : values) value = (random() & 0x80ff) | 0x3c00;
    cuda::copy_to_device(in_.data(), values.data(), values.size(), stream_);
    check(cublas_.cublasCreate(&handle_));
    check(cublas_.cublasSetStream(handle_, stream_.get()));
    queue();  // Loads the kernel early: a lazy load could deadlock with a collective's kernel.
    synchronize();
  }
  ~CublasMatmul() override { cublas_.cublasDestroy(handle_); }

  void queue() override {
    const float one = 1;
    const float zero = 0;
    check(cublas_.cublasSgemmEx(handle_, CUBLAS_OP_T, CUBLAS_OP_N, kRows, kDepth, kDepth, &one,
                                in_.data(), CUDA_R_16BF, kDepth, in_.data(), CUDA_R_16BF, kDepth,
                                &zero, out_.data(), CUDA_R_16BF, kRows));
  }
  void synchronize() override { stream_.synchronize(); }

 private:
  static constexpr size_t kRows = 8192;
  static constexpr size_t kDepth = 4096;

  static void check(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS)
      fail(ErrorCode::cuda, "cuBLAS failed with status {}", static_cast<int>(status));
  }

  Cublas cublas_;
  cuda::Stream stream_;
  cuda::DeviceBuffer<uint16_t> in_;
  cuda::DeviceBuffer<uint16_t> out_;
  cublasHandle_t handle_ = nullptr;
};

}  // namespace

std::unique_ptr<Matmul> make_matmul(int device) { return std::make_unique<CublasMatmul>(device); }

}  // namespace tutti::bench

#else

std::unique_ptr<tutti::bench::Matmul> tutti::bench::make_matmul(int /*device*/) {
  throw_invalid("--beside-matmul: this build has no cuBLAS");
}

#endif
