# A project that builds tutti with itself: cmake -B build -DTUTTI_URL=<git URL> -DTUTTI_TAG=<commit>
cmake_minimum_required(VERSION 3.22)
project(fetched CXX)

include(FetchContent)
FetchContent_Declare(tutti GIT_REPOSITORY ${TUTTI_URL} GIT_TAG ${TUTTI_TAG})
FetchContent_MakeAvailable(tutti)

add_executable(allreduce ../allreduce.cc)
target_compile_features(allreduce PRIVATE cxx_std_20)
target_link_libraries(allreduce PRIVATE tutti::tutti)
