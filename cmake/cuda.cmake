# Machine code for Ampere and Hopper, and PTX that the driver compiles for newer cards.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  message(WARNING "The CUDA kernels need nvcc 12.4 or later, so they are not built")
  return()
endif()

file(GLOB kernels csrc/cuda/*.cu)
add_extension(_gwkernels_cuda cuda ${kernels})
target_compile_options(_gwkernels_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo;-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
