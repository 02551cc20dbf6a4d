// The softmax's exponential: in float32, and in 16-bit fixed point.
#pragma once

#include <array>

#include "cpu/simd.h"

namespace gwk::GWK_ISA {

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

}  // namespace gwk::GWK_ISA
