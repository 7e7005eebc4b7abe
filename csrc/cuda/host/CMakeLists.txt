# fmgnn_cuda_host: the CUDA kernels, compiled as C++. As a project of its own, this folder builds
# the Python module that tests/cuda_host.py loads; as a part of csrc/tests, the sanitizers' test.
cmake_minimum_required(VERSION 3.24)
project(fmgnn_cuda_host LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(PROJECT_IS_TOP_LEVEL)
  include(../../generate.cmake)
endif()

# As one unit: the headers that they share cost more than most of them.
set(kernels ${FMGNN_CUDA_UNITS} ../cdist.cu ../partials.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(fmgnn_cuda_host STATIC ${kernels} fibers.cpp)
set_source_files_properties(fibers.cpp ../cdist.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(fmgnn_cuda_host PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(fmgnn_cuda_host PUBLIC ${FMGNN_INCLUDES} .)
target_compile_definitions(fmgnn_cuda_host PRIVATE FMGNN_TARGET=gpu FMGNN_QUICK_BUILD)
target_compile_options(fmgnn_cuda_host PRIVATE -Wall -fno-strict-aliasing -fno-math-errno)

if(PROJECT_IS_TOP_LEVEL)
  # A GPU faults on a misaligned access, so the host must too.
  target_compile_options(fmgnn_cuda_host PRIVATE
    -Og -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_cuda ../module.cpp)
  target_link_libraries(_cuda PRIVATE fmgnn_cuda_host)
else()
  add_executable(cuda_test kernels_test.cpp)
  target_compile_definitions(cuda_test PRIVATE FMGNN_TARGET=tests)
  target_link_libraries(cuda_test PRIVATE fmgnn_cuda_host fmgnn_cpu)
  add_test(NAME cuda COMMAND cuda_test)
endif()
