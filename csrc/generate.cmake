# Writes the C++ that follows from the op table, at configure time and whenever the table changes.
# Sets FMGNN_INCLUDES, FMGNN_CPU_UNITS and FMGNN_CUDA_UNITS.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

set(generated ${CMAKE_BINARY_DIR}/generated)
file(GLOB table CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/../fmgnn_fast/op_table/*.py)
set_property(DIRECTORY APPEND PROPERTY
  CMAKE_CONFIGURE_DEPENDS ${table} ${CMAKE_CURRENT_LIST_DIR}/generate.py)
execute_process(COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_LIST_DIR}/generate.py ${generated}
  COMMAND_ERROR_IS_FATAL ANY)

set(FMGNN_INCLUDES ${CMAKE_CURRENT_LIST_DIR} ${CMAKE_BINARY_DIR})
file(GLOB FMGNN_CPU_UNITS ${generated}/cpu/*)
file(GLOB FMGNN_CUDA_UNITS ${generated}/cuda/*)
