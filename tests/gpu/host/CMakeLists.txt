# The CUDA extension, bindings included, for the host: plain/ is quick, and checked/ is sanitized.
cmake_minimum_required(VERSION 3.24)
project(host_cuda LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(root ${PROJECT_SOURCE_DIR}/../../..)
file(GLOB kernels ${root}/csrc/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++;-march=native;-fopenmp-simd;-fno-strict-aliasing")

foreach(name plain checked)
  nanobind_add_module(${name} NB_STATIC NOMINSIZE NOSTRIP ${root}/python/cuda.cpp ${kernels})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME _gwkernels_cuda LIBRARY_OUTPUT_DIRECTORY ${name})
  target_include_directories(${name} PRIVATE . ${root}/csrc)
  target_compile_definitions(${name} PRIVATE GWK_DEVICE=cpu GWK_VERSION="${VERSION}" GWK_DIGEST="${DIGEST}")
endforeach()

target_compile_options(plain PRIVATE -O2)
set(sanitize -fsanitize=address,alignment,signed-integer-overflow,shift -fno-sanitize-recover=all)
target_compile_options(checked PRIVATE ${sanitize} -O1 -g1)
target_link_options(checked PRIVATE ${sanitize})
