// The CUDA kernels' interface. Pointers are device pointers, and arrays are dense and row-major.
// A launch goes to the current device, and throws std::runtime_error if the runtime refuses it.
#pragma once

#include <cstdint>

namespace gwk::cuda {

constexpr int kHeadSize = 16;
constexpr int kTile = 16;          // the side of a tensor-core product
constexpr int kBlockRows = kTile;  // the most waveforms that one block decodes
constexpr int kMaxLayers = 8;      // their descriptions must fit a kernel's 4 kB of parameters
constexpr int kAnchorWindow = 32;

using Stream = std::uintptr_t;

void select_device(int device);

// ---- The frame: see gwkernels/ops/frame.py.

struct Complex {
  double re, im;
};

// A row is aligned by z -> direct z + mirror conj(z), and then divided by `scale`.
struct Frame {
  Complex scale, mirror;
  double direct;
};

// The caller's rows, (rows, length, channels), of which only the last two axes need be dense.
struct Strain {
  void* data;
  std::int64_t row_stride;
  int length;
  bool is_double;
};

struct Framing {
  bool enabled;
  int channels, input_length, patch, trail_length, window;
  double linear_tolerance, null_cross;
  const Complex* anchor;  // (kAnchorWindow)
  Frame* frames;          // (rows)
  std::uint8_t* edge_on;  // (rows)
  float* samples;         // (rows, input_length, channels)
  float* trail;           // (rows, trail_length, channels): the input's last patch, then the result
};

// Fills the frames, `edge_on`, the samples, and the trail up to the end of the known samples.
void enter_frame(const Framing& framing, Strain inspiral, Strain known, int rows, Stream stream);
// Writes the trail after its first patch in the caller's units.
void leave_frame(const Framing& framing, Strain forecast, int rows, Stream stream);

// ---- The decoder. "Stored" numbers are half in mixed precision, and float otherwise.

// Float weights are (inputs, outputs). Half ones are (outputs / 16, inputs / 16, 16, 16): tiles
// whose rows are outputs.
struct Linear {
  const void* weight;
  const float* bias;
  int inputs, outputs;
};

struct Norm {
  const float *weight, *bias;
};

struct Mlp {
  Linear first, middle, last;  // only the edge-on branch has a middle
  Norm norm;
};

struct Layer {
  Linear qkv, self_out, query, cross_out;
  Norm self_norm, cross_norm;
  Mlp branches[2];  // ordinary, edge-on
};

struct Decoder {
  bool mixed;
  int width, heads, hidden, layer_count, branch_count, tokens, memory_tokens;
  int patch_size;  // numbers per token
  float norm_eps;

  // Float maps of a patch, padded to a multiple of 4 inputs. Their bias is a table, with a row
  // per position. `first_qkv` is optional, and stands in for the first layer's `qkv`.
  Linear embedding, first_qkv;
  Layer layers[kMaxLayers];
  const float *head_weight, *head_bias;  // (branches, patch_size, width), (branches, patch_size)

  const std::uint8_t* edge_on;  // (rows)
  float* trail;                 // (rows, tokens + 1, patch_size)
  void* own_cache;              // stored (rows, tokens, layers, 2, heads, 16)

  // For `decode`.
  const void* memory_cache;  // stored (rows, memory_tokens, layers, 2, heads, 16)

  // For `advance`.
  float* residual;        // (rows, width)
  float* query;           // (rows, heads, 16)
  const float* partials;  // (rows, splits, heads, 16): cross-attention over each share of the keys
  const float* log_sums;  // (rows, splits, heads): log2 of those softmaxes' denominators
};

struct Job {
  int rows, rows_per_block;
  int known, steps;  // in tokens
};

// Lets the kernels have their shared memory on the current device. Call it before any capture.
void prepare(const Decoder& decoder);
// Runs every step in one launch.
void decode(const Decoder& decoder, Job job, Stream stream);
// Runs from the end of cross-attention `stage - 1` to the query of cross-attention `stage`, where
// stages count the layers of all steps, from 0 to steps * layers inclusive.
void advance(const Decoder& decoder, Job job, int stage, int splits, Stream stream);

}  // namespace gwk::cuda
