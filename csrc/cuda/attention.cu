// Attention for inference in half precision, over many keys. tile_softmax.cuh has its arithmetic.
//
// A block takes some of one head's queries, and its warps share stages of keys and values in shared
// memory. A thread fetches its pieces of the next stage while this one is used, and adds the
// low-rank update on the way in, so that with one sample a token Q, K and V are never in HBM.
#include "tile_softmax.cuh"

namespace gwk::cuda {

extern __shared__ __align__(128) unsigned char shared_memory[];

namespace {

template <int kWarpCount, int kBlocksPerSm, int kStageKeys, int kM, int kN, int kPolynomials>
struct Shape {
  static constexpr int kThreads = kWarpCount * kWarp, kBlocks = kBlocksPerSm, kStage = kStageKeys;
  static constexpr int kQueryTiles = kM, kKeyTiles = kN, kEighths = kPolynomials;
  static constexpr int kWarpQueries = kM * kTile, kQueries = kWarpCount * kWarpQueries;
};

// For an encoder's thousands of queries, and for a decoder's hundred.
using Wide = Shape<8, 2, 128, 2, 4, 3>;
using Narrow = Shape<4, 4, 64, 2, 4, 3>;

// A staged key is four pieces of 8 numbers: its own two, then its value's.
constexpr int kPieces = 4, kKeyBytes = kPieces * sizeof(uint4);

// The same piece of 8 successive keys lies in 8 different groups of banks.
__device__ int piece_offset(int key, int piece) {
  return key * kKeyBytes + (piece ^ key / 2 % kPieces) * int(sizeof(uint4));
}

// The low-rank update is a product of depth 8 that starts from the table, so it is rounded once.
// The model is too sensitive for samples or updates in half precision, so each is the sum of two
// halves: lanes 0 and 1 of a quad meet samples 0 and 1 with the updates' high parts, and 2 and 3
// with the low.
__device__ half2 split(float x) { return __floats2half2_rn(x, x - __half2float(__float2half(x))); }

template <class S, bool kLowRank>
class Block {
 public:
  __device__ Block(const Attention& attention, int row, int head, int start)
      : a(attention),
        row(row),
        head(head),
        start(start),
        first(start + warp_index() * S::kWarpQueries),
        samples(a.samples + row * a.sample_stride + (a.rank > 1 ? threadIdx.x % 2 : 0)) {
    const half* queries = open(a.query);
    half2 sample[2];
    each_register([&](int m, int i, int token, int column) {
      token = min(token, a.queries - 1);
      query[m][i] =
          *reinterpret_cast<const half2*>(queries + token * a.query.token_stride + column);
      if (!kLowRank) return;
      if (i < 2) sample[i] = split(samples[token * a.rank]);
      half2* both_rows = query[m] + i / 2 * 2;
      if (i % 2) mma_shallow(both_rows, sample, update_of(0, i / 2 * 8 + threadIdx.x % kWarp / 4));
    });
  }

  // Takes keys `begin` to `end` backwards, and around, from where high scores are likeliest: the
  // block's own tokens, or else the last ones.
  __device__ __forceinline__ TileSoftmax<S> attend(int begin, int end) {
    constexpr int kStageBytes = S::kStage * kKeyBytes, kAtOnce = S::kKeyTiles * kTile;
    constexpr int kStride = S::kThreads / kPieces, kOwn = S::kStage / kStride;
    const int lane = threadIdx.x % kWarp, piece = threadIdx.x % kPieces;
    const int own = threadIdx.x / kPieces, column = piece % 2 * 8;
    static_assert(kOwn % 2 == 0, "a thread's pieces are pairs of a tile's rows");
    const Tokens& part = piece < 2 ? a.key : a.value;
    const auto source = kept(reinterpret_cast<std::uintptr_t>(open(part) + column));
    const unsigned token_bytes = part.token_stride * sizeof(half);

    // Register i of a quad's pieces is the 8 columns of product i.
    half2 update[4], next[kOwn][4];
    float next_samples[kOwn];
#pragma unroll
    for (int i = 0; i < 4 * kLowRank; ++i) {
      update[i] = update_of(1 + lane / 16, lane / 8 % 2 * 8 + 2 * i + lane / 4 % 2);
    }
    const auto fetch = [&](int from) {
#pragma unroll
      for (int p = 0; p < kOwn; ++p) {
        const unsigned token = min(from + own + p * kStride, end - 1);
        const uint4 x =
            __ldg(reinterpret_cast<const uint4*>(source + std::uint64_t(token) * token_bytes));
        next[p][0] = from_bits(x.x), next[p][1] = from_bits(x.y);
        next[p][2] = from_bits(x.z), next[p][3] = from_bits(x.w);
        if (kLowRank) next_samples[p] = __ldg(samples + token * a.rank);
      }
    };

    const int stages = ceil_div(end - begin, S::kStage), last = begin + (stages - 1) * S::kStage;
    const int block_end = (start + S::kQueries - 1) / S::kStage * S::kStage;
    int from = a.queries == a.keys ? min(begin + block_end, last) : last;
    fetch(from);

    const int seen_by_all = a.causal ? min(first + 1, end) : end;
    const int seen_by_any = first >= a.queries ? 0
                            : a.causal         ? min(first + S::kWarpQueries, end)
                                               : end;
    const SharedAddress memory = shared_address(shared_memory);
    const SharedAddress keys = kept(memory + piece_offset(lane % 8 + lane / 16 * 8, lane / 8 % 2));
    const SharedAddress values = kept(memory + piece_offset(lane % 16, 2 + lane / 16));
    TileSoftmax<S> softmax;
#pragma unroll 1
    for (int index = 0; index < stages; ++index) {
#pragma unroll
      for (int p = 0; p < kOwn * kLowRank; p += 2) {
        const half2 sample[2] = {split(next_samples[p]), split(next_samples[p + 1])};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          half2 both_rows[2] = {next[p][i], next[p + 1][i]};
          mma_shallow(both_rows, sample, update[i]);
          next[p][i] = both_rows[0], next[p + 1][i] = both_rows[1];
        }
      }
#pragma unroll
      for (int p = 0; p < kOwn; ++p) {
        const int at = index % 2 * kStageBytes + piece_offset(own, piece) + p * kStride * kKeyBytes;
        *reinterpret_cast<uint4*>(shared_memory + at) = {bits(next[p][0]), bits(next[p][1]),
                                                         bits(next[p][2]), bits(next[p][3])};
      }
      const int staged = from;
      from = from > begin ? from - S::kStage : last;
      if (index + 1 < stages) fetch(from);
      __syncthreads();

      int at = index % 2 * kStageBytes;
#pragma unroll 1
      for (int key = staged; key < min(staged + S::kStage, seen_by_any); key += kAtOnce) {
        constexpr int kTileBytes = kTile * kKeyBytes;
        softmax.add(
            query, [&](half2* to, int n) { load_matrices<false>(to, keys + at + n * kTileBytes); },
            [&](half2* to, int n) { load_matrices<true>(to, values + at + n * kTileBytes); },
            [&](auto& scores) {
              if (key + kAtOnce > seen_by_all) [[unlikely]] {
                mask(scores, key, end);
              }
            });
        at += kAtOnce * kKeyBytes;
      }
    }
    return softmax;
  }

  __device__ __forceinline__ void save_far(const TileSoftmax<S>& softmax) const {
    each_result([&](int m, int i, std::int64_t at, int column) {
      pair_at(a.far_mean, at, column) = __float22half2_rn(softmax.mean(m, i));
      if (column == 0) a.far_log_sum[at] = softmax.log_sum(m, i);
    });
  }

  __device__ __forceinline__ void store(const TileSoftmax<S>& softmax) const {
    each_result([&](int m, int i, std::int64_t at, int column) {
      float2 mean = softmax.mean(m, i);
      if (a.far_keys) {
        const float2 far = __half22float2(pair_at(a.far_mean, at, column));
        const float share = __fdividef(1, 1 + exp2f(softmax.log_sum(m, i % 2) - a.far_log_sum[at]));
        mean = {fmaf(share, far.x - mean.x, mean.x), fmaf(share, far.y - mean.y, mean.y)};
      }
      pair_at(a.out, at, column) = __float22half2_rn(mean);
    });
  }

 private:
  __device__ __forceinline__ void mask(typename TileSoftmax<S>::Scores& scores, int key,
                                       int end) const {
    constexpr std::uint32_t kBoth = 0xfc00fc00, kSecond = 0xfc000000;  // -inf
    each_register([&](int m, int i, int token, int column) {
      const int left = (a.causal ? min(token + 1, end) : end) - key - column;
#pragma unroll
      for (int n = 0; n < S::kKeyTiles; ++n) {
        const std::uint32_t hidden = left > n * kTile + 1 ? 0 : left > n * kTile ? kSecond : kBoth;
        scores[m][n][i] = __hadd2(scores[m][n][i], from_bits(hidden));
      }
    });
  }

  // Over the registers of the warp's tiles of queries, with the token and column that each holds.
  template <class Work>
  __device__ __forceinline__ void each_register(Work work) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int m = 0; m < S::kQueryTiles; ++m) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        work(m, i, first + m * kTile + i % 2 * 8 + lane / 4, i / 2 * 8 + lane % 4 * 2);
      }
    }
  }

  // The same over the queries that exist, with their place in a (rows, queries, heads) array.
  template <class Work>
  __device__ __forceinline__ void each_result(Work work) const {
    const std::int64_t origin = row * a.queries * a.heads + head;
    each_register([&](int m, int i, int token, int column) {
      if (token < a.queries) work(m, i, origin + token * a.heads, column);
    });
  }

  __device__ static half2& pair_at(half* array, std::int64_t at, int column) {
    return *reinterpret_cast<half2*>(array + at * kHeadSize + column);
  }
  __device__ const half* open(const Tokens& tokens) const {
    return tokens.data + row * tokens.row_stride + head * kHeadSize;
  }
  // This lane's share of the second operand, for a column of Q, K or V.
  __device__ half2 update_of(int part, int column) const {
    const int r = threadIdx.x % 2;
    const half2 x =
        split(r < a.rank ? a.update[((r * 3 + part) * a.heads + head) * kHeadSize + column] : 0);
    return threadIdx.x % 4 < 2 ? __low2half2(x) : __high2half2(x);
  }

  const Attention& a;
  const std::int64_t row;
  const int head, start, first;  // the block's first query, and the warp's
  const float* const samples;    // this lane's channel
  half2 query[S::kQueryTiles][4];
};

template <class S, bool kLowRank>
__global__ void __launch_bounds__(S::kThreads, S::kBlocks)
    attention_kernel(const __grid_constant__ Attention a) {
  const int blocks = ceil_div(a.queries, S::kQueries), pair = blockIdx.x / blocks;
  const int row = pair / a.heads;
  const Plan plan = a.plans ? a.plans[row] : kWhole;
  if (plan == kSettled) return;
  Block<S, kLowRank> block(a, row, pair % a.heads, blockIdx.x % blocks * S::kQueries);
  const int end = a.causal ? min((int(blockIdx.x % blocks) + 1) * S::kQueries, a.keys) : a.keys;
#pragma unroll 1
  for (bool far = !kLowRank && a.far_keys && plan == kWhole;; far = false) {
    const auto softmax = block.attend(far ? 0 : a.far_keys, far ? a.far_keys : end);
    if (!far) return block.store(softmax);
    block.save_far(softmax);
    __syncthreads();
  }
}

template <class S>
void launch_as(const Attention& a, int rows, Stream stream) {
  launch(a.rank ? attention_kernel<S, true> : attention_kernel<S, false>,
         rows * a.heads * ceil_div(a.queries, S::kQueries), S::kThreads, 2 * S::kStage * kKeyBytes,
         stream, a);
}

}  // namespace

void attend(const Attention& a, int rows, Stream stream) {
  (a.queries > Narrow::kQueries ? launch_as<Wide> : launch_as<Narrow>)(a, rows, stream);
}

}  // namespace gwk::cuda
