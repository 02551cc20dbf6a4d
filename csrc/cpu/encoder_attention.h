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
// keys. Its second pass leaves out each run of 8 keys that is faint for a whole vector of queries,
// which is over half of them with the shipped weights.
#pragma once

#include <algorithm>
#include <limits>

#include "cpu/head_block.h"

namespace gwk::GWK_ISA {

constexpr int kRun = 8;                       // keys that are skipped or weighed together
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
    int counts[kQueryVectors];
    if constexpr (P::kScaled) select(keys, offsets, scale, counts);
    for (int v = 0; v < kQueryVectors; ++v) {
      const int words = P::kScaled ? counts[v] : keys;
      if (words == 0) continue;
      const auto word = [&](int64_t i)
                            GWK_LAMBDA -> int64_t { return P::kScaled ? kept_[v][i] : i; };
      const Floats block_top = to_floats(top[v] - offsets[v]) * scale;
      // The side with the lower maximum shrinks.
      const Floats shrink = exp2<5>(-abs(block_top - top_[v]));
      const Ints higher = block_top > top_[v];
      const Floats keep = higher ? shrink : splat(1.0f), gain = higher ? splat(1.0f) : shrink;
      skipped_[v] *= keep;
      top_[v] = max(top_[v], block_top);

      const auto mix = [&](int first, auto weight) GWK_LAMBDA {
        Words sums[kTileColumns][1];
        const auto values = [&](int c, int64_t i)
                                GWK_LAMBDA { return &block.values[word(i)][first + c]; };
        multiply_tile(values, weight, words, sums);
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
      Words next_weight = weigh(gap(word(0)));
      auto next_gap = gap(word(1));
      mix(0, [&](int, int64_t i) GWK_LAMBDA {
        const Words weight = std::exchange(next_weight, weigh(next_gap));
        next_gap = gap(word(i + 2));
        total.add(weight);
        if constexpr (kTileColumns < kHeadSize) scores_[v][i] = weight;
        return weight;
      });
      for (int first = kTileColumns; first < kHeadSize; first += kTileColumns) {
        mix(first, [&](int, int64_t i) GWK_LAMBDA { return scores_[v][i]; });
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

  // Fills scores_, run_tops_ and `top` from tile(first key, sums[keys][kQueryVectors]).
  template <int TileKeys, class Tile>
  GWK_INLINE void score(int keys, Words (&top)[kQueryVectors], Tile tile) {
    for (Words& each : top) each = splat(std::numeric_limits<Word>::lowest());
    const auto fill = [&](int first, auto count, Words(&tops)[kQueryVectors],
                          bool fresh) GWK_LAMBDA {
      Words sums[count][kQueryVectors];
      tile(first, sums);
      unroll<count * kQueryVectors>([&](auto i) GWK_LAMBDA {
        constexpr int r = i / kQueryVectors, v = i % kQueryVectors;
        scores_[v][first + r] = sums[r][v];
        tops[v] = fresh && r == 0 ? sums[r][v] : in_order(max(tops[v], sums[r][v]));
      });
    };
    int first = 0;
    for (; first + kRun <= keys; first += kRun) {
      Words tops[kQueryVectors];
      unroll<kRun / TileKeys>([&](auto t) GWK_LAMBDA {
        fill(first + t * TileKeys, Constant<TileKeys>{}, tops, t == 0);
      });
      unroll<kQueryVectors>([&](auto v) GWK_LAMBDA {
        if constexpr (P::kScaled) run_tops_[v][first / kRun] = tops[v];
        top[v] = max(top[v], tops[v]);
      });
    }
    for (; first < keys; ++first) fill(first, Constant<1>{}, top, false);
  }

  // Lists in kept_ the words that each vector must weigh, with two to spare, and counts them. A
  // query lets a run go if a whole block of its top weight would fit what may still be lost, and
  // the run is skipped if all of them do. That is unpredictable, so nothing here branches.
  GWK_INLINE void select(int keys, const Ints (&offsets)[kQueryVectors], float scale,
                         int (&counts)[kQueryVectors]) {
    // A float's bits are its log2, biased and never rounded up, in fixed point.
    constexpr float kOctave = 1 << 23, kBias = 127, kFloor = (kBias - 80) * kOctave;
    Floats limit[kQueryVectors], shift[kQueryVectors], lost[kQueryVectors] = {};
    unroll<kQueryVectors>([&](auto v) GWK_LAMBDA {
      const Floats allowed = (sum_[v] * kNegligible - skipped_[v]) * (1.0f / (kBlock * kFixedOne));
      limit[v] = to_floats((Ints)allowed);
      shift[v] = (kBias - top_[v] - to_floats(offsets[v]) * scale) * kOctave;
      counts[v] = 0;
    });
    uint32_t words = 0x03020100;  // the indices of a run's four, as bytes
    for (int run = 0; run < keys / kRun; ++run, words += 0x04040404) {
      unroll<kQueryVectors>([&](auto v) GWK_LAMBDA {
        const Floats bits =
            max(splat(kFloor), to_floats(run_tops_[v][run]) * (scale * kOctave) + shift[v]);
        lost[v] =
            bits < limit[v] ? lost[v] + (Floats) __builtin_convertvector(bits, Ints) : lost[v];
        store(kept_[v] + counts[v], words);
        counts[v] += all_less(bits, limit[v]) ? 0 : kRun / 2;
      });
    }
    unroll<kQueryVectors>([&](auto v) GWK_LAMBDA {
      skipped_[v] += lost[v] * float(kRun * kFixedOne);
      store(kept_[v] + counts[v], uint64_t{words});
      counts[v] += ceil_div(keys % kRun, 2);
    });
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
    score<4>(keys, top, [&]<int Keys>(int first, Ints(&sums)[Keys][kQueryVectors]) GWK_LAMBDA {
      unroll<Keys*(kDepth - kFolds) * kQueryVectors>([&](auto i) GWK_LAMBDA {
        constexpr int v = i % kQueryVectors, r = i / kQueryVectors % Keys;
        constexpr int k = i / kQueryVectors / Keys, other = k + kFolds;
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
  Floats skipped_[kQueryVectors] = {};  // at most what the skipped runs would have added to sum_
  Words scores_[kQueryVectors][kBlock + 4], run_tops_[kQueryVectors][kBlock / kRun];
  uint8_t kept_[kQueryVectors][kBlock / 2 + 8];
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
      if (block < 0 || block * kBlock >= tokens) return;
      softmax.add(blocks[block], std::min(kBlock, tokens - block * kBlock));
    };
    add(own);
    for (int away = 1; away * kBlock < tokens; ++away) add(own - away), add(own + away);
    softmax.finish(out.from(query - first));
  }
}

}  // namespace gwk::GWK_ISA
