// Just enough of CUDA to run the kernels' own source on the host.
//
// A thread is a fiber that runs until it meets a barrier, and a warp runs until it meets the
// block's. Every other block runs its threads in reverse order. So a missing barrier gives a wrong
// result every time. Shared memory starts as NaN, and AddressSanitizer guards its end.
#pragma once

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>

#define __global__
#define __device__
#define __host__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __align__(bytes)
#define __launch_bounds__(...)
#define __maxnreg__(...)

using std::fabs, std::fmax, std::min, std::sqrt;
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

inline int __ffs(int x) { return __builtin_ffs(x); }
#define __log2f log2f
inline float __fdividef(float x, float y) { return x / y; }
template <class T>
T __ldg(const T* from) {
  return *from;
}
template <class T>
T __ldcg(const T* from) {
  return *from;
}

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct dim3 {
  unsigned x = 1;
};
inline dim3 threadIdx, blockIdx;

namespace host {
constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr int kDefaultShared = 48 << 10;
constexpr int kMaxShared = 99 << 10;  // the least of any supported card
}  // namespace host

namespace gwk::cuda {
alignas(128) inline unsigned char shared_memory[host::kMaxShared];
}

namespace host {

inline void require(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, message);
  std::abort();
}

enum class Wait { kWarp, kBlock, kDone };

// Where a thread stands. The lanes of a warp must agree on it whenever they meet.
struct Place {
  Wait wait;
  int line, exchanges;
  bool operator==(const Place&) const = default;
};

// swapcontext makes a system call each time, so it only starts a fiber.
using Jump = void* [5];

struct Thread {
  ucontext_t start;
  Jump resume;
  Place place;
};

inline Thread threads[kMaxThreads];
inline char stacks[kMaxThreads][32 << 10];
inline Jump scheduler;
inline std::function<void()> body;
inline std::map<void*, int> opted_in;

inline Thread& self() { return threads[threadIdx.x]; }

[[gnu::noipa, gnu::no_sanitize_address]] inline void jump(Jump to) { __builtin_longjmp(to, 1); }

[[gnu::noipa, gnu::no_sanitize_address]] inline void wait(Wait kind, int line) {
  self().place.wait = kind;
  self().place.line = line;
  if (!__builtin_setjmp(self().resume)) jump(scheduler);
}

[[gnu::noipa, gnu::no_sanitize_address]] inline void run_thread() {
  static ucontext_t abandoned;
  if (__builtin_setjmp(scheduler)) return;
  if (self().place.line) jump(self().resume);
  swapcontext(&abandoned, &self().start);
}

// Where a warp's lanes exchange a T. There are two, so that an exchange needs only one barrier.
template <class T>
T& of_warp() {
  static T places[2];
  return places[self().place.exchanges++ % 2];
}

// Runs a warp up to the block's next barrier, or to its end.
inline Place run_warp(int warp, bool reversed) {
  Thread* lanes = threads + warp * kWarp;
  while (true) {
    for (int i = 0; i < kWarp; ++i) {
      threadIdx.x = warp * kWarp + (reversed ? kWarp - 1 - i : i);
      run_thread();
    }
    for (int i = 1; i < kWarp; ++i) require(lanes[i].place == lanes[0].place, "a warp diverged");
    if (lanes[0].place.wait != Wait::kWarp) return lanes[0].place;
  }
}

inline void run_block(int count, int shared_bytes) {
  static bool reversed = false;
  reversed = !reversed;
  ASAN_UNPOISON_MEMORY_REGION(gwk::cuda::shared_memory, kMaxShared);
  std::memset(gwk::cuda::shared_memory, 0xff, kMaxShared);
  ASAN_POISON_MEMORY_REGION(gwk::cuda::shared_memory + shared_bytes, kMaxShared - shared_bytes);
  for (int i = 0; i < count; ++i) {
    threads[i].place = {};
    getcontext(&threads[i].start);
    threads[i].start.uc_stack = {stacks[i], 0, sizeof stacks[i]};
    makecontext(&threads[i].start, [] { body(), wait(Wait::kDone, 0); }, 0);
  }
  const int warps = count / kWarp;
  for (Place first{}; first.wait != Wait::kDone;) {
    for (int i = 0; i < warps; ++i) {
      const Place place = run_warp(reversed ? warps - 1 - i : i, reversed);
      if (i == 0) first = place;
      require(place.wait == first.wait && place.line == first.line, "warps met different barriers");
    }
  }
}

}  // namespace host

inline void __syncthreads(int line = __builtin_LINE()) { host::wait(host::Wait::kBlock, line); }
inline void __syncwarp(int line = __builtin_LINE()) { host::wait(host::Wait::kWarp, line); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  host::require(mask == ~0u && lane < host::kWarp, "only whole warps shuffle");
  auto& values = host::of_warp<T[host::kWarp]>();
  values[threadIdx.x % host::kWarp] = value;
  __syncwarp(line);
  return values[lane];
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x % host::kWarp ^ flip, line);
}

inline bool __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  host::require(mask == ~0u, "only whole warps vote");
  auto& votes = host::of_warp<bool[host::kWarp]>();
  votes[threadIdx.x % host::kWarp] = vote;
  __syncwarp(line);
  return std::ranges::count(votes, true);
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum { cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  int dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) {
  return *value = host::kMaxShared, cudaSuccess;
}

struct cudaFuncAttributes {
  int sharedSizeBytes;
};

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  return *attributes = {}, cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, int, int bytes) {
  host::opted_in[reinterpret_cast<void*>(kernel)] = bytes;
  return bytes <= host::kMaxShared ? cudaSuccess : cudaErrorInvalidValue;
}

template <class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Args...),
                               const Args&... args) {
  static_assert((sizeof(Args) + ...) <= 4096, "the limit on a kernel's parameters");
  const int allowed =
      std::max(host::kDefaultShared, host::opted_in[reinterpret_cast<void*>(kernel)]);
  const int count = config->blockDim.x;
  if (config->gridDim.x == 0 || count > host::kMaxThreads || count % host::kWarp ||
      config->dynamicSmemBytes > allowed) {
    return cudaErrorInvalidValue;
  }
  host::body = [&] { kernel(args...); };
  // The test of a huge batch looks only at its last rows.
  const char* rows = std::getenv("HOST_LAST_OF_ROWS");
  const unsigned first =
      rows ? config->gridDim.x - 1 - (config->gridDim.x - 1) / std::atoi(rows) : 0;
  for (blockIdx.x = first; blockIdx.x < config->gridDim.x; ++blockIdx.x) {
    host::run_block(count, config->dynamicSmemBytes);
  }
  return cudaSuccess;
}
