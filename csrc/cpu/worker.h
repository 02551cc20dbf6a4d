// One thread's pass over a group of waveforms: the frame, the encoder and the decoding loop.
//
// Waveforms are encoded one at a time, by blocks of tokens, and then decoded together, so that a
// step reads each weight once for the whole group while the group's caches stay in L2.
//
// A team of threads can share one waveform. It splits the encoder's blocks and the heads of the
// cross-attention, and each member repeats the small rest of a step: one barrier per layer.
#pragma once

#include "cpu/decoder_attention.h"
#include "cpu/encoder_attention.h"
#include "cpu/frame.h"
#include "cpu/threads.h"
#include "cpu/weights.h"

namespace gwk::GWK_ISA {

constexpr int kMaxGroup = 12;
constexpr int kQueryRun = 64;  // tokens that go through attention and feed-forward together

// A model whose encoder spans several blocks has a cache too large to decode in groups.
template <class P>
bool is_long(const Weights<P>& weights) {
  return weights.encoder_tokens > kBlock;
}

template <class P>
class Worker {
 public:
  // What a team's members all read and write.
  struct Shared {
    Shared(const Weights<P>& w, Arena& arena)
        : group(is_long(w) ? 1 : kMaxGroup),
          tokens{arena.take<float>(size_t{1} * w.encoder_tokens * w.config.width), w.config.width},
          blocks(arena.take<HeadBlock<P>>(w.config.heads * ceil_div(w.encoder_tokens, kBlock))),
          memory(take_caches(w, arena, group, w.encoder_tokens)),
          mixed{arena.take<float>(2 * group * w.inner), w.inner} {}

    int group;
    Rows tokens;                 // the encoder's, for one waveform
    HeadBlock<P>* blocks;        // [head][block]
    typename P::Cached* memory;  // [waveform][layer]: the cross-attention's caches
    Rows mixed;                  // [2][waveform]: its output, in turns, so no read meets a write
  };

  Worker(const Weights<P>& w, const Shared& shared, Team team, Arena& arena)
      : w_(w),
        config_(w.config),
        shared_(shared),
        team_(team),
        token_size_(config_.decoder_patch * config_.channels),
        operand_(arena, kBlock,
                 std::max({config_.width, w.inner, config_.feed_forward, token_size_,
                           config_.encoder_patch * config_.channels})),
        inspiral_(arena.take<float>(config_.input_length * config_.channels)),
        scores_(arena.take<float>(Cache<P>::kTogether *
                                  round_up(std::max(w.encoder_tokens, w.decoder_tokens), kLanes))),
        history_(take_caches(w, arena, shared.group, w.decoder_tokens)),
        samples_(take_rows(arena, kMaxGroup, (1 + w.decoder_tokens) * token_size_ + kLanes)),
        tokens_(take_rows(arena, kMaxGroup, config_.width)),
        qkv_(take_rows(arena, kBlock, 3 * w.inner)),
        mixed_(take_rows(arena, kBlock, w.inner)),
        hidden_{take_rows(arena, kBlock, config_.feed_forward),
                take_rows(arena, kBlock, config_.feed_forward)} {}

  // Rows [first, first + count) of a batch whose numbers are T, with count <= shared.group.
  template <class T>
  void run(const Batch& batch, int64_t first, int count) {
    const int channels = config_.channels;
    const auto row = [&](const Strain& strain, int g) {
      return reinterpret_cast<T*>(strain.data + (first + g) * strain.stride);
    };
    for (int g = 0; g < count; ++g) {
      const int given = batch.inspiral.length * channels, all = config_.input_length * channels;
      Frame& frame = frames_[g] =
          Frame::of(config_, w_.anchor.get(), row(batch.inspiral, g), batch.inspiral.length);
      std::fill_n(inspiral_, all - given, 0);
      const bool usable =
          map_samples(frame.remove, row(batch.inspiral, g), given, inspiral_ + all - given) &&
          map_samples(frame.remove, row(batch.known, g), batch.known.length * channels,
                      samples_[g] + token_size_);
      if (!usable) {
        frame.restore.direct = NAN;
        std::fill_n(inspiral_, all, 0);
        std::fill_n(samples_[g], samples_.stride, 0);
      }
      std::copy_n(inspiral_ + all - token_size_, token_size_, samples_[g]);
      encode(g);
      if (team_.rank == 0) pool(batch.pooled + (first + g) * config_.width, usable);
    }
    const int patch = config_.decoder_patch;
    for (int step = 0; step * patch < batch.forecast.length; ++step) {
      decode(count, step, /*known=*/step * patch < batch.known.length);
    }
    for (int g = 0; g < count && team_.rank == 0; ++g) {
      map_samples(frames_[g].restore, samples_[g] + token_size_, batch.forecast.length * channels,
                  row(batch.forecast, g));
    }
  }

 private:
  using Layer = typename Weights<P>::Layer;

  static Rows take_rows(Arena& arena, int rows, int columns) {
    return {arena.take<float>(size_t{1} * rows * columns), columns};
  }
  static typename P::Cached* take_caches(const Weights<P>& w, Arena& arena, int group, int tokens) {
    return arena.take<typename P::Cached>(group * w.config.decoder_layers *
                                          Cache<P>::size(w.config.heads, tokens));
  }
  Cache<P> cache(typename P::Cached* caches, int tokens, int g, int layer) const {
    const size_t index = g * config_.decoder_layers + layer;
    return {caches + index * Cache<P>::size(config_.heads, tokens), config_.heads, tokens};
  }
  Cache<P> memory(int g, int layer) const {
    return cache(shared_.memory, w_.encoder_tokens, g, layer);
  }
  Cache<P> history(int g, int layer) const { return cache(history_, w_.decoder_tokens, g, layer); }
  int branch(int g) const { return config_.edge_on_branch && frames_[g].edge_on; }

  void apply(const Linear<P>& linear, Rows in, int rows, Rows out, Epilogue epilogue = {}) {
    linear(operand_.assign(in, rows, linear.inputs()), out, epilogue);
  }

  void add_and_norm(const Linear<P>& linear, const Norm& norm, Rows in, int rows, Rows tokens) {
    apply(linear, in, rows, tokens, {.addend = tokens});
    norm(tokens, rows);
  }

  void feed_forward(const typename Weights<P>::Mlp& mlp, Rows tokens, int rows) {
    Rows in = tokens;
    for (size_t i = 0; i + 1 < mlp.linears.size(); in = hidden_[i++]) {
      apply(mlp.linears[i], in, rows, hidden_[i], {.relu = true});
    }
    add_and_norm(mlp.linears.back(), mlp.norm, in, rows, tokens);
  }

  // Q, K and V for layer `index` into qkv_. The first layer also embeds `samples` into `tokens`:
  // row r is at position + r * advance.
  void project(const typename Weights<P>::Stack& stack, int index, Rows samples, int position,
               int advance, Rows tokens, int rows) {
    const auto table = [&](const auto& embedding) {
      return Epilogue{.addend = {embedding.rows(position).data, advance * embedding.outputs}};
    };
    if (index == 0) {
      apply(stack.embedding.linear, samples, rows, tokens, table(stack.embedding));
      if (stack.qkv) return stack.qkv->linear(operand_, qkv_, table(*stack.qkv));
    }
    apply(stack.layers[index].self.in, tokens, rows, qkv_);
  }

  // From inspiral_ to shared_.tokens and waveform g's cross-attention caches.
  void encode(int g) {
    const int total = w_.encoder_tokens, blocks = ceil_div(total, kBlock), inner = w_.inner;
    const Rows samples = {inspiral_, config_.encoder_patch * config_.channels};
    const auto each_run = [&](int length, auto work) {
      for (int first = team_.rank * length; first < total; first += team_.size * length) {
        work(first, std::min(length, total - first), shared_.tokens.from(first));
      }
      team_.barrier();
    };
    for (int index = 0; index < config_.encoder_layers; ++index) {
      const Layer& layer = w_.encoder.layers[index];
      each_run(kBlock, [&](int first, int rows, Rows tokens) {
        project(w_.encoder, index, samples.from(first), first, 1, tokens, rows);
        std::fill(qkv_[rows], qkv_[round_up(rows, kQueries)], 0);
        for (int head = 0; head < config_.heads; ++head) {
          const auto part = [&](int i) {
            return Rows{qkv_.data + i * inner + head * kHeadSize, qkv_.stride};
          };
          shared_.blocks[head * blocks + first / kBlock].assign(part(0), part(1), part(2), rows);
        }
      });
      each_run(kQueryRun, [&](int first, int rows, Rows tokens) {
        for (int head = 0; head < config_.heads; ++head) {
          attend(shared_.blocks + head * blocks, total, first, rows,
                 {mixed_.data + head * kHeadSize, inner});
        }
        add_and_norm(layer.self.out, layer.self.norm, mixed_, rows, tokens);
        feed_forward(layer.branches[branch(g)], tokens, rows);
        if (index + 1 < config_.encoder_layers) return;
        operand_.assign(tokens, rows, config_.width);
        for (int reader = 0; reader < config_.decoder_layers; ++reader) {
          w_.decoder.layers[reader].cross_kv(operand_, qkv_);
          memory(g, reader).fill(first, rows, qkv_);
        }
      });
    }
  }

  void pool(float* out, bool usable) const {
    const int total = w_.encoder_tokens, width = config_.width;
    const Rows tokens = shared_.tokens;
    const float share = usable ? 1.0f / total : NAN;
    std::fill_n(out, width, 0);
    for (int first = 0; first < total; first += kBlock) {
      for (int c = 0; c < width; c += kLanes) {
        Floats sum = {};
        for (int r = first; r < std::min(total, first + kBlock); ++r) sum += load(tokens[r] + c);
        store(out + c, load(out + c) + sum * share);
      }
    }
  }

  // Reads token `step` of each row of samples_ and, unless it is known, writes the next.
  void decode(int count, int step, bool known) {
    const auto each_branch = [&](auto work) {
      for (int first = 0, last = 1; first < count; first = last++) {
        while (last < count && branch(last) == branch(first)) ++last;
        work(branch(first), first, last - first);
      }
    };
    const Rows samples = {samples_.data + step * token_size_, samples_.stride};
    for (int index = 0; index < config_.decoder_layers; ++index) {
      const Layer& layer = w_.decoder.layers[index];
      project(w_.decoder, index, samples, step, 0, tokens_, count);
      for (int g = 0; g < count; ++g) history(g, index).append(step, qkv_[g] + w_.inner);
      if (known && index + 1 == config_.decoder_layers) return;
      for (int g = 0; g < count; ++g) {
        history(g, index).attend(0, config_.heads, step + 1, qkv_[g], scores_, mixed_[g]);
      }
      add_and_norm(layer.self.out, layer.self.norm, mixed_, count, tokens_);
      apply(layer.cross.in, tokens_, count, qkv_);
      add_and_norm(layer.cross.out, layer.cross.norm, cross_attend(index, count), count, tokens_);
      each_branch([&](int branch, int first, int rows) {
        feed_forward(layer.branches[branch], tokens_.from(first), rows);
      });
    }
    each_branch([&](int branch, int first, int rows) {
      apply(w_.heads[branch], tokens_.from(first), rows,
            {samples[first] + token_size_, samples.stride});
    });
  }

  // From the queries in qkv_.
  Rows cross_attend(int index, int count) {
    turn_ ^= 1;
    const Rows out = shared_.mixed.from(turn_ * shared_.group);
    const int first = config_.heads * team_.rank / team_.size;
    const int heads = config_.heads * (team_.rank + 1) / team_.size - first;
    for (int g = 0; g < count; ++g) {
      memory(g, index).attend(first, heads, w_.encoder_tokens, qkv_[g], scores_, out[g], turn_);
    }
    team_.barrier();
    return out;
  }

  const Weights<P>& w_;
  const Config& config_;
  Shared shared_;
  Team team_;
  int token_size_, turn_ = 0;
  Frame frames_[kMaxGroup];
  Operand<P> operand_;
  float *inspiral_, *scores_;
  typename P::Cached* history_;  // [waveform][layer]: the self-attention's caches
  Rows samples_;                 // [waveform]: the input's last token, then the forecast
  Rows tokens_, qkv_, mixed_, hidden_[2];
};

}  // namespace gwk::GWK_ISA
