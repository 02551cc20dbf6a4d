// The encoder's attention: softmax2(Q K^T) V for heads of 16, by blocks of 128 tokens.
//
// Queries lie across the lanes, so the maximum and the sum of a softmax are plain vector
// operations. A block of keys takes two passes over a tile that stays in L1. The first finds the
// scores and their maximum. The second turns them into weights, 2^(score - that maximum), and sums
// the values, which are then merged into a running softmax. The multiply pipes are the bound: in
// Mixed, a vector of scores takes 8 + 8 products (6 + 8 on Zen), and its exp2 runs beside them in
// 16-bit fixed point.
//
// In Mixed each block of Q, K and V has its own scale, and weights are relative to their own
// block's maximum, so nothing overflows, whatever the logits, and no error grows with the number of
// keys.
#pragma once

#include <algorithm>
#include <limits>

#include "cpu/head_block.h"

namespace gwk::GWK_ISA {

// Mixed skips blocks for as long as they could not together hold this share of a softmax, even if
// every key had its block's top score. Rounding one block's weights can lose as much.
constexpr float kNegligible = 0x1p-9f;
constexpr int kTileColumns = kRegisters / 2;  // of V, in one register tile

// The softmax of kQueries queries over the blocks of keys seen so far.
template <class P>
class RunningSoftmax {
 public:
  RunningSoftmax(const HeadBlock<P>& block, int first_query)
      : queries_(&block.queries[0][first_query]), query_scale_(block.query_scale) {
    for (Floats& top : top_) top = splat(-0x1p120f);
  }

  void add(const HeadBlock<P>& block, int keys) {
    const float scale = query_scale_ * block.key_scale;
    Words top[kQueryVectors];
    Words offsets[kQueryVectors] = {};
    if (P::kScaled && has_spare_adders()) {
      if constexpr (P::kScaled) score_by_folds(block, keys, top, offsets);
    } else {
      score_by_products(block, keys, top);
    }
    for (int v = 0; v < kQueryVectors; ++v) {
      const Floats block_top = to_floats(top[v] - offsets[v]) * scale;
      // The side with the lower maximum shrinks.
      const Floats shrink = exp2<5>(-abs(block_top - top_[v]));
      const Ints higher = block_top > top_[v];
      const Floats keep = higher ? shrink : splat(1.0f), gain = higher ? splat(1.0f) : shrink;
      const Floats skipped = skipped_[v] + gain * float(keys * kFixedOne);
      if (P::kScaled && all((skipped < sum_[v] * kNegligible) & ~higher)) {
        skipped_[v] = skipped;
        continue;
      }
      skipped_[v] *= keep;
      top_[v] = max(top_[v], block_top);

      const auto mix = [&](int first, auto weight) GWK_LAMBDA {
        Words sums[kTileColumns][1];
        multiply_tile(Strided<Word>{&block.values[0][first], 1, kHeadSize}, weight,
                      ceil_div(keys, P::kPerWord), sums);
        unroll<kTileColumns>([&](auto c) GWK_LAMBDA {
          const Floats value_gain = P::kScaled ? gain * block.value_scales[first + c] : gain;
          mixed_[first + c][v] = mixed_[first + c][v] * keep + to_floats(sums[c][0]) * value_gain;
        });
      };
      // An odd key shares its word with one of zero value and known weight.
      const float filler = keys % P::kPerWord * exp2_falling(Halves{})[0];
      scores_[v][keys] = top[v];
      typename P::Total total;
      const auto gap = gaps(scores_[v], keys, top[v], scale);
      // A weight is a long chain of operations, so its two stages run ahead of its use.
      Words next_weight = weigh(gap(0));
      auto next_gap = gap(1);
      mix(0, [&](int, int64_t word) GWK_LAMBDA {
        const Words weight = std::exchange(next_weight, weigh(next_gap));
        next_gap = gap(word + 2);
        total.add(weight);
        if constexpr (kTileColumns < kHeadSize) scores_[v][word] = weight;
        return weight;
      });
      for (int first = kTileColumns; first < kHeadSize; first += kTileColumns) {
        mix(first, [&](int, int64_t word) GWK_LAMBDA { return scores_[v][word]; });
      }
      sum_[v] = sum_[v] * keep + (total.get() - filler) * gain;
    }
  }

  // Writes kQueries rows of 16.
  void finish(Rows out) const {
    for (int v = 0; v < kQueryVectors; ++v) {
      const Floats share = 1 / sum_[v];
      for (int c = 0; c < kHeadSize; c += kLanes) {
        Floats tile[kLanes];
        unroll<kLanes>([&](auto r) GWK_LAMBDA { tile[r] = mixed_[c + r][v] * share; });
        transpose(tile);
        unroll<kLanes>([&](auto r) GWK_LAMBDA { store(out[v * kLanes + r] + c, tile[r]); });
      }
    }
  }

 private:
  using Word = typename P::Word;
  using Words = typename P::Words;
  static constexpr int kDepth = HeadBlock<P>::kDepth;

  GWK_INLINE Words query(int v, int64_t k) const {
    return load<Words>(queries_ + k * kBlock + v * kLanes);
  }

  // Fills scores_ and `top` from tile(first key, sums[keys][kQueryVectors]).
  template <int TileKeys, class Tile>
  GWK_INLINE void score(int keys, Words (&top)[kQueryVectors], Tile tile) {
    for (Words& each : top) each = splat(std::numeric_limits<Word>::lowest());
    const auto run = [&](int first, auto count) GWK_LAMBDA {
      Words sums[count][kQueryVectors];
      tile(first, sums);
      unroll<count * kQueryVectors>([&](auto i) GWK_LAMBDA {
        constexpr int r = i / kQueryVectors, v = i % kQueryVectors;
        scores_[v][first + r] = sums[r][v];
        top[v] = max(top[v], sums[r][v]);
      });
    };
    int first = 0;
    for (; first + TileKeys <= keys; first += TileKeys) run(first, Constant<TileKeys>{});
    for (; first < keys; ++first) run(first, Constant<1>{});
  }

  GWK_INLINE void score_by_products(const HeadBlock<P>& block, int keys,
                                    Words (&top)[kQueryVectors]) {
    score<kRegisters / 4>(keys, top, [&](int first, auto& sums) GWK_LAMBDA {
      const auto queries = [&](int v, int64_t k) GWK_LAMBDA { return query(v, k); };
      multiply_tile(Strided<Word>{block.keys[first], kDepth, 1}, queries, kDepth, sums);
    });
  }

  // The same scores, bit for bit, plus `offsets`. A fold is Winograd's trade of a product for two
  // additions: for a query's words a, b and a key's c, d, (a + d)(b + c) = ac + bd + ab + cd. The
  // key's cd is taken off here. The query's ab is in all of its scores, so the softmax ignores it.
  GWK_INLINE void score_by_folds(const HeadBlock<P>& block, int keys, Ints (&top)[kQueryVectors],
                                 Ints (&offsets)[kQueryVectors]) {
    Ints q[kQueryVectors][kDepth];
    unroll<kQueryVectors>([&](auto v) GWK_LAMBDA {
      unroll<kDepth>([&](auto k) GWK_LAMBDA { q[v][k] = query(v, k); });
      unroll<kFolds>([&](auto k) GWK_LAMBDA {
        offsets[v] = multiply_add(q[v][k], q[v][k + kFolds], offsets[v]);
      });
    });
    score<2>(keys, top, [&]<int Keys>(int first, Ints(&sums)[Keys][kQueryVectors]) GWK_LAMBDA {
      unroll<Keys*(kDepth - kFolds) * kQueryVectors>([&](auto i) GWK_LAMBDA {
        constexpr int v = i % kQueryVectors, k = i / kQueryVectors % (kDepth - kFolds);
        constexpr int r = i / kQueryVectors / (kDepth - kFolds), other = k + kFolds;
        const auto key = [&](int word)
                             GWK_LAMBDA { return splat(load<Word>(&block.keys[first + r][word])); };
        const auto plus = [](Ints a, Ints b) GWK_LAMBDA { return (Ints)((Halves)a + (Halves)b); };
        Ints& sum = sums[r][v];
        if constexpr (k == 0) sum = splat(block.key_offsets[first + r]);
        sum = k < kFolds ? multiply_add(plus(q[v][k], key(other)), plus(q[v][other], key(k)), sum)
                         : multiply_add(key(other), q[v][other], sum);
      });
    });
  }

  static GWK_INLINE Floats weigh(Floats gap) { return exp2<P::kExpDegree>(gap); }
  static GWK_INLINE Ints weigh(Halves gap) { return (Ints)exp2_falling(gap); }

  // The function from a word's index to how far its keys' scores lie from `top`.
  static GWK_INLINE auto gaps(Words* scores, int keys, Words top, float scale) {
    if constexpr (P::kScaled) {
      const auto gap = [=](int64_t key)
                           GWK_LAMBDA { return (Unsigneds)top - (Unsigneds)scores[key]; };
      const int exponent = (std::bit_cast<int32_t>(scale) >> 23) - 127;
      int shift = std::min(-exponent - kFractionBits, 31);
      if (shift < 1) [[unlikely]] {  // logits in the thousands: widen the gaps, up to a zero weight
        const Unsigneds cap = Unsigneds{} + UINT16_MAX;
        for (int key = 0; key < keys; ++key) {
          const Unsigneds wider = (gap(key) < cap ? gap(key) : cap) << std::min(1 - shift, 16);
          scores[key] = (Ints)((Unsigneds)top - wider);
        }
        shift = 1;
      }
      const Unsigneds shifts = Unsigneds{} + shift;
      return [=](int64_t word) GWK_LAMBDA {
        return saturating_pair(gap(2 * word) >> shifts, gap(2 * word + 1) >> shifts);
      };
    } else {
      return [=](int64_t key) GWK_LAMBDA { return scores[key] - top; };
    }
  }

  const Word* queries_;
  float query_scale_;
  Floats top_[kQueryVectors], sum_[kQueryVectors] = {}, mixed_[kHeadSize][kQueryVectors] = {};
  Floats skipped_[kQueryVectors] = {};  // at most what the skipped blocks would have added to sum_
  Words scores_[kQueryVectors][kBlock + 4];
};

// One head's output for `count` queries from `first`, a multiple of kQueries, in whole tiles.
template <class P>
__attribute__((noinline)) void attend(const HeadBlock<P>* blocks, int tokens, int first, int count,
                                      Rows out) {
  for (int query = first; query < first + count; query += kQueries) {
    RunningSoftmax<P> softmax(blocks[query / kBlock], query % kBlock);
    // Nearby keys tend to weigh most, so they come first and more of the rest is negligible.
    const int own = query / kBlock;
    const auto add = [&](int block) {
      softmax.add(blocks[block], std::min(kBlock, tokens - block * kBlock));
    };
    for (int block = own; block >= 0; --block) add(block);
    for (int block = own + 1; block * kBlock < tokens; ++block) add(block);
    softmax.finish(out.from(query - first));
  }
}

}  // namespace gwk::GWK_ISA
