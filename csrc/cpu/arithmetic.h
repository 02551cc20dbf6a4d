// The two precisions, and the register tile that every matrix product runs on.
//
// A product's operands are 32-bit words. In Float32 a word is one float. In Mixed it is two scaled
// int16, so one instruction does twice the work. Each use picks its scales so that, for any weights
// and input, no int32 sum can overflow; that leaves 9 to 15 bits, against float16's 11. Softmax,
// norms and residuals are float32 in both.
#pragma once

#include "cpu/engine.h"
#include "cpu/simd.h"

namespace gwk::GWK_ISA {

constexpr int kHeadVectors = kHeadSize / kLanes;

struct Float32 {
  using Word = float;
  using Words = Floats;
  using Cached = float;  // an element of the decoder's key and value caches
  static constexpr bool kScaled = false;
  static constexpr int kPerWord = 1, kExpDegree = 5;

  // Store a vector as elements [index, index + kLanes) of a row of words.
  static GWK_INLINE void put(Word* row, int index, Floats v) { store(row + index, v); }
  // One word per lane, from that lane of kPerWord vectors.
  static GWK_INLINE Words interleave(const Floats (&v)[kPerWord]) { return v[0]; }

  // Each lane's sum of the non-negative numbers in some words.
  struct Total {
    Floats sum = {};
    GWK_INLINE void add(Words words) { sum += words; }
    GWK_INLINE Floats get() const { return sum; }
  };
};

struct Mixed {
  using Word = int32_t;
  using Words = Ints;
  using Cached = Half;
  static constexpr bool kScaled = true;
  static constexpr int kPerWord = 2, kExpDegree = 3;

  static GWK_INLINE void put(Word* row, int index, Floats v) {
    store(row + index / 2, __builtin_convertvector(round_to_ints(v), Shorts));
  }
  static GWK_INLINE Words interleave(const Floats (&v)[kPerWord]) {
    return pair(round_to_ints(v[0]), round_to_ints(v[1]));
  }

  // By shifts and additions, which leave the multiply pipes to the products.
  struct Total {
    Unsigneds whole = {}, high = {};
    GWK_INLINE void add(Words words) { whole += (Unsigneds)words, high += (Unsigneds)words >> 16; }
    GWK_INLINE Floats get() const { return to_floats((Ints)(whole - (high << 16) + high)); }
  };
};

// Mixed skips keys for as long as they could not together hold this share of a softmax. Rounding
// one block of the encoder's weights can lose twice as much.
constexpr float kNegligible = 0x1p-10f;
constexpr float kTiny = 1e-18f;  // keeps the scale of zeros finite

// What to multiply by so that `size` becomes `limit`, and what undoes that.
struct Scale {
  float in = 1, out = 1;
};

template <class P>
GWK_INLINE Scale scale_to(float limit, float size) {
  if constexpr (P::kScaled) return {limit / (size + kTiny), (size + kTiny) * (1 / limit)};
  return {};
}

// Word (i, k) of a matrix is data[i * outer + k * inner].
template <class Word>
struct Strided {
  const Word* data;
  int outer, inner;
  GWK_INLINE const Word* operator()(int64_t i, int64_t k) const {
    return data + i * outer + k * inner;
  }
};

// sums[r][v] = sum over k < depth of the word *a(r, k), broadcast, times the vector b(v, k).
template <class Words, int Rows, int Vectors, class A, class B>
GWK_INLINE void multiply_tile(A a, B b, int depth, Words (&sums)[Rows][Vectors]) {
  unroll<Rows * Vectors>([&](auto i) GWK_LAMBDA { sums[i / Vectors][i % Vectors] = Words{}; });
#pragma GCC unroll 1
  for (int64_t k = 0; k < depth; ++k) {
    Words columns[Vectors];
    unroll<Vectors>([&](auto v) GWK_LAMBDA { columns[v] = b(v, k); });
    unroll<Rows>([&](auto r) GWK_LAMBDA {
      const auto* word = a(r, k);
      if constexpr (Vectors == 1) {
        sums[r][0] = multiply_add(word, columns[0], sums[r][0]);
      } else {
        const Words each = splat(load<std::remove_cvref_t<decltype(*word)>>(word));
        unroll<Vectors>(
            [&](auto v) GWK_LAMBDA { sums[r][v] = multiply_add(each, columns[v], sums[r][v]); });
      }
    });
  }
}

}  // namespace gwk::GWK_ISA
