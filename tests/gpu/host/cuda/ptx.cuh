// csrc/cuda/ptx.cuh on the host. Each lane puts its registers where the PTX manual says that they
// lie in the warp's matrices, waits for the others, and takes its part of the result.
#pragma once

#include <cuda_fp16.h>

namespace gwk::cuda {

inline std::uint32_t bits(half2 x) { return std::bit_cast<std::uint32_t>(x); }
inline half2 from_bits(std::uint32_t x) { return std::bit_cast<half2>(x); }

// The lane's four numbers of a b, where a is 16 x depth and b is depth x 8.
template <int kDepth>
std::array<float, 4> product(const half2* a, const half2* b) {
  struct Operands {
    float a[16][kDepth], b_columns[8][kDepth];
  };
  auto& shared = host::of_warp<Operands>();
  const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
  const auto put = [](float* to, half2 x) { to[0] = x.x, to[1] = x.y; };
  for (int k = 0; k < kDepth / 8; ++k) {
    put(shared.a[g] + 8 * k + c, a[2 * k]);
    put(shared.a[g + 8] + 8 * k + c, a[2 * k + 1]);
    put(shared.b_columns[g] + 8 * k + c, b[k]);
  }
  __syncwarp();
  std::array<float, 4> result{};
  for (int i = 0; i < 4; ++i) {
    const float *row = shared.a[g + i / 2 * 8], *column = shared.b_columns[c + i % 2];
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int k = 0; k < kDepth; ++k) sum += row[k] * column[k];
    result[i] = sum;
  }
  return result;
}

inline void add(half2* d, std::array<float, 4> x, const half2* c) {
  for (int i = 0; i < 2; ++i) d[i] = {c[i].x + x[2 * i], c[i].y + x[2 * i + 1]};
}

inline void mma(half2* d, const half2* a, const half2* b, const half2* c) {
  add(d, product<16>(a, b), c);
}
inline void mma_shallow(half2* d, const half2* a, half2 b) { add(d, product<8>(a, &b), d); }
inline void mma(float* d, const half2* a, const half2* b) {
  const auto x = product<16>(a, b);
  for (int i = 0; i < 4; ++i) d[i] += x[i];
}

using SharedAddress = const char*;

inline SharedAddress shared_address(const void* pointer) {
  return static_cast<const char*>(pointer);
}

template <class T>
T kept(T x) {
  return x;
}

template <bool kTransposed>
void load_matrices(half2* to, SharedAddress address) {
  struct alignas(16) Row {
    half x[8];
  };
  auto& rows = host::of_warp<Row[32]>();
  rows[threadIdx.x % 32] = *reinterpret_cast<const Row*>(address);
  __syncwarp();
  const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    const Row* m = rows + 8 * i;
    to[i] = kTransposed ? half2{m[c].x[g], m[c + 1].x[g]} : half2{m[g].x[c], m[g].x[c + 1]};
  }
}

inline half2 exp2_by_unit(half2 x) { return {exp2f(x.x), exp2f(x.y)}; }

}  // namespace gwk::cuda
