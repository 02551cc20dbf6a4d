// The decoder: embedding, causal self-attention on a growing cache, cross-attention, feed-forward,
// and the head, whose output is the next step's input.
//
// A block takes up to 16 waveforms, which are the rows of every matrix product. Their activations
// stay in shared memory, the residual stream in float32. Blocks never talk to each other.
//
// One launch runs all steps. A small batch is bound by the latency of L2, a dozen times a layer,
// and a large one by reading the caches.
#include <algorithm>
#include <type_traits>
#include <utility>

#include "linear.cuh"
#include "softmax.cuh"

namespace gwk::cuda {

extern __shared__ __align__(128) unsigned char shared_memory[];

namespace {

constexpr int kSkew = 8;  // added to each pitch, so that rows start in different banks
constexpr int kNormLanes = 16;
constexpr int kHeadLanes = 4;
static_assert(kBlockRows * kNormLanes <= kThreads);

// Where a block's matrices lie in shared memory, in bytes. Each has kBlockRows rows.
struct Layout {
  int float_pitch, operand_pitch, patch_pitch;
  int residual, query, patch, normed, hidden, spare, staging, bytes;
};

template <class T>
Layout lay_out(const Decoder& d) {
  const int widest = std::max(d.width, d.heads * kHeadSize);
  Layout l{widest + kSkew, std::max(widest, d.hidden) + kSkew, d.embedding.inputs};
  const auto take = [&l](int row_bytes) {
    return std::exchange(l.bytes, l.bytes + kBlockRows * row_bytes);
  };
  l.residual = take(l.float_pitch * sizeof(float));
  l.query = take(l.float_pitch * sizeof(float));
  l.patch = take(l.patch_pitch * sizeof(float));
  l.normed = take(l.operand_pitch * sizeof(T));
  l.hidden = take(l.operand_pitch * sizeof(T));
  l.spare = take(d.branch_count == 2 ? l.operand_pitch * sizeof(T) : 0);
  l.staging = take(std::is_same_v<T, half> ? kWarps * kTile * sizeof(float) : 0);
  return l;
}

// T is the stored type. Every method is called by the whole block, and ends with a barrier.
template <class T>
class Block {
 public:
  __device__ Block(const Decoder& decoder, const Layout& layout, const Job& job, int most_rows)
      : d(decoder),
        l(layout),
        job(job),
        first_row(blockIdx.x * most_rows),
        rows(min(most_rows, job.rows - first_row)) {
    if (d.branch_count == 1) return;
#pragma unroll 1
    for (int row = 0; row < rows; ++row) edge_on |= unsigned(d.edge_on[global(row)] != 0) << row;
  }

  // The last layer ends with the next patch.
  __device__ __forceinline__ void run_layer(int step, int index) {
    const Layer& layer = d.layers[index];
    const auto to_attention = [&](int row, int column, float x) {
      if (column < inner()) {
        query()[row][column] = x;
      } else {
        cached(own_cache(), d.tokens, row, step, index)[column - inner()] = T(x);
      }
    };
    if (index == 0) embed(step);
    if (index == 0 && d.first_qkv.weight) {
      linear(patch(), at_position(d.first_qkv, step), to_attention);
    } else {
      linear(normed(), layer.qkv, to_attention);
    }
    attend(own_cache(), d.tokens, step + 1, index);
    project_and_norm(layer.self_out, layer.self_norm);
    linear(normed(), layer.query, [&](int row, int column, float x) { query()[row][column] = x; });
    attend(static_cast<const T*>(d.memory_cache), d.memory_tokens, d.memory_tokens, index);
    project_and_norm(layer.cross_out, layer.cross_norm);
    feed_forward(layer);
    if (index == d.layer_count - 1 && step >= job.known) predict(step);
  }

 private:
  __device__ __forceinline__ void embed(int step) {
    each(l.patch_pitch,
         [&](int row, int i) { patch()[row][i] = i < d.patch_size ? trail(row, step)[i] : 0.0f; });
    __syncthreads();
    linear(patch(), at_position(d.embedding, step), [&](int row, int column, float x) {
      residual()[row][column] = x;
      normed()[row][column] = T(x);
    });
  }

  // Over a cache's first `count` tokens, into `hidden`. The fewer the rows, the more lanes share
  // one head's softmax.
  __device__ __forceinline__ void attend(const T* cache, int capacity, int count, int index) {
    const int pairs = rows * d.heads;
    int lanes = kWarp;
    while (lanes > 1 && (lanes * pairs > kThreads || lanes >= 2 * count)) lanes /= 2;
    in_groups(pairs, lanes, [&](int pair, int lane, bool writes) {
      const int row = pair / d.heads, head = pair % d.heads;
      Softmax softmax;
#pragma unroll 1
      for (int token = lane; token < count; token += lanes) {
        const T* entry = cached(cache, capacity, row, token, index) + head * kHeadSize;
        const Head<T> key = load_head(entry), value = load_head(entry + inner());
        softmax.add(dot(load_head(query()[row] + head * kHeadSize), key), value);
      }
      softmax.merge(lanes);
      if (writes) softmax.store(hidden()[row] + head * kHeadSize);
    });
  }

  __device__ __forceinline__ void project_and_norm(const Linear& out, const Norm& norm) {
    linear(hidden(), out, [&](int row, int column, float x) { residual()[row][column] += x; });
    normalize(norm, norm);
  }

  // A branch runs if any of the block's rows takes it, and adds to those rows only.
  __device__ __forceinline__ void feed_forward(const Layer& layer) {
    const auto relu_into = [](Matrix<T> to) {
      return [to](int row, int column, float x) { to[row][column] = T(fmaxf(x, 0.0f)); };
    };
#pragma unroll 1
    for (int branch = 0; branch < d.branch_count; ++branch) {
      const unsigned takers = branch ? edge_on : ~edge_on & ((1u << rows) - 1);
      if (!takers) continue;
      const Mlp& mlp = layer.branches[branch];
      linear(normed(), mlp.first, relu_into(branch ? spare() : hidden()));
      if (branch) linear(spare(), mlp.middle, relu_into(hidden()));
      linear(hidden(), mlp.last, [&](int row, int column, float x) {
        if (takers >> row & 1) residual()[row][column] += x;
      });
    }
    normalize(layer.branches[0].norm, layer.branches[1].norm);
  }

  // Normalizes `residual` in place, with a copy in `normed`.
  __device__ __forceinline__ void normalize(const Norm& ordinary, const Norm& special) {
    const int row = threadIdx.x / kNormLanes, lane = threadIdx.x % kNormLanes;
    if (warp_start() / kNormLanes < rows) {
      const int width = row < rows ? d.width : 0;
      const Norm& norm = edge_on >> row & 1 ? special : ordinary;
      const float* __restrict__ weight = norm.weight, * __restrict__ bias = norm.bias;
      float* x = residual()[row];
      float sum = 0, squares = 0;
      for (int i = lane; i < width; i += kNormLanes) sum += x[i];
      const float mean = group_sum(sum, kNormLanes) / d.width;
      for (int i = lane; i < width; i += kNormLanes) squares += (x[i] - mean) * (x[i] - mean);
      const float scale = rsqrtf(group_sum(squares, kNormLanes) / d.width + d.norm_eps);
      for (int i = lane; i < width; i += kNormLanes) {
        x[i] = (x[i] - mean) * scale * weight[i] + bias[i];
        normed()[row][i] = T(x[i]);
      }
    }
    __syncthreads();
  }

  // The head, in float32 in either precision.
  __device__ __forceinline__ void predict(int step) {
    in_groups(rows * d.patch_size, kHeadLanes, [&](int item, int lane, bool writes) {
      const int row = item / d.patch_size, output = item % d.patch_size;
      const int filter = (edge_on >> row & 1) * d.patch_size + output;
      const float bias = d.head_bias[filter];
      float sum = 0;
      for (int i = 4 * lane; i < d.width; i += 4 * kHeadLanes) {
        sum = dot(load4(residual()[row] + i), load4(d.head_weight + filter * d.width + i), sum);
      }
      sum = group_sum(sum, kHeadLanes);
      if (writes) trail(row, step + 1)[output] = sum + bias;
    });
  }

  template <class Operand, class Emit>
  __device__ __forceinline__ void linear(Matrix<Operand> in, const Linear& layer, Emit emit) {
    multiply(in, rows, layer, shared<float>(l.staging), emit);
    __syncthreads();
  }

  // Gives each item a group of lanes. Spare groups of a busy warp repeat the last item, so that
  // they can take part in shuffles; one lane per item is told to write.
  template <class Work>
  __device__ __forceinline__ void in_groups(int items, int lanes, Work work) {
    const int lane = threadIdx.x % lanes;
    for (int first = 0; first + warp_start() / lanes < items; first += kThreads / lanes) {
      const int item = first + threadIdx.x / lanes;
      work(min(item, items - 1), lane, lane == 0 && item < items);
    }
    __syncthreads();
  }

  // The one loop with no barrier.
  template <class Work>
  __device__ void each(int columns, Work work) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < rows * columns; i += kThreads) work(i / columns, i % columns);
  }

  __device__ static int warp_start() { return threadIdx.x / kWarp * kWarp; }
  __device__ static Linear at_position(const Linear& map, int step) {
    return {map.weight, map.bias + step * map.outputs, map.inputs, map.outputs};
  }
  __device__ int inner() const { return d.heads * kHeadSize; }
  __device__ std::int64_t global(int row) const { return first_row + row; }
  __device__ T* own_cache() const { return static_cast<T*>(d.own_cache); }
  __device__ float* trail(int row, int token) const {
    return d.trail + (global(row) * (d.tokens + 1) + token) * d.patch_size;
  }
  // A token's keys, which its values follow. Only the offset of the block is 64-bit.
  template <class Stored>
  __device__ Stored* cached(Stored* cache, int capacity, int row, int token, int index) const {
    const int entry = 2 * inner(), pitch = d.layer_count * entry;
    return cache + global(0) * capacity * pitch +
           ((row * capacity + token) * pitch + index * entry);
  }

  template <class U>
  __device__ static U* shared(int offset) {
    return reinterpret_cast<U*>(shared_memory + offset);
  }
  __device__ Matrix<float> residual() const { return {shared<float>(l.residual), l.float_pitch}; }
  __device__ Matrix<float> query() const { return {shared<float>(l.query), l.float_pitch}; }
  __device__ Matrix<float> patch() const { return {shared<float>(l.patch), l.patch_pitch}; }
  __device__ Matrix<T> normed() const { return {shared<T>(l.normed), l.operand_pitch}; }
  __device__ Matrix<T> hidden() const { return {shared<T>(l.hidden), l.operand_pitch}; }
  __device__ Matrix<T> spare() const { return {shared<T>(l.spare), l.operand_pitch}; }

  const Decoder& d;
  const Layout& l;
  const Job& job;
  const int first_row, rows;
  unsigned edge_on = 0;  // a bit per row
};

// Per thread. In half precision two blocks share an SM, to hide each other's latency.
template <class T>
constexpr int kRegisters = std::is_same_v<T, half> ? 80 : 128;

template <class T>
__global__ void __maxnreg__(kRegisters<T>)
    decode_kernel(const __grid_constant__ Decoder d, const __grid_constant__ Layout layout,
                  const __grid_constant__ Job job, const int rows_per_block) {
  if (d.plans && d.plans[blockIdx.x] == kSettled) return;
  Block<T> block(d, layout, job, rows_per_block);
  for (int step = 0; step < job.steps; ++step) {
    for (int layer = 0; layer < d.layer_count; ++layer) block.run_layer(step, layer);
  }
}

Layout layout_of(const Decoder& d) { return d.mixed ? lay_out<half>(d) : lay_out<float>(d); }
auto kernel_of(const Decoder& d) { return d.mixed ? decode_kernel<half> : decode_kernel<float>; }

}  // namespace

void prepare(const Decoder& d) { opt_in(kernel_of(d), layout_of(d).bytes); }

void decode(const Decoder& d, Job job, int rows_per_block, Stream stream) {
  const Layout layout = layout_of(d);
  launch(kernel_of(d), ceil_div(job.rows, rows_per_block), kThreads, layout.bytes, stream, d,
         layout, job, rows_per_block);
}

}  // namespace gwk::cuda
