cmake_minimum_required(VERSION 3.24)
project(fmgnn_fast LANGUAGES NONE)

# With no compiler for the kernels the package still installs, and says what it lacks when it runs.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT (CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" AND cxx_std_20 IN_LIST CMAKE_CXX_COMPILE_FEATURES))
  message(WARNING "No GCC or Clang with C++20 was found: the cpu and cuda back ends are left out")
  return()
endif()

option(FMGNN_CUDA "Build the cuda back end if nvcc is found" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

include(csrc/generate.cmake)
add_subdirectory(csrc/cpu)
nanobind_add_module(_C STABLE_ABI csrc/cpu/module.cpp)
target_link_libraries(_C PRIVATE fmgnn_cpu)
install(TARGETS _C LIBRARY DESTINATION fmgnn_fast)

if(FMGNN_CUDA)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    add_subdirectory(csrc/cuda)
  endif()
endif()
