# fmgnn_cpu: the kernels once for each instruction set, and the choice between them.
find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  message(WARNING "OpenMP was not found: the CPU kernels will run on one thread")
endif()

add_library(fmgnn_cpu STATIC dispatch.cpp)
target_include_directories(fmgnn_cpu PUBLIC ${FMGNN_INCLUDES})
target_link_libraries(fmgnn_cpu PUBLIC $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

file(GLOB kernels CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
list(REMOVE_ITEM kernels dispatch.cpp module.cpp)

function(add_instruction_set name)
  add_library(fmgnn_${name} OBJECT ${FMGNN_CPU_UNITS} ${kernels})
  target_include_directories(fmgnn_${name} PRIVATE ${FMGNN_INCLUDES})
  target_compile_definitions(fmgnn_${name} PRIVATE FMGNN_TARGET=${name} FMGNN_TARGET_NAME="${name}")
  # The loops are vectorised and unrolled by hand; -O3 would only multiply the build time.
  target_compile_options(fmgnn_${name} PRIVATE
    $<$<CONFIG:Release>:-O2> -fno-math-errno -ffp-contract=fast -Wall -Wno-psabi ${ARGN})
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)  # ccache would not cache a unit that uses them
    target_precompile_headers(fmgnn_${name} PRIVATE parallel.h)
  endif()
  target_link_libraries(fmgnn_${name} PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  target_sources(fmgnn_cpu PRIVATE $<TARGET_OBJECTS:fmgnn_${name}>)
endfunction()

# The baseline comes first, so that its copy of any standard library template is the one linked.
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma
    -mprefer-vector-width=512)
  target_compile_definitions(fmgnn_cpu PRIVATE FMGNN_X86_LEVELS)
endif()
