// The encoder's attention: softmax2(Q K^T) V for heads of 16, by blocks of 64 tokens.
//
// Queries lie across the lanes, so the maximum and the sum of a softmax are plain vector
// operations. For each block of keys there are three passes over an L1-sized tile: the scores and
// their maximum, the weights 2^(score - that maximum), and the weighted values, merged into a
// running softmax. The multiply pipes are the bound: per vector of scores in Mixed, 8 + 8 products
// and 4 for exp2.
//
// In Mixed each block of Q, K and V has its own scale, and the weights are relative to their own
// block's maximum, so precision does not depend on the size of the logits or the number of keys.
#pragma once

#include <algorithm>

#include "cpu/linear.h"

namespace gwk::GWK_ISA {

constexpr int kBlock = 64;
constexpr float kQueryKeyLimit = 11584;  // 16 * limit^2 < 2^31
constexpr float kValueLimit = 4000;      // 64 * limit * 2^kWeightBits < 2^31
constexpr float kWeightBits = 13;
constexpr int kQueryVectors = 2, kQueries = kQueryVectors * kLanes;
constexpr int kAttentionRows = kRegisters / 4;  // keys, or columns of V, in a register tile

// One head's Q, K and V for one block of tokens.
template <class P>
struct alignas(kAlignment) HeadBlock {
  using Word = typename P::Word;
  static constexpr int kDepth = kHeadSize / P::kPerWord;

  Word queries[kDepth][kBlock];
  Word keys[kBlock][kDepth];
  Word values[kBlock / P::kPerWord][kHeadSize];
  float query_scale, key_scale, value_scale;

  // The first `count` rows hold the tokens. Rows up to the next multiple of kQueries are zero.
  void assign(Rows q, Rows k, Rows v, int count) {
    const Scale sq = scale(q, count, kQueryKeyLimit), sk = scale(k, count, kQueryKeyLimit);
    const Scale sv = scale(v, count, kValueLimit);
    query_scale = sq.out, key_scale = sk.out, value_scale = sv.out;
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
      for (int r = 0; r < count; r += P::kPerWord) {
        store(&values[r / P::kPerWord][c],
              interleaved([&](int i) GWK_LAMBDA { return load(v[r + i] + c) * sv.in; }));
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
  static GWK_INLINE Scale scale(Rows rows, int count, float limit) {
    Floats largest[2] = {};
    for (int r = 0; r < count; r += 2) {
      unroll<2 * kHeadVectors>([&](auto i) GWK_LAMBDA {
        largest[i % 2] = max(largest[i % 2], abs(load(rows[r + i % 2] + i / 2 * kLanes)));
      });
    }
    return scale_to<P>(limit, max_lanes(max(largest[0], largest[1]))[0]);
  }
};

// The softmax of kQueries queries over the blocks of keys seen so far.
template <class P>
class RunningSoftmax {
 public:
  RunningSoftmax(const HeadBlock<P>& block, int first_query)
      : queries_{&block.queries[0][first_query], kLanes, kBlock}, query_scale_(block.query_scale) {
    for (Floats& top : top_) top = splat(-0x1p120f);
  }

  void add(const HeadBlock<P>& block, int keys) {
    const float scale = query_scale_ * block.key_scale;
    Words top[kQueryVectors];
    score(block, keys, top);
    Floats block_sum[kQueryVectors], keep[kQueryVectors], gain[kQueryVectors];
    weigh(keys, scale, top, block_sum);
    unroll<kQueryVectors>([&](auto v) GWK_LAMBDA {
      const Floats block_top = to_floats(top[v]) * scale, new_top = max(top_[v], block_top);
      keep[v] = exp2<5>(top_[v] - new_top);
      gain[v] = exp2<5>(block_top - new_top);
      top_[v] = new_top;
      sum_[v] = sum_[v] * keep[v] + block_sum[v] * gain[v];
      gain[v] *= block.value_scale;
    });
    for (int c = 0; c < kHeadSize; c += kAttentionRows) {
      Words sums[kAttentionRows][kQueryVectors];
      multiply_tile<Word>({&block.values[0][c], 1, kHeadSize}, {weights_[0], kLanes, kQueries},
                          ceil_div(keys, P::kPerWord), sums);
      unroll<kAttentionRows * kQueryVectors>([&](auto i) GWK_LAMBDA {
        constexpr int r = i / kQueryVectors, v = i % kQueryVectors;
        mixed_[c + r][v] = mixed_[c + r][v] * keep[v] + to_floats(sums[r][v]) * gain[v];
      });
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

  GWK_INLINE void score(const HeadBlock<P>& block, int keys, Words (&top)[kQueryVectors]) {
    for (Words& each : top) each = splat(std::numeric_limits<Word>::lowest());
    const auto tile = [&](int first, auto count) GWK_LAMBDA {
      Words sums[count][kQueryVectors];
      multiply_tile<Word>({block.keys[first], kDepth, 1}, queries_, kDepth, sums);
      unroll<count * kQueryVectors>([&](auto i) GWK_LAMBDA {
        constexpr int r = i / kQueryVectors, v = i % kQueryVectors;
        scores_[first + r][v] = sums[r][v];
        top[v] = max(top[v], sums[r][v]);
      });
    };
    int first = 0;
    for (; first + kAttentionRows <= keys; first += kAttentionRows) {
      tile(first, std::integral_constant<int, kAttentionRows>{});
    }
    for (; first < keys; ++first) tile(first, std::integral_constant<int, 1>{});
  }

  GWK_INLINE void weigh(int keys, float scale, const Words (&top)[kQueryVectors],
                        Floats (&total)[kQueryVectors]) {
    Floats shift[kQueryVectors];
    Words sums[kQueryVectors] = {};
    unroll<kQueryVectors>([&](auto v) GWK_LAMBDA {
      shift[v] = (P::kScaled ? kWeightBits : 0) - to_floats(top[v]) * scale;
    });
    const Words ones = HeadBlock<P>::interleaved([](int) { return splat(1.0f); });
    const auto word = [&](int first, int count) GWK_LAMBDA {
      unroll<kQueryVectors>([&](auto v) GWK_LAMBDA {
        const Words weight = HeadBlock<P>::interleaved([&](int i) GWK_LAMBDA {
          if (i >= count) return Floats{};
          const Floats score = to_floats(scores_[first + i][v]);
          return exp2<P::kExpDegree>((P::kScaled ? score * scale : score) + shift[v]);
        });
        store(&weights_[first / P::kPerWord][v * kLanes], weight);
        sums[v] = multiply_add(weight, ones, sums[v]);
      });
    };
    int first = 0;
    for (; first + P::kPerWord <= keys; first += P::kPerWord) word(first, P::kPerWord);
    if (first < keys) word(first, 1);
    unroll<kQueryVectors>([&](auto v) GWK_LAMBDA { total[v] = to_floats(sums[v]); });
  }

  Strided<Word> queries_;
  float query_scale_;
  Floats top_[kQueryVectors], sum_[kQueryVectors] = {}, mixed_[kHeadSize][kQueryVectors] = {};
  Words scores_[kBlock][kQueryVectors];
  alignas(kAlignment) Word weights_[kBlock / P::kPerWord][kQueries];
};

// One head's output for the queries of blocks[index], rounded up to kQueries rows.
template <class P>
__attribute__((noinline)) void attend_block(const HeadBlock<P>* blocks, int tokens, int index,
                                            Rows out) {
  for (int first = 0; first < std::min(kBlock, tokens - index * kBlock); first += kQueries) {
    RunningSoftmax<P> softmax(blocks[index], first);
    for (int key = 0; key < tokens; key += kBlock) {
      softmax.add(blocks[key / kBlock], std::min(kBlock, tokens - key));
    }
    softmax.finish(out.from(first));
  }
}

}  // namespace gwk::GWK_ISA
