# What users of the release c140ee3 have, and must keep working. Do not edit the files below.
#
#   examples/    Its examples, unchanged. They are built here as released-NAME, or by the test.
#   table.json   Written by its `tutti-bench --tune`: for every collective with 3 ranks on one host,
#                and then for allreduce with 5 ranks over TCP.
#   trace.json   Written by its example-collectives, with 2 ranks and TUTTI_TRACE.

function(add_released source)
  get_filename_component(name ${source} NAME_WE)
  add_executable(released-${name} examples/${source})
  target_link_libraries(released-${name} PRIVATE tutti::tutti ${ARGN})
endfunction()

foreach(source allreduce.cc collectives.cc trainer.cc elastic_trainer.cc)
  add_released(${source})
endforeach()
add_released(with_mpi.cc MPI::MPI_CXX)

if(TUTTI_CUDA)
  foreach(source streams.cu replicas.cc graph.cc)
    add_released(${source} CUDA::cudart_static)
  endforeach()
  if(TARGET CUDA::cublas AND TARGET CUDA::cusparse AND TARGET CUDA::curand)
    add_released(checks.cu CUDA::cudart_static CUDA::cublas CUDA::cusparse CUDA::curand)
  endif()
endif()

if(TARGET tutti::nccl)
  add_released(from_c.c tutti::nccl)
  target_include_directories(released-from_c SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
endif()
