// Bindings of the CUDA kernels. Buffers are checked once, when an object is made, so that a launch
// inside a graph capture passes only numbers.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/kernels.h"

#ifndef GWK_DEVICE  // the tests run the kernels on the host
#define GWK_DEVICE cuda
#endif

namespace nb = nanobind;
using namespace nb::literals;
using namespace gwk::cuda;

namespace {

using Array = nb::ndarray<nb::device::GWK_DEVICE>;
using Dtype = nb::dlpack::dtype;
using Shape = std::vector<std::int64_t>;

constexpr Dtype kHalf{std::uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
constexpr std::uintptr_t kAlignment = 32;  // of a tensor-core load

void require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

bool dense_from(const Array& array, std::size_t first_axis) {
  std::int64_t stride = 1;
  for (std::size_t axis = array.ndim(); axis-- > first_axis; stride *= array.shape(axis)) {
    if (array.shape(axis) > 1 && array.stride(axis) != stride) return array.size() == 0;
  }
  return true;
}

// Named arrays on one device. Those that are handed out stay alive as long as this does.
class Arrays {
 public:
  explicit Arrays(nb::dict named) : named_(std::move(named)) {}

  bool has(const std::string& name) const { return named_.contains(name.c_str()); }
  int length(const std::string& name) const { return find(name).shape(0); }
  int device() const { return held_.front().device_id(); }

  void* get(const std::string& name, Dtype dtype, const Shape& shape) {
    const Array& array = held_.emplace_back(find(name));
    std::string expected;
    for (const auto size : shape) expected += (expected.empty() ? "" : ", ") + std::to_string(size);
    require(Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()) == shape,
            name + " must have shape (" + expected + ")");
    require(array.dtype() == dtype, name + " has the wrong dtype");
    require(array.device_id() == device(), name + " is on another device");
    require(dense_from(array, 0) && std::uintptr_t(array.data()) % kAlignment == 0,
            name + " must be contiguous and aligned");
    return array.data();
  }

  template <class T = float>
  T* get(const std::string& name, const Shape& shape) {
    return static_cast<T*>(get(name, nb::dtype<T>(), shape));
  }

 private:
  Array find(const std::string& name) const {
    Array array;
    require(has(name) && nb::try_cast(named_[name.c_str()], array, false) && array.ndim() > 0,
            name + " must be an array on the GPU");
    return array;
  }

  nb::dict named_;
  std::vector<Array> held_;
};

int field(nb::handle config, const char* name) { return nb::cast<int>(config.attr(name)); }

class BoundFraming {
 public:
  BoundFraming(nb::handle config, nb::dict arrays, int window, double linear_tolerance,
               double null_cross)
      : arrays_(std::move(arrays)), capacity_(arrays_.length("trail")) {
    f_.enabled = nb::cast<bool>(config.attr("frame"));
    f_.channels = field(config, "channels");
    f_.input_length = field(config, "input_length");
    f_.patch = field(config, "decoder_patch");
    f_.trail_length = (field(config, "decoder_tokens") + 1) * f_.patch;
    f_.window = window;
    f_.linear_tolerance = linear_tolerance;
    f_.null_cross = null_cross;
    require(window >= kAnchorWindow, "the window must hold the anchor");
    f_.anchor = reinterpret_cast<Complex*>(arrays_.get<double>("anchor", {kAnchorWindow, 2}));
    f_.frames = reinterpret_cast<Frame*>(
        arrays_.get<double>("frames", {capacity_, sizeof(Frame) / sizeof(double)}));
    f_.edge_on = arrays_.get<std::uint8_t>("edge_on", {capacity_});
    f_.samples = arrays_.get("samples", {capacity_, f_.input_length, f_.channels});
    f_.trail = arrays_.get("trail", {capacity_, f_.trail_length, f_.channels});
  }

  void enter(const Array& inspiral, const Array& known, Stream stream) const {
    const Strain input =
        strain("inspiral", inspiral, std::max(f_.window, f_.patch), f_.input_length);
    const Strain given = strain("known", known, 0, f_.trail_length - f_.patch);
    require(known.shape(0) == inspiral.shape(0) && known.dtype() == inspiral.dtype(),
            "known must have the rows and the dtype of inspiral");
    select_device(arrays_.device());
    enter_frame(f_, input, given, inspiral.shape(0), stream);
  }

  void leave(const Array& forecast, Stream stream) const {
    const Strain result = strain("forecast", forecast, 1, f_.trail_length - f_.patch);
    select_device(arrays_.device());
    leave_frame(f_, result, forecast.shape(0), stream);
  }

 private:
  Strain strain(const std::string& name, const Array& array, int shortest, int longest) const {
    const auto within = [&](int axis, std::size_t low, std::size_t high) {
      return low <= array.shape(axis) && array.shape(axis) <= high;
    };
    require(array.ndim() == 3 && within(0, 1, capacity_) && within(1, shortest, longest) &&
                within(2, f_.channels, f_.channels),
            name + " must have shape (1 to " + std::to_string(capacity_) + ", " +
                std::to_string(shortest) + " to " + std::to_string(longest) + ", " +
                std::to_string(f_.channels) + ")");
    const bool is_double = array.dtype() == nb::dtype<double>();
    require(is_double || array.dtype() == nb::dtype<float>(), name + " must be float32 or float64");
    require(dense_from(array, 1), name + " must have contiguous rows");
    require(array.device_id() == arrays_.device(), name + " is on another device");
    return {array.data(), array.stride(0), int(array.shape(1)), is_double};
  }

  Arrays arrays_;
  int capacity_;
  Framing f_{};
};

class BoundDecoder {
 public:
  BoundDecoder(nb::handle config, nb::dict arrays, bool mixed, float norm_eps)
      : arrays_(std::move(arrays)), capacity_(arrays_.length("trail")) {
    d_.mixed = mixed;
    d_.width = field(config, "width");
    d_.heads = field(config, "heads");
    d_.hidden = field(config, "feed_forward");
    d_.layer_count = field(config, "decoder_layers");
    d_.branch_count = 1 + nb::cast<bool>(config.attr("edge_on_branch"));
    d_.tokens = field(config, "decoder_tokens");
    d_.memory_tokens = field(config, "encoder_tokens");
    d_.patch_size = field(config, "decoder_patch") * field(config, "channels");
    d_.norm_eps = norm_eps;
    require(d_.layer_count <= kMaxLayers, "decoder_layers is too large");
    bind_weights();
    bind_buffers(field(config, "decoder_patch"), field(config, "channels"));
    select_device(arrays_.device());
    prepare(d_);
  }

  void decode(int rows, int rows_per_block, int known, int steps, Stream stream) const {
    require(d_.memory_cache, "decode needs memory_cache");
    gwk::cuda::decode(d_, start(rows, rows_per_block, known, steps), stream);
  }

  void advance(int rows, int rows_per_block, int known, int steps, int stage, int splits,
               Stream stream) const {
    require(splits > 0 && std::int64_t(rows) * splits <= shares_, "too many splits for partials");
    require(0 <= stage && stage <= steps * d_.layer_count, "no such stage");
    gwk::cuda::advance(d_, start(rows, rows_per_block, known, steps), stage, splits, stream);
  }

 private:
  Job start(int rows, int rows_per_block, int known, int steps) const {
    require(0 < rows && rows <= capacity_, "rows must fit the buffers");
    require(0 < rows_per_block && rows_per_block <= kBlockRows, "rows_per_block must fit a tile");
    require(0 <= known && known < steps && steps <= d_.tokens, "steps must fit the horizon");
    select_device(arrays_.device());
    return {rows, rows_per_block, known, steps};
  }

  void bind_weights() {
    const int width = d_.width, inner = d_.heads * kHeadSize, hidden = d_.hidden;
    d_.embedding = patch_map("decoder_embedding", width);
    if (arrays_.has("decoder_qkv.weight")) d_.first_qkv = patch_map("decoder_qkv", 3 * inner);
    for (int i = 0; i < d_.layer_count; ++i) {
      const std::string name = "decoder." + std::to_string(i);
      Layer& layer = d_.layers[i];
      layer.qkv = linear(name + ".self_attention.qkv", width, 3 * inner);
      layer.self_out = linear(name + ".self_attention.out", inner, width);
      layer.self_norm = norm(name + ".self_attention.norm");
      layer.query = linear(name + ".cross_attention.query", width, inner);
      layer.cross_out = linear(name + ".cross_attention.out", inner, width);
      layer.cross_norm = norm(name + ".cross_attention.norm");
      for (int branch = 0; branch < d_.branch_count; ++branch) {
        const std::string part = name + ".feed_forward." + (branch ? "edge_on" : "ordinary");
        Mlp& mlp = layer.branches[branch];
        mlp.first = linear(part + ".linears.0", width, hidden);
        if (branch) mlp.middle = linear(part + ".linears.1", hidden, hidden);
        mlp.last = linear(part + ".linears." + std::to_string(1 + branch), hidden, width);
        mlp.norm = norm(part + ".norm");
      }
    }
    d_.head_weight = arrays_.get("head.weight", {d_.branch_count, d_.patch_size, width});
    d_.head_bias = arrays_.get("head.bias", {d_.branch_count, d_.patch_size});
  }

  void bind_buffers(int patch, int channels) {
    const int inner = d_.heads * kHeadSize;
    const auto cache = [&](const char* name, int tokens) {
      require(std::int64_t(kBlockRows) * tokens * d_.layer_count * 2 * inner <= INT32_MAX,
              std::string(name) + " has too many tokens");
      return arrays_.get(name, d_.mixed ? kHalf : nb::dtype<float>(),
                         {capacity_, tokens, d_.layer_count * 2 * inner});
    };
    d_.edge_on = arrays_.get<std::uint8_t>("edge_on", {capacity_});
    d_.trail = arrays_.get("trail", {capacity_, (d_.tokens + 1) * patch, channels});
    d_.own_cache = cache("own_cache", d_.tokens);
    if (arrays_.has("memory_cache")) {
      d_.memory_cache = cache("memory_cache", d_.memory_tokens);
      return;
    }
    shares_ = arrays_.length("partials");
    d_.residual = arrays_.get("residual", {capacity_, d_.width});
    d_.query = arrays_.get("query", {capacity_, inner});
    d_.partials = arrays_.get("partials", {shares_, inner});
    d_.log_sums = arrays_.get("log_sums", {shares_, d_.heads});
  }

  Linear linear(const std::string& name, int inputs, int outputs) {
    const void* weight = d_.mixed ? arrays_.get(name + ".weight", kHalf,
                                                {outputs / kTile, inputs / kTile, kTile, kTile})
                                  : arrays_.get(name + ".weight", {inputs, outputs});
    return {weight, arrays_.get(name + ".bias", {outputs}), inputs, outputs};
  }

  Linear patch_map(const std::string& name, int outputs) {
    const int inputs = (d_.patch_size + 3) / 4 * 4;
    return {arrays_.get(name + ".weight", {inputs, outputs}),
            arrays_.get(name + ".table", {d_.tokens, outputs}), inputs, outputs};
  }

  Norm norm(const std::string& name) {
    return {arrays_.get(name + ".weight", {d_.width}), arrays_.get(name + ".bias", {d_.width})};
  }

  Arrays arrays_;
  int capacity_, shares_ = 0;
  Decoder d_{};
};

}  // namespace

NB_MODULE(_gwkernels_cuda, m) {
  m.attr("version") = GWK_VERSION;
  m.attr("digest") = GWK_DIGEST;
  m.attr("BLOCK_ROWS") = kBlockRows;
  m.attr("MAX_LAYERS") = kMaxLayers;
  m.attr("FRAME_SIZE") = sizeof(Frame) / sizeof(double);

  nb::class_<BoundFraming>(m, "Framing")
      .def(nb::init<nb::handle, nb::dict, int, double, double>(), "config"_a, "arrays"_a,
           "window"_a, "linear_tolerance"_a, "null_cross"_a)
      .def("enter", &BoundFraming::enter, "inspiral"_a.noconvert(), "known"_a.noconvert(),
           "stream"_a)
      .def("leave", &BoundFraming::leave, "forecast"_a.noconvert(), "stream"_a);

  nb::class_<BoundDecoder>(m, "Decoder")
      .def(nb::init<nb::handle, nb::dict, bool, float>(), "config"_a, "arrays"_a, "mixed"_a,
           "norm_eps"_a)
      .def("decode", &BoundDecoder::decode, "rows"_a, "rows_per_block"_a, "known"_a, "steps"_a,
           "stream"_a)
      .def("advance", &BoundDecoder::advance, "rows"_a, "rows_per_block"_a, "known"_a, "steps"_a,
           "stage"_a, "splits"_a, "stream"_a);
}
