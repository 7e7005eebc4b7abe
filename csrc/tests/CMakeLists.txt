# The C++ tests, as a project of their own: they need neither torch nor nanobind.
cmake_minimum_required(VERSION 3.24)
project(fmgnn_tests LANGUAGES CXX)

option(FMGNN_SANITIZE "Build with AddressSanitizer and UBSan" ON)

set(CMAKE_CXX_STANDARD 20)
if(FMGNN_SANITIZE)
  add_compile_options(-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  # Inlined checks and a scope for each temporary of the unrolled code would double the build time.
  add_compile_options(-fno-sanitize-address-use-after-scope
    $<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)
  add_compile_definitions(FMGNN_QUICK_BUILD)
  add_link_options(-fsanitize=address,undefined)
endif()

include(../generate.cmake)
add_subdirectory(../cpu cpu)
add_executable(cpu_test cpu_test.cpp)
target_compile_definitions(cpu_test PRIVATE FMGNN_TARGET=tests)
target_link_libraries(cpu_test PRIVATE fmgnn_cpu)

enable_testing()
add_test(NAME cpu COMMAND cpu_test)

foreach(name pair_function reductions)
  add_executable(${name}_test ${name}_test.cpp)
  target_compile_definitions(${name}_test PRIVATE FMGNN_TARGET=tests)
  target_link_libraries(${name}_test PRIVATE fmgnn_cpu)
  add_test(NAME ${name} COMMAND ${name}_test)
endforeach()

# The CUDA kernels, run on the host.
if(FMGNN_SANITIZE)
  add_subdirectory(../cuda/host cuda)
  add_executable(cuda_pair_function_test pair_function_test.cpp)
  target_compile_definitions(cuda_pair_function_test PRIVATE FMGNN_TEST_CUDA FMGNN_TARGET=gpu)
  target_link_libraries(cuda_pair_function_test PRIVATE fmgnn_cuda_host)
  add_test(NAME cuda_pair_function COMMAND cuda_pair_function_test)
endif()
