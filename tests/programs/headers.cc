// Compiled as C++17, with no more than the installed headers.

#include <vector>

#include <tutti/tutti.h>

#ifdef TUTTI_HAVE_CUDA
#include <tutti/cuda.h>

static_assert(std::is_convertible_v<tutti::cuda::DeviceBuffer<__half>&, tutti::Buffer>);
static_assert(!std::is_copy_constructible_v<tutti::cuda::DeviceBuffer<float>>);
#endif

static_assert(std::is_convertible_v<std::vector<float>&, tutti::Buffer>);
static_assert(std::is_convertible_v<const std::vector<float>&, tutti::ConstBuffer>);
static_assert(!std::is_convertible_v<const std::vector<float>&, tutti::Buffer>);
static_assert(!std::is_convertible_v<std::vector<float>, tutti::ConstBuffer>);
static_assert(!std::is_default_constructible_v<tutti::Buffer>);
static_assert(!std::is_copy_constructible_v<tutti::Communicator>);
static_assert(std::is_aggregate_v<tutti::Options> && std::is_aggregate_v<tutti::Config>);
static_assert(tutti::StreamView(nullptr).is_set() && !tutti::StreamView().is_set());
// An overload would break a program that passes the method to std::async.
static_assert(std::is_member_function_pointer_v<decltype(&tutti::Communicator::subgroup)>);
