// Half precision on the host. An operation is done in float, and rounded.
#pragma once

#include "cuda_runtime.h"

struct half {
  _Float16 value;

  half() = default;
  half(float x) : value(x) {}
  operator float() const { return value; }
};

struct alignas(4) half2 {
  half x, y;
};

inline half __float2half(float x) { return x; }
inline float __half2float(half x) { return x; }
inline float __low2float(half2 a) { return a.x; }
inline half2 __low2half2(half2 a) { return {a.x, a.x}; }
inline half2 __high2half2(half2 a) { return {a.y, a.y}; }
inline half2 __float2half2_rn(float x) { return {x, x}; }
inline half2 __float22half2_rn(float2 a) { return {a.x, a.y}; }

inline half2 __hadd2(half2 a, half2 b) { return {a.x + b.x, a.y + b.y}; }
inline half2 __hsub2(half2 a, half2 b) { return {a.x - b.x, a.y - b.y}; }
inline half2 __hmul2(half2 a, half2 b) { return {a.x * b.x, a.y * b.y}; }
inline half2 __hfma2(half2 a, half2 b, half2 c) {
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y)};
}
inline half2 __hmax2_nan(half2 a, half2 b) {
  const auto max = [](half x, half y) { return x > y || x != x ? x : y; };
  return {max(a.x, b.x), max(a.y, b.y)};
}
