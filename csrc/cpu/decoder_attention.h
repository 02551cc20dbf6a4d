// A decoding step's attention: one query per head against a cache of keys and values.
//
// Keys are stored [kLanes keys][16][lane] and values [key][16], in float16 under Mixed, so both
// products broadcast one number against a vector. A long cache is bound by reading it from L2 and
// L3, so Mixed leaves out the values of faint tiles of keys. A short one is bound by the latency of
// its reductions, so heads run side by side.
#pragma once

#include "cpu/exp2.h"
#include "cpu/linear.h"

namespace gwk::GWK_ISA {

// One waveform's cache for one attention layer.
template <class P>
class Cache {
 public:
  using Cached = typename P::Cached;

  static size_t size(int heads, int capacity) { return size_t{2} * heads * half(capacity); }
  Cache(Cached* data, int heads, int capacity)
      : data_(data), heads_(heads), half_(half(capacity)) {}

  // `kv` holds every head's key, then every head's value.
  void append(int position, const float* kv) {
    for (int c = 0; c < heads_ * kHeadSize; c += kLanes) {
      Cached key[kLanes];
      narrow(key, load(kv + c));
      Cached* column = key_tile(c, position) + position % kLanes;
      unroll<kLanes>([&](auto i) GWK_LAMBDA { column[i * kLanes] = key[i]; });
      narrow(value(c, position), load(kv + heads_ * kHeadSize + c));
    }
  }

  // The same for `count` rows, which are read up to a multiple of kLanes, as `first` is.
  void fill(int first, int count, Rows kv) {
    for (int c = 0; c < heads_ * kHeadSize; c += kLanes) {
      for (int row = 0; row < count; row += kLanes) {
        Floats tile[kLanes];
        unroll<kLanes>([&](auto r) GWK_LAMBDA { tile[r] = load(kv[row + r] + c); });
        transpose(tile);
        Cached* keys = key_tile(c, first + row);
        unroll<kLanes>([&](auto i) GWK_LAMBDA { narrow(keys + i * kLanes, tile[i]); });
      }
      for (int row = 0; row < count; ++row) {
        narrow(value(c, first + row), load(kv[row] + heads_ * kHeadSize + c));
      }
    }
  }

  static constexpr int kTogether = kRegisters == 32 ? 6 : 3;

  // Heads [first, first + count) over `keys` keys. `query` and `out` hold all heads, and `scores`
  // has room for kTogether padded rows. A long cache outgrows L2, so a caller that alternates
  // `backwards` starts each time with the heads that it read last.
  void attend(int first, int count, int keys, const float* query, float* scores, float* out,
              bool backwards = false) const {
    const auto sweep = [&]<int Heads, bool Long>() {
      const int passes = ceil_div(count, Heads);
      for (int pass = 0; pass < passes; ++pass) {
        const int offset = (backwards ? passes - 1 - pass : pass) * Heads;
        with_constant<Heads>(std::min(Heads, count - offset), [&](auto heads) {
          attend<heads, Long>((first + offset) * kHeadSize, keys, query, scores, out);
        });
      }
    };
    constexpr int kLongCache = 256;
    if (keys > kLongCache) return sweep.template operator()<1, true>();
    sweep.template operator()<kTogether, false>();
  }

 private:
  static int half(int capacity) { return round_up(capacity, kLanes) * kHeadSize; }
  Cached* head(int column) const { return data_ + int64_t{2} * (column / kHeadSize) * half_; }
  Cached* key_tile(int column, int key) const {
    return head(column) + key / kLanes * kLanes * kHeadSize + column % kHeadSize * kLanes;
  }
  Cached* value(int column, int key) const {
    return head(column) + half_ + key * kHeadSize + column % kHeadSize;
  }

  // H heads side by side. A long head runs alone, and makes each sum in independent parts.
  template <int H, bool Long>
  __attribute__((noinline)) void attend(int column, int keys, const float* __restrict query,
                                        float* __restrict scores, float* out) const {
    constexpr int kChains = Long ? 4 : 1;
    const Cached* cached[H];
    Floats top[H], sum[H] = {};
    unroll<H>([&](auto h) GWK_LAMBDA {
      cached[h] = head(column + h * kHeadSize);
      top[h] = splat(-kInfinity);
    });
    query += column;
    for (int64_t key = 0; key < keys; key += kLanes) {
      Floats score[kChains * H] = {};
#pragma GCC unroll 4
      for (int64_t first = 0; first < kHeadSize; first += kChains) {
        unroll<kChains * H>([&](auto i) GWK_LAMBDA {
          const int64_t h = i % H, d = first + i / H;
          score[i] += query[h * kHeadSize + d] * widen(cached[h] + key * kHeadSize + d * kLanes);
        });
      }
      unroll<(kChains - 1) * H>([&](auto i) GWK_LAMBDA { score[i % H] += score[i + H]; });
      const Ints valid = first_lanes(keys - key);
      unroll<H>([&](auto h) GWK_LAMBDA {
        score[h] = valid ? score[h] : splat(-kInfinity);
        store(scores + key * H + h * kLanes, score[h]);
        top[h] = max(top[h], score[h]);
      });
    }
    unroll<H>([&](auto h) GWK_LAMBDA { top[h] = max_lanes(top[h]); });
    constexpr bool kSkips = P::kScaled && Long;
    float* const kept = scores + round_up(keys, kLanes);  // the first key of each tile to weigh
    const auto first_key = [&](int64_t tile) {
      return kSkips ? load<int32_t>(kept + tile) : tile * kLanes;
    };
    int64_t tiles = kSkips ? 0 : ceil_div(keys, kLanes);
    if constexpr (kSkips) {
      const Floats faint = top[0] + std::log2(kNegligible / keys);
      for (int32_t key = 0; key < keys; key += kLanes) {
        store(kept + tiles, key);
        tiles += !all_less(load(scores + key), faint);
      }
    }
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t key = first_key(tile);
      unroll<H>([&](auto h) GWK_LAMBDA {
        float* const at = scores + key * H + h * kLanes;
        const Floats weight = exp2<P::kExpDegree>(load(at) - top[h]);
        store(at, weight);
        sum[h] += weight;
      });
    }
    Floats mixed[kChains][H][kHeadVectors] = {};
    unroll<H>([&](auto h) GWK_LAMBDA { cached[h] += half_; });
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t key = first_key(tile);
      const auto add = [&](int64_t lane, auto chains) GWK_LAMBDA {
        unroll<chains * H * kHeadVectors>([&](auto i) GWK_LAMBDA {
          constexpr int c = i / (H * kHeadVectors), h = i / kHeadVectors % H, v = i % kHeadVectors;
          mixed[c][h][v] += scores[key * H + h * kLanes + lane + c] *
                            widen(cached[h] + (key + lane + c) * kHeadSize + v * kLanes);
        });
      };
      const int64_t count = std::min<int64_t>(kLanes, keys - key);
      int64_t lane = 0;
      for (; lane + kChains <= count; lane += kChains) add(lane, Constant<kChains>{});
      for (; lane < count; ++lane) add(lane, Constant<1>{});
    }
    unroll<H>([&](auto h) GWK_LAMBDA {
      const float share = 1 / sum_lanes(sum[h])[0];
      unroll<kHeadVectors>([&](auto v) GWK_LAMBDA {
        Floats total = mixed[0][h][v];
        unroll<kChains - 1>([&](auto c) GWK_LAMBDA { total += mixed[c + 1][h][v]; });
        store(out + column + h * kHeadSize + v * kLanes, total * share);
      });
    });
  }

  Cached* data_;
  int heads_, half_;
};

}  // namespace gwk::GWK_ISA
