// One head's softmax-weighted sum, built a key at a time. Scores are in base 2.
#pragma once

#include <cuda_fp16.h>

#include <cfloat>

#include "launch.cuh"

namespace gwk::cuda {

// A head's 16 numbers, aligned so that they move in 16-byte words.
template <class T>
struct alignas(16) Head {
  T x[kHeadSize];
};

template <class T>
__device__ Head<T> load_head(const T* from) {
  return *reinterpret_cast<const Head<T>*>(from);
}

template <class T>
__device__ float dot(const Head<float>& query, const Head<T>& key) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kHeadSize; ++i) sum = fmaf(query.x[i], float(key.x[i]), sum);
  return sum;
}

struct Softmax {
  float top = -FLT_MAX;  // finite, so that a lane with no keys merges as zero
  float total = 0;
  float sum[kHeadSize] = {};

  template <class T>
  __device__ void add(float score, const Head<T>& value) {
    raise(fmaxf(top, score));
    const float weight = exp2f(score - top);
    total += weight;
#pragma unroll
    for (int i = 0; i < kHeadSize; ++i) sum[i] = fmaf(weight, float(value.x[i]), sum[i]);
  }

  // The whole warp calls this. Each lane ends with the keys of its whole group.
  __device__ void merge(int lanes) {
    raise(group_max(top, lanes));
    for (int step = lanes / 2; step > 0; step /= 2) {
      total += __shfl_xor_sync(~0u, total, step);
#pragma unroll
      for (int i = 0; i < kHeadSize; ++i) sum[i] += __shfl_xor_sync(~0u, sum[i], step);
    }
  }

  template <class T>
  __device__ void store(T* to) const {
    const float scale = 1 / total;
    Head<T> mean;
#pragma unroll
    for (int i = 0; i < kHeadSize; ++i) mean.x[i] = T(sum[i] * scale);
    *reinterpret_cast<Head<T>*>(to) = mean;
  }

 private:
  __device__ void raise(float new_top) {
    const float decay = exp2f(top - new_top);
    top = new_top;
    total *= decay;
#pragma unroll
    for (int i = 0; i < kHeadSize; ++i) sum[i] *= decay;
  }
};

}  // namespace gwk::cuda
