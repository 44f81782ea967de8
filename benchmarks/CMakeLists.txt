find_package(CLI11 REQUIRED)

add_executable(tutti-bench main.cc describe.cc failures.cc flags.cc pattern.cc plain_calls.cc rank.cc report.cc
               schedule_simulator.cc simulation.cc stages.cc start_up.cc timer.cc tune.cc workspace.cc peers/tutti.cc)
target_link_libraries(tutti-bench PRIVATE tutti_static CLI11::CLI11 nlohmann_json::nlohmann_json)
install(TARGETS tutti-bench)

# A peer is another library that --compare can time.
function(add_peer name)
  string(TOUPPER ${name} upper)
  target_sources(tutti-bench PRIVATE peers/${name}.cc)
  target_compile_definitions(tutti-bench PRIVATE BENCH_${upper})
  target_link_libraries(tutti-bench PRIVATE ${ARGN})
endfunction()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  add_peer(mpi MPI::MPI_CXX)
endif()

find_package(Gloo QUIET)
if(TARGET gloo)
  if(TUTTI_CUDA AND TARGET gloo_cuda)
    target_compile_definitions(tutti-bench PRIVATE BENCH_GLOO_CUDA)
    target_link_libraries(tutti-bench PRIVATE gloo_cuda)
  endif()
  target_include_directories(tutti-bench SYSTEM PRIVATE ${GLOO_INCLUDE_DIRS})
  add_peer(gloo gloo)
endif()

if(TUTTI_CUDA)
  target_sources(tutti-bench PRIVATE matmul.cc touch.cu)
  target_compile_definitions(tutti-bench PRIVATE BENCH_CUDA)
  target_link_libraries(tutti-bench PRIVATE CUDA::cudart_static)
  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    target_include_directories(tutti-bench SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
    add_peer(nccl ${NCCL_LIBRARY})
    # nccl.h must come before tutti's headers, which a unity build cannot guarantee.
    set_source_files_properties(peers/nccl.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
endif()
