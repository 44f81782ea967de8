# For a Python package that builds the library itself. Include it before adding the library's folder.

# The toolkit is seldom on PATH, so also look where PyTorch's own extensions do.
find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(nvcc AND NOT DEFINED ENV{CUDACXX})
  set(ENV{CUDACXX} ${nvcc})
endif()
# libfmt's soname changes with each major version, so the wheel does without it.
add_compile_definitions(FMT_HEADER_ONLY)
add_link_options(LINKER:--as-needed)
