# A project of its own, on an installed tutti: cmake -B build -DCMAKE_PREFIX_PATH=<prefix>
cmake_minimum_required(VERSION 3.22)
project(plug_in CXX)

find_package(tutti REQUIRED)
add_executable(plug_in main.cc)
target_compile_features(plug_in PRIVATE cxx_std_20)
target_link_libraries(plug_in PRIVATE tutti::tutti)
