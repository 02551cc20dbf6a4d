// Launching, and the warp-wide reductions that all kernels share.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "kernels.h"

namespace gwk::cuda {

constexpr int kWarp = 32;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

// Allows a kernel all of the current card's shared memory, not just `bytes`: the models in a
// process share the setting. Returns that limit.
template <class Kernel>
int opt_in(Kernel* kernel, int bytes) {
  int device = 0, limit = 0;
  cudaFuncAttributes attributes{};
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncGetAttributes(&attributes, kernel));
  limit -= attributes.sharedSizeBytes;
  if (bytes > limit) {
    throw std::runtime_error("this model needs " + std::to_string(bytes) +
                             " bytes of shared memory, and the card has " + std::to_string(limit));
  }
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  return limit;
}

template <class... Args>
void launch(void (*kernel)(Args...), int blocks, int threads, int shared_bytes, Stream stream,
            const Args&... args) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = reinterpret_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// From a shuffle, so that the compiler knows that the lanes agree on it.
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarp, 0); }

// The whole warp calls these. Each aligned group of `lanes`, a power of two, gets its own result.
template <class T>
__device__ T group_sum(T x, int lanes) {
  for (int step = lanes / 2; step > 0; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

template <class T>
__device__ T group_max(T x, int lanes) {
  for (int step = lanes / 2; step > 0; step /= 2) x = fmax(x, __shfl_xor_sync(~0u, x, step));
  return x;
}

}  // namespace gwk::cuda
