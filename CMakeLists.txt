cmake_minimum_required(VERSION 3.25.2)
project(gwkernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(READ gwkernels/__init__.py package)
string(REGEX MATCH "__version__ = \"([^\"]+)\"" _ "${package}")
set(version "${CMAKE_MATCH_1}")

# An extension for one device. It carries the version and a digest of its sources, which
# gwkernels/native.py compares with the package that loads it.
function(add_extension name device)
  file(GLOB sources CONFIGURE_DEPENDS csrc/${device}/*.*)
  list(APPEND sources ${PROJECT_SOURCE_DIR}/python/${device}.cpp)
  set_property(DIRECTORY ${PROJECT_SOURCE_DIR} APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
  set(each "")
  foreach(source IN LISTS sources)
    file(SHA256 ${source} digest)
    string(APPEND each ${digest})
  endforeach()
  string(SHA256 digest "${each}")
  nanobind_add_module(${name} NB_STATIC NOMINSIZE python/${device}.cpp ${ARGN})
  target_include_directories(${name} PRIVATE csrc)
  set_source_files_properties(python/${device}.cpp PROPERTIES
    COMPILE_DEFINITIONS "GWK_VERSION=\"${version}\";GWK_DIGEST=\"${digest}\"")
  install(TARGETS ${name} LIBRARY DESTINATION .)
endfunction()

option(GWKERNELS_CPU "Build the CPU kernels" ON)
option(GWKERNELS_CUDA "Build the CUDA kernels if there is an nvcc that can" ON)

if(GWKERNELS_CPU)
  include(cmake/cpu.cmake)
endif()

include(cmake/cuda_obstacle.cmake)
find_cuda_obstacle(obstacle)
if(obstacle)
  # pip shows a build's output only with -v, so gwkernels/native.py repeats this when it matters.
  set(note "the CUDA kernels were not built, since ${obstacle}, then install gwkernels again.")
  message(NOTICE "gwkernels: ${note}")
  file(WRITE ${PROJECT_BINARY_DIR}/_gwkernels_cuda.txt "${note}\n")
  install(FILES ${PROJECT_BINARY_DIR}/_gwkernels_cuda.txt DESTINATION .)
else()
  include(cmake/cuda.cmake)
endif()
