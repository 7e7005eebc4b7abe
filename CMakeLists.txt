cmake_minimum_required(VERSION 3.24)
project(fmgnn_fast LANGUAGES CXX)

option(FMGNN_CUDA "Build the cuda back end if nvcc is found" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc/cpu)
nanobind_add_module(_C STABLE_ABI csrc/cpu/module.cpp)
target_link_libraries(_C PRIVATE fmgnn_cpu)
install(TARGETS _C LIBRARY DESTINATION fmgnn_fast)

if(FMGNN_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    add_subdirectory(csrc/cuda)
  endif()
endif()
