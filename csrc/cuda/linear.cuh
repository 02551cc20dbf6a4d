// A linear layer on a block's 16 rows: emit(row, column, in[row] . weight[column] + bias[column]).
//
// The input lies in shared memory, and the weights stream from L2, whose latency is the bound. So a
// thread asks for several weights before it uses the first. Rows from `rows` on may hold anything:
// they are multiplied, but never emitted, and rows do not mix.
#pragma once

#include <cuda_fp16.h>
#include <mma.h>

#include "launch.cuh"

namespace gwk::cuda {

constexpr int kThreads = 384;  // a warp for each tile of up to 192 outputs
constexpr int kWarps = kThreads / kWarp;
constexpr int kTilesInFlight = 6;

template <class T>
struct Matrix {
  T* data;
  int pitch;

  __device__ T* operator[](int row) const { return data + row * pitch; }
};

__device__ inline float4 load4(const float* from) { return *reinterpret_cast<const float4*>(from); }

__device__ inline float dot(float4 a, float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// True float32: a thread takes a column.
template <class Emit>
__device__ __forceinline__ void multiply(Matrix<float> in, int rows, const Linear& layer, float*,
                                         Emit emit) {
  const int n = layer.outputs;
  for (int column = threadIdx.x; column < n; column += kThreads) {
    const float* w = static_cast<const float*>(layer.weight) + column;
    const float bias = layer.bias[column];
    float sums[kBlockRows] = {};
#pragma unroll 1
    for (int i = 0; i < layer.inputs; i += 4, w += 4 * n) {
      const float4 weights{w[0], w[n], w[2 * n], w[3 * n]};
#pragma unroll
      for (int row = 0; row < kBlockRows; ++row) {
        sums[row] = dot(load4(in[row] + i), weights, sums[row]);
      }
    }
#pragma unroll
    for (int row = 0; row < kBlockRows; ++row) {
      if (row < rows) emit(row, column, sums[row] + bias);
    }
  }
}

// Tensor cores, summing in float32: a warp takes 16 columns. `staging` holds a tile per warp.
template <class Emit>
__device__ __forceinline__ void multiply(Matrix<half> in, int rows, const Linear& layer,
                                         float* staging, Emit emit) {
  namespace wmma = nvcuda::wmma;
  constexpr int kArea = kTile * kTile;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, depth = layer.inputs / kTile;
  float* product = staging + warp * kArea;
#pragma unroll 1
  for (int tile = warp; tile * kTile < layer.outputs; tile += kWarps) {
    const half* weights = static_cast<const half*>(layer.weight) + tile * depth * kArea;
    const int column = tile * kTile + lane % kTile;
    const float bias = layer.bias[column];
    wmma::fragment<wmma::accumulator, kTile, kTile, kTile, float> sum;
    wmma::fill_fragment(sum, 0.0f);
#pragma unroll 1
    for (int first = 0; first < depth; first += kTilesInFlight) {
      wmma::fragment<wmma::matrix_a, kTile, kTile, kTile, half, wmma::row_major> a;
      wmma::fragment<wmma::matrix_b, kTile, kTile, kTile, half, wmma::col_major> b[kTilesInFlight];
#pragma unroll
      for (int i = 0; i < kTilesInFlight; ++i) {
        wmma::load_matrix_sync(b[i], weights + min(first + i, depth - 1) * kArea, kTile);
      }
#pragma unroll
      for (int i = 0; i < kTilesInFlight; ++i) {
        if (first + i < depth) {
          wmma::load_matrix_sync(a, in.data + (first + i) * kTile, in.pitch);
          wmma::mma_sync(sum, a, b[i], sum);
        }
      }
    }
    wmma::store_matrix_sync(product, sum, kTile, wmma::mem_row_major);
    __syncwarp();
#pragma unroll 2
    for (int i = lane; i < rows * kTile; i += kWarp) emit(i / kTile, column, product[i] + bias);
    __syncwarp();
  }
}

}  // namespace gwk::cuda
