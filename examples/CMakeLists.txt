function(add_example source)
  get_filename_component(name ${source} NAME_WE)
  add_executable(example-${name} ${source})
  target_link_libraries(example-${name} PRIVATE tutti::tutti ${ARGN})
endfunction()

foreach(source allreduce.cc collectives.cc trainer.cc)
  add_example(${source})
endforeach()

if(TUTTI_CUDA)
  foreach(source streams.cu replicas.cc graph.cc)
    add_example(${source} CUDA::cudart_static)
  endforeach()
  # The full toolkit has these libraries; tutti itself links none of them.
  if(TARGET CUDA::cublas AND TARGET CUDA::cusparse AND TARGET CUDA::curand)
    add_example(checks.cu CUDA::cudart_static CUDA::cublas CUDA::cusparse CUDA::curand)
  endif()
endif()
