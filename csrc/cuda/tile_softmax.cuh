// A warp's softmax-weighted sums, for tiles of 16 queries and heads of 16. Scores are in base 2.
//
// A score costs 40 multiply-adds on the tensor cores and one exp2, of which an SM's special
// function units do only 16 a cycle. So all is arranged to leave instructions free for more exps:
//
// - The first product starts from minus the row's maximum, and ends in half precision. Its result
//   is exp2's argument, and exp2's result is the second product's operand, with nothing between.
// - That maximum is stale. It is raised only when some score comes out above kCeiling.
// - A product with ones gives the denominator.
// - A share of the exps is a polynomial, on two halves at once.
#pragma once

#include "cuda/ptx.cuh"
#include "launch.cuh"

namespace gwk::cuda {

constexpr float kCeiling = 6;

__device__ inline half2 twice(float x) { return __float2half2_rn(x); }

// For x <= kCeiling, within 0.3%, and zero below 2^-23.5: half's subnormals end there too.
__device__ inline half2 exp2_by_polynomial(half2 x) {
  // Adding kRounder leaves round(x) + 24 in a half's low bits. As an exponent, that is 9 too many.
  constexpr float kFloor = -24, kRounder = 1024 - kFloor, kScale = 1.0f / 512;
  x = __hmax2_nan(x, twice(kFloor));
  const half2 rounded = __hadd2(x, twice(kRounder));
  const half2 power = from_bits((bits(rounded) - bits(twice(1024))) << 10);
  const half2 rest = __hsub2(x, __hsub2(rounded, twice(kRounder)));
  const half2 slope = __hfma2(rest, twice(0.2386f * kScale), twice(0.7031f * kScale));
  return __hmul2(__hfma2(rest, slope, twice(kScale)), power);
}

// Shape gives kQueryTiles, the kKeyTiles that are added at a time, and the kEighths of the exps
// that are polynomials. Of a pair of rows, [0] is a tile's row lane / 4, and [1] the one 8 below.
template <class Shape>
struct TileSoftmax {
  static constexpr int M = Shape::kQueryTiles, N = Shape::kKeyTiles;
  using Scores = half2[M][N][4];

  half2 shift[M][2] = {};
  half2 ceiling = twice(-INFINITY);  // so that the first keys set the shifts
  float sums[M][2][4] = {}, totals[M][4] = {};

  // `key(to, n)` and `value(to, n)` load a tile as two operands. `mask` may lower scores to -inf,
  // but must leave each row one of its first keys.
  template <class Key, class Value, class Mask>
  __device__ __forceinline__ void add(const half2 (&query)[M][4], Key key, Value value, Mask mask) {
    Scores scores;
    do {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        half2 k[4];
        key(k, n);
#pragma unroll
        for (int m = 0; m < M; ++m) {
          mma(scores[m][n], query[m], k, shift[m]);
          mma(scores[m][n] + 2, query[m], k + 2, shift[m]);
        }
      }
      mask(scores);
    } while (raise(scores));

    const half2 ones[2] = {twice(1), twice(1)};
#pragma unroll
    for (int n = 0; n < N; ++n) {
      half2 v[4];
      value(v, n);
#pragma unroll
      for (int m = 0; m < M; ++m) {
        half2* x = scores[m][n];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const bool by_polynomial = (n * 4 + i) * Shape::kEighths % 8 < Shape::kEighths;
          x[i] = by_polynomial ? exp2_by_polynomial(x[i]) : exp2_by_unit(x[i]);
        }
        mma(sums[m][0], x, v);
        mma(sums[m][1], x, v + 2);
        mma(totals[m], x, ones);
      }
    }
  }

  // Register i of tile m.
  __device__ float2 mean(int m, int i) const {
    const float scale = __fdividef(1, totals[m][i % 2 * 2]), *sum = sums[m][i / 2] + i % 2 * 2;
    return {sum[0] * scale, sum[1] * scale};
  }
  __device__ float log_sum(int m, int row) const {
    return log2f(totals[m][row * 2]) - __low2float(shift[m][row]);
  }

 private:
  // If any score is too high, moves each row's maximum down to zero. They must then be made again.
  __device__ __forceinline__ bool raise(const Scores& scores) {
    half2 top[M][2], highest;
#pragma unroll
    for (int m = 0; m < M; ++m) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        top[m][row] = scores[m][0][row];
#pragma unroll
        for (int i = 1; i < 2 * N; ++i) {
          top[m][row] = __hmax2(top[m][row], scores[m][i / 2][row + i % 2 * 2]);
        }
        highest = m + row ? __hmax2(highest, top[m][row]) : top[m][row];
      }
    }
    if (!__any_sync(~0u, __hgt2_mask(highest, ceiling))) [[likely]] {
      return false;
    }
    const float least = fminf(__low2float(ceiling), 0);
    ceiling = twice(kCeiling);
#pragma unroll
    for (int m = 0; m < M; ++m) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float own = fmaxf(__low2float(top[m][row]), __high2float(top[m][row]));
        const float old = __low2float(shift[m][row]);
        // Rounding down makes progress however large the scores are.
        shift[m][row] = __half2half2(__float2half_rd(old - group_max(fmaxf(own, least), 4)));
        const float decay = exp2f(fminf(__low2float(shift[m][row]) - old, 0));
#pragma unroll
        for (int i = 2 * row; i < 2 * row + 2; ++i) {
          sums[m][0][i] *= decay, sums[m][1][i] *= decay, totals[m][i] *= decay;
        }
      }
    }
    return true;
  }
};

}  // namespace gwk::cuda
