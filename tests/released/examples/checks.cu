// The checked calls, extended to cuBLAS, cuSPARSE, cuRAND and Thrust; and the allocator hook as
// Thrust's allocator.

#include <cublas_v2.h>
#include <curand.h>
#include <cusparse.h>
#include <thrust/execution_policy.h>
#include <thrust/sort.h>

#include <cstdio>

#include <tutti/cuda.h>

namespace cu = tutti::cuda;

template <>
struct cu::StatusTraits<cublasStatus_t> {
  static bool ok(cublasStatus_t status) { return status == CUBLAS_STATUS_SUCCESS; }
  static std::string describe(cublasStatus_t status) { return cublasGetStatusString(status); }
};

template <>
struct cu::StatusTraits<cusparseStatus_t> {
  static bool ok(cusparseStatus_t status) { return status == CUSPARSE_STATUS_SUCCESS; }
  static std::string describe(cusparseStatus_t status) { return cusparseGetErrorString(status); }
};

template <>
struct cu::StatusTraits<curandStatus_t> {
  static bool ok(curandStatus_t status) { return status == CURAND_STATUS_SUCCESS; }
  static std::string describe(curandStatus_t status) {
    return "cuRAND status " + std::to_string(status);
  }
};

template <class Call>
void show_failure(Call call) {
  try {
    call();
  } catch (const tutti::Error& error) {
    std::puts(error.what());
  }
}

int main() {
  const cu::Stream stream(0);
  const auto values = cu::allocate_temporary<float>(1 << 20, 0, stream);
  curandGenerator_t generator = nullptr;
  TUTTI_CHECK(curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_DEFAULT));
  TUTTI_CHECK(curandSetStream(generator, stream.get()));
  TUTTI_CHECK(curandGenerateUniform(generator, values.get(), 1 << 20));

  cu::ThrustAllocator allocator(stream);
  TUTTI_CHECK_THROWING(thrust::sort(thrust::cuda::par(allocator).on(stream.get()), values.get(),
                                    values.get() + (1 << 20)));
  float median = 0;
  cu::copy_to_host(&median, values.get() + (1 << 19), 1, stream);
  stream.synchronize();
  std::printf("the median is %.2f\n", median);

  show_failure([] { TUTTI_CHECK_WITH(cublasSetStream(nullptr, nullptr), "with no handle"); });
  show_failure([] { TUTTI_CHECK(cusparseSetStream(nullptr, nullptr)); });
  show_failure([&] { TUTTI_CHECK(curandSetQuasiRandomGeneratorDimensions(generator, 2)); });
  show_failure([] {
    TUTTI_CHECK_THROWING(thrust::cuda_cub::throw_on_error(cudaErrorInvalidValue, "in Thrust"));
  });
  TUTTI_CHECK(curandDestroyGenerator(generator));
}
