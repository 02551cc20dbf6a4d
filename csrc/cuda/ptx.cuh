// The instructions that C++ has no name for. tests/gpu/host has a twin of this file for the CPU.
//
// A warp holds a 16 x 16 tile as four registers of two halves. With g = lane / 4 and
// c = 2 (lane % 4), they are columns c and c + 1 of row g, of row g + 8, and then the same 8
// columns further on. A product's result is 16 x 8, the first two of these.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

namespace gwk::cuda {

__device__ inline std::uint32_t bits(half2 x) { return reinterpret_cast<std::uint32_t&>(x); }
__device__ inline half2 from_bits(std::uint32_t x) { return reinterpret_cast<half2&>(x); }

// d = a b + c, summed at float's precision and then rounded once. b is 16 x 8.
__device__ inline void mma(half2* d, const half2* a, const half2* b, const half2* c) {
  std::uint32_t low, high;
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%8,%9};"
      : "=r"(low), "=r"(high)
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b[0])),
        "r"(bits(b[1])), "r"(bits(c[0])), "r"(bits(c[1])));
  d[0] = from_bits(low), d[1] = from_bits(high);
}

// d += a b, likewise, where a is 16 x 8 and b is 8 x 8.
__device__ inline void mma_shallow(half2* d, const half2* a, half2 b) {
  std::uint32_t low = bits(d[0]), high = bits(d[1]);
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3}, {%4}, {%0,%1};"
      : "+r"(low), "+r"(high)
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(b)));
  d[0] = from_bits(low), d[1] = from_bits(high);
}

// d += a b.
__device__ inline void mma(float* d, const half2* a, const half2* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b[0])),
        "r"(bits(b[1])));
}

// In bytes.
using SharedAddress = std::uint32_t;

__device__ inline SharedAddress shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// The same value, which the compiler must keep in a register: it cannot see how to work it out
// again.
template <class T>
__device__ inline T kept(T x) {
  return __shfl_sync(~0u, x, threadIdx.x % 32);
}

// Four 8 x 8 matrices from shared memory. Lane 8 i + j has the address of row j of matrix i.
template <bool kTransposed>
__device__ inline void load_matrices(half2* to, SharedAddress address) {
  std::uint32_t x[4];
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
  }
  for (int i = 0; i < 4; ++i) to[i] = from_bits(x[i]);
}

// On the special function unit, a half at a time.
__device__ inline half2 exp2_by_unit(half2 x) {
  std::uint32_t y;
  asm("ex2.approx.f16x2 %0, %1;" : "=r"(y) : "r"(bits(x)));
  return from_bits(y);
}

}  // namespace gwk::cuda
