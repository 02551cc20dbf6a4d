// Vectors of the build's native width. Every intrinsic of the CPU engine is in this file.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define GWK_INLINE inline __attribute__((always_inline))
#define GWK_LAMBDA __attribute__((always_inline))

namespace gwk::GWK_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Unsigneds = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
using Doubles = double __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <int N>
using Constant = std::integral_constant<int, N>;

// f(0), ..., f(N - 1), with each index a compile-time constant.
template <int N, class F>
GWK_INLINE void unroll(F&& f) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      GWK_LAMBDA { (f(Constant<I>{}), ...); }(std::make_integer_sequence<int, N>{});
}

// f(n), for a run-time n in [1, N], as a compile-time constant.
template <int N, class F>
GWK_INLINE void with_constant(int n, F&& f) {
  if (n == N) {
    f(Constant<N>{});
  } else if constexpr (N > 1) {
    with_constant<N - 1>(n, f);
  }
}

template <class V = Floats>
GWK_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
GWK_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

GWK_INLINE Floats splat(float x) { return x - Floats{}; }
GWK_INLINE Ints splat(int32_t x) { return x - Ints{}; }

// All bits set in the first `count` lanes.
GWK_INLINE Ints first_lanes(int count) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return Ints{I...} < count;
  }(std::make_integer_sequence<int, kLanes>{});
}

// Lane i of the result is lane source(i) of a followed by b.
template <class V, class Source>
GWK_INLINE V shuffle(V a, V b, Source) {
  return [&]<int... I>(std::integer_sequence<int, I...>) GWK_LAMBDA {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Source{}(I)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Source{}(I)...});
#endif
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

template <int Bit, class V>
GWK_INLINE V flip(V v) {
  return shuffle(v, v, [](int i) { return i ^ Bit; });
}

// Trade a's lanes whose index has `Bit` set for b's whose index does not.
template <int Bit, class V>
GWK_INLINE void exchange(V& a, V& b) {
  const V low = shuffle(a, b, [](int i) { return i & Bit ? kLanes + i - Bit : i; });
  b = shuffle(a, b, [](int i) { return i & Bit ? kLanes + i : i + Bit; });
  a = low;
}

template <class V>
GWK_INLINE void transpose(V (&rows)[kLanes]) {
  unroll<std::countr_zero(unsigned{kLanes})>([&](auto level) GWK_LAMBDA {
    constexpr int kBit = 1 << level;
    unroll<kLanes>([&](auto i) GWK_LAMBDA {
      if constexpr (!(i & kBit)) exchange<kBit>(rows[i], rows[i + kBit]);
    });
  });
}

// b where either is NaN.
GWK_INLINE Floats max(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
GWK_INLINE Ints max(Ints a, Ints b) { return a > b ? a : b; }
GWK_INLINE Floats abs(Floats v) { return (Floats)((Ints)v & INT32_MAX); }

GWK_INLINE bool all(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask) == 0xFFFF;
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask) == 0xFF;
#else
  return mask[0] & mask[1] & mask[2] & mask[3];
#endif
}

// The sum, or the maximum, of all lanes, in every lane.
GWK_INLINE Floats sum_lanes(Floats v) {
  unroll<std::countr_zero(unsigned{kLanes})>([&](auto i) GWK_LAMBDA { v += flip<1 << i>(v); });
  return v;
}
GWK_INLINE Floats max_lanes(Floats v) {
  unroll<std::countr_zero(unsigned{kLanes})>([&](auto i)
                                                 GWK_LAMBDA { v = max(v, flip<1 << i>(v)); });
  return v;
}

GWK_INLINE Floats to_floats(Floats v) { return v; }
GWK_INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

// Adding this to |x| < 2^22 leaves round(x) in the low bits.
constexpr float kRoundingShift = 0x1.8p23f;

GWK_INLINE Ints round_to_ints(Floats v) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtps_epi32(v);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtps_epi32(v);
#else
  return (Ints)(v + kRoundingShift) - std::bit_cast<int32_t>(kRoundingShift);
#endif
}

// Each lane's two 16-bit halves, from the low halves of `low` and `high`.
GWK_INLINE Ints pair(Ints low, Ints high) {
#if defined(__AVX512F__)
  return (Ints)_mm512_mask_blend_epi16(0xAAAAAAAA, (__m512i)low, (__m512i)(high << 16));
#elif defined(__AVX2__)
  return (Ints)_mm256_blend_epi16((__m256i)low, (__m256i)(high << 16), 0xAA);
#else
  return (low & 0xFFFF) | (high << 16);
#endif
}

GWK_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

// Each lane of a and b holds two int16, and both products are added to the lane's sum.
GWK_INLINE Ints multiply_add(Ints a, Ints b, Ints sum) {
#if defined(__AVX512F__)
  // With the intrinsic, GCC 12 copies the sum to another register and back around each use.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(__AVX2__)
  const Ints product = (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(product));
  return sum;
#else
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// The same with one word, from memory, for every lane of a.
template <class Word, class V>
GWK_INLINE V multiply_add(const Word* a, V b, V sum) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Ints>) {
    asm("vpdpwssd %1%{1to16%}, %2, %0" : "+v"(sum) : "m"(*a), "v"(b));
    return sum;
  }
#endif
  return multiply_add(splat(load<Word>(a)), b, sum);
}

// float16 bits to float and back. The portable build has no conversion, and keeps float32.
#if defined(__AVX512F__)
using Half = int16_t;
GWK_INLINE Floats widen(const Half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
GWK_INLINE void narrow(Half* to, Floats v) { store(to, _mm512_cvtps_ph(v, 0)); }
#elif defined(__AVX2__)
using Half = int16_t;
GWK_INLINE Floats widen(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
GWK_INLINE void narrow(Half* to, Floats v) { store(to, _mm256_cvtps_ph(v, 0)); }
#else
using Half = float;
#endif
GWK_INLINE Floats widen(const float* from) { return load(from); }
GWK_INLINE void narrow(float* to, Floats v) { store(to, v); }

// 2^x for finite x < 64, by a minimax polynomial on [-1/2, 1/2].
// The relative error is 8e-5 at degree 3, and 2e-7 at degree 5.
template <int Degree>
GWK_INLINE Floats exp2(Floats x) {
  static_assert(Degree == 3 || Degree == 5);
  const auto polynomial = [](Floats f) GWK_LAMBDA {
    if constexpr (Degree == 3) {
      return ((0.05517167f * f + 0.24261113f) * f + 0.69326099f) * f + 0.99992807f;
    } else {
      const Floats high = (0.00132765f * f + 0.00967554f) * f + 0.05550713f;
      return ((high * f + 0.24022120f) * f + 0.69314697f) * f + 1.00000007f;
    }
  };
  constexpr float kFloor = -80;  // far below any sum's rounding, and far above the denormals
  x = max(splat(kFloor), x);
#if defined(__AVX512F__)
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(polynomial(fraction), x - fraction);
#else
  const Floats shifted = x + kRoundingShift;
  const Floats power = polynomial(x - (shifted - kRoundingShift));
  return (Floats)((Ints)power + ((Ints)shifted << 23));
#endif
}

// pair(), of values below 2^31 that are first clamped to 16 bits.
GWK_INLINE Halves saturating_pair(Unsigneds low, Unsigneds high) {
#if defined(__AVX2__)
#if defined(__AVX512F__)
  const Halves packed = (Halves)_mm512_packus_epi32((__m512i)low, (__m512i)high);
#else
  const Halves packed = (Halves)_mm256_packus_epi32((__m256i)low, (__m256i)high);
#endif
  return shuffle(packed, packed, [](int i) { return i / 8 * 8 + i % 8 / 2 + i % 2 * 4; });
#else
  const auto clamp = [](Unsigneds v) { return (Ints)v | ((Ints)v > UINT16_MAX); };
  return (Halves)pair(clamp(low), clamp(high));
#endif
}

GWK_INLINE Halves multiply_high(Halves a, Halves b) {
#if defined(__AVX512F__)
  return (Halves)_mm512_mulhi_epu16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Halves)_mm256_mulhi_epu16((__m256i)a, (__m256i)b);
#else
  const Unsigneds x = (Unsigneds)a, y = (Unsigneds)b;
  return (Halves)((x & 0xFFFF) * (y & 0xFFFF) >> 16 | ((x >> 16) * (y >> 16) & 0xFFFF0000));
#endif
}

constexpr int kFractionBits = 12, kFixedOne = 32758;

// kFixedOne * 2^-x for x in fixed point, on twice as many lanes as floats have. The relative error
// before the last rounding is 2e-4, and the largest x gives zero.
GWK_INLINE Halves exp2_falling(Halves x) {
#if defined(__AVX512F__)
  // The product of three table entries, one for each five bits of x.
  const auto factor = [x]<int Shift, int One>() GWK_LAMBDA {
    static constexpr auto kTable = [] {
      std::array<uint16_t, 32> table;
      for (int i = 0; i < 32; ++i) {
        const double y = -0.6931471805599453 * (i << Shift) / (1 << kFractionBits);
        double power = 0;
        for (double n = 1, term = 1; n < 60; term *= y / n++) power += term;
        table[i] = One * power + 0.5;
      }
      if (Shift == 11) table.back() = 0;  // a saturated x stands for any larger one
      return table;
    }();
    return (Halves)_mm512_permutexvar_epi16((__m512i)(x >> Shift), load<__m512i>(&kTable));
  };
  const Halves fine =
      multiply_high(factor.operator()<6, UINT16_MAX>(), factor.operator()<1, kFixedOne + 1>());
  return (Halves)_mm512_mulhrs_epi16((__m512i)factor.operator()<11, INT16_MAX>(), (__m512i)fine);
#else
  // A cubic for the fraction, then a rounding shift for the whole part.
  const Halves f = x << (16 - kFractionBits), whole = x >> kFractionBits;
  const Halves slope = 22642 - multiply_high(f, 7542 - multiply_high(f, Halves{} + 1280));
  const Halves power = kFixedOne - multiply_high(f, slope);
#if defined(__AVX2__)
  // There is no such shift, so look up both bytes of -2^(15 - whole), which fits an int16.
  constexpr int64_t kPowers = 0xFFFEFCF8F0E0C080;
  const auto byte = [whole](int64_t first, int64_t last) GWK_LAMBDA {
    return (Halves)_mm256_shuffle_epi8(_mm256_setr_epi64x(first, last, first, last),
                                       (__m256i)whole);
  };
  const Halves factor = byte(kPowers, -1) << 8 | byte(0, kPowers);
  return (Halves)_mm256_mulhrs_epi16((__m256i)-power, (__m256i)factor);
#else
  return ((power << 1 >> whole) + 1) >> 1;
#endif
#endif
}

// Zen has two vector adders beside its two multipliers. Intel's share their ports.
GWK_INLINE bool has_spare_adders() {
#if defined(__AVX512F__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

GWK_INLINE void spin_pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace gwk::GWK_ISA
