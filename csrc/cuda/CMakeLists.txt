# fmgnn_fast._cuda. With the runtime linked statically, it imports where there is no driver.
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(WARNING "The cuda back end needs nvcc 12 or later, and is left out")
  return()
endif()
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # as in Debian 12: it does not know that nvcc has C++20
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
endif()

nanobind_add_module(_cuda STABLE_ABI module.cpp ${FMGNN_CUDA_UNITS}
  cdist.cu partials.cu gpu/unavailable_reason.cu)
target_include_directories(_cuda PRIVATE ${FMGNN_INCLUDES} gpu)
target_compile_definitions(_cuda PRIVATE FMGNN_TARGET=gpu)
set_target_properties(_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_ARCHITECTURES OFF)
# The options lie in a file, which tests/test_cuda_compile.py reads too.
# One PTX gives the machine code of both generations, so the front end runs once; later cards
# compile that PTX when it is loaded. Float division and square root are the hardware's (2 ulp):
# the exactly rounded ones branch, which keeps the manifolds' chains from overlapping.
target_compile_options(_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--options-file=${CMAKE_CURRENT_SOURCE_DIR}/nvcc.options;-Xfatbin=-compress-all>")
# Keeps this runtime's symbols apart from those of the one that torch has loaded.
target_link_options(_cuda PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
install(TARGETS _cuda LIBRARY DESTINATION fmgnn_fast)
