// The operands of the encoder's attention: one head's Q, K and V for a block of tokens, as words.
#pragma once

#include "cpu/exp2.h"
#include "cpu/linear.h"

namespace gwk::GWK_ISA {

constexpr int kBlock = 128;
constexpr int kFolds = 2;                // see RunningSoftmax::score_by_folds
constexpr float kQueryKeyLimit = 10360;  // (16 + 2 kFolds) * limit^2 < 2^31
constexpr float kValueSumLimit = 65400;  // (limit + kBlock / 2) * kFixedOne < 2^31
constexpr int kQueryVectors = 2, kQueries = kQueryVectors * kLanes;

template <class P>
struct alignas(kAlignment) HeadBlock {
  using Word = typename P::Word;
  static constexpr int kDepth = kHeadSize / P::kPerWord;

  Word queries[kDepth][kBlock];
  Word keys[kBlock][kDepth];
  Word values[kBlock / P::kPerWord][kHeadSize];
  Word key_offsets[kBlock];  // minus what folding adds to each key's scores
  float value_scales[kHeadSize], query_scale, key_scale;

  // The first `count` rows hold the tokens. Rows up to the next multiple of kQueries are zero.
  void assign(Rows q, Rows k, Rows v, int count) {
    const Scale sq = power_of_two(scale_to<P>(kQueryKeyLimit, largest(q, count)));
    const Scale sk = power_of_two(scale_to<P>(kQueryKeyLimit, largest(k, count)));
    query_scale = sq.out, key_scale = sk.out;
    for (int c = 0; c < kHeadSize; c += kLanes) {
      for (int first = 0; first < round_up(count, kQueries); first += kLanes) {
        Floats tile[kLanes];
        unroll<kLanes>([&](auto r) GWK_LAMBDA { tile[r] = load(q[first + r] + c) * sq.in; });
        transpose(tile);
        unroll<kLanes / P::kPerWord>([&](auto w) GWK_LAMBDA {
          store(&queries[c / P::kPerWord + w][first],
                interleaved([&](int i) GWK_LAMBDA { return tile[w * P::kPerWord + i]; }));
        });
      }
      for (int r = 0; r < count; ++r) P::put(keys[r], c, load(k[r] + c) * sk.in);
      const Floats value_scale = P::kScaled ? column_scales(v, c, count) : splat(1.0f);
      store(value_scales + c, 1 / value_scale);
      for (int r = 0; r < count; r += P::kPerWord) {
        store(&values[r / P::kPerWord][c],
              interleaved([&](int i) GWK_LAMBDA { return load(v[r + i] + c) * value_scale; }));
      }
    }
    if constexpr (P::kScaled) {
      for (int r = 0; r < count; ++r) {
        const auto key = load<std::array<int16_t, kHeadSize>>(keys[r]);
        int32_t offset = 0;
        for (int i = 0; i < 2 * kFolds; ++i) offset -= key[i] * key[i + 2 * kFolds];
        key_offsets[r] = offset;
      }
    }
  }

  template <class F>
  static GWK_INLINE typename P::Words interleaved(F vector) {
    Floats parts[P::kPerWord];
    unroll<P::kPerWord>([&](auto i) GWK_LAMBDA { parts[i] = vector(i); });
    return P::interleave(parts);
  }

 private:
  // Scores then become fixed-point numbers by a shift.
  static Scale power_of_two(Scale scale) {
    constexpr int32_t kExponentBits = 0x7F800000;
    const float in = std::bit_cast<float>(std::bit_cast<int32_t>(scale.in) & kExponentBits);
    return {in, 1 / in};
  }

  static GWK_INLINE float largest(Rows rows, int count) {
    Floats sizes[2] = {};
    for (int r = 0; r < count; r += 2) {
      unroll<2 * kHeadVectors>([&](auto i) GWK_LAMBDA {
        sizes[i % 2] = max(sizes[i % 2], abs(load(rows[r + i % 2] + i / 2 * kLanes)));
      });
    }
    return max_lanes(max(sizes[0], sizes[1]))[0];
  }

  // A weighted sum down a column is at most the largest weight times the sum of the column's values
  // of one sign. Each value must also fit an int16.
  static GWK_INLINE Floats column_scales(Rows rows, int column, int count) {
    Floats sum = {}, sizes = {}, largest = splat(kTiny);
    for (int r = 0; r < count; ++r) {
      const Floats value = load(rows[r] + column);
      sum += value, sizes += abs(value), largest = max(largest, abs(value));
    }
    return kValueSumLimit / max((sizes + abs(sum)) * 0.5f, 2 * largest);
  }
};

}  // namespace gwk::GWK_ISA
