// Half precision on the host. An operation is done in float, and rounded.
#pragma once

#include "cuda_runtime.h"

struct __half {
  _Float16 value;

  __half() = default;
  __half(float x) : value(x) {}
  operator float() const { return value; }
};
using half = __half;

struct alignas(4) half2 {
  half x, y;
};

inline half __float2half(float x) { return x; }
inline float __half2float(half x) { return x; }
inline float __low2float(half2 a) { return a.x; }
inline float __high2float(half2 a) { return a.y; }
inline half2 __half2half2(half x) { return {x, x}; }
inline half2 __low2half2(half2 a) { return {a.x, a.x}; }
inline half2 __high2half2(half2 a) { return {a.y, a.y}; }
inline half2 __float2half2_rn(float x) { return {x, x}; }
inline half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline half2 __float22half2_rn(float2 a) { return {a.x, a.y}; }
inline float2 __half22float2(half2 a) { return {a.x, a.y}; }

inline half __float2half_rd(float x) {
  const half nearest = x;
  if (!(nearest > x)) return nearest;
  return std::bit_cast<half>(
      std::uint16_t(std::bit_cast<std::uint16_t>(nearest) + (x < 0 ? 1 : -1)));
}

inline half2 __hadd2(half2 a, half2 b) { return {a.x + b.x, a.y + b.y}; }
inline half2 __hsub2(half2 a, half2 b) { return {a.x - b.x, a.y - b.y}; }
inline half2 __hmul2(half2 a, half2 b) { return {a.x * b.x, a.y * b.y}; }
inline half2 __hfma2(half2 a, half2 b, half2 c) {
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y)};
}
inline half2 __hmax2(half2 a, half2 b) { return {fmaxf(a.x, b.x), fmaxf(a.y, b.y)}; }
inline half2 __hmax2_nan(half2 a, half2 b) {
  const auto max = [](half x, half y) { return x > y || x != x ? x : y; };
  return {max(a.x, b.x), max(a.y, b.y)};
}
inline unsigned __hgt2_mask(half2 a, half2 b) {
  return (a.x > b.x) * 0xffffu + (a.y > b.y) * 0xffff0000u;
}
