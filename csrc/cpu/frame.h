// The frame of gwkernels/ops/frame.py. Mirroring, projecting onto a line, rotating and scaling are
// together one real 2 x 2 map of each sample, measured and applied in double precision.
#pragma once

#include <algorithm>
#include <cmath>
#include <complex>

#include "cpu/engine.h"
#include "cpu/simd.h"

namespace gwk::GWK_ISA {

using Complex = std::complex<double>;
constexpr int kDoubleLanes = kLanes / 2;

// z -> direct z + mirror conj(z). With real coefficients and no mirror it also scales real samples.
struct SampleMap {
  Complex direct, mirror;

  Complex operator()(Complex z) const { return direct * z + mirror * std::conj(z); }
  SampleMap scaled_after(Complex c) const { return {c * direct, c * mirror}; }
  SampleMap scaled_before(Complex c) const { return {direct * c, mirror * std::conj(c)}; }
};

// Reads up to kDoubleLanes numbers, with zeros after the `count` that are there.
template <class T>
GWK_INLINE Doubles load_doubles(const T* from, int count) {
  Doubles v = {};
  if (count >= kDoubleLanes) {
    typedef T Stored __attribute__((vector_size(kDoubleLanes * sizeof(T))));
    return __builtin_convertvector(load<Stored>(from), Doubles);
  }
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}

// The sums of the even and of the odd lanes.
GWK_INLINE Complex sum_pairs(Doubles v) {
  Complex sum;
  for (int i = 0; i < kDoubleLanes; i += 2) sum += Complex(v[i], v[i + 1]);
  return sum;
}

// Maps `count` numbers, and returns whether the squares of the results are finite in float32.
template <class From, class To>
bool map_samples(SampleMap map, const From* from, int count, To* to) {
  const Complex one = map(1), i = map({0, 1});
  Doubles same, other, squares = {};
  for (int lane = 0; lane < kDoubleLanes; ++lane) {
    same[lane] = lane % 2 ? i.imag() : one.real();
    other[lane] = lane % 2 ? one.imag() : i.real();
  }
  const auto apply = [&](int first, int valid) GWK_LAMBDA {
    const Doubles in = load_doubles(from + first, valid), out = in * same + flip<1>(in) * other;
    squares += out * out;
    typedef To Stored __attribute__((vector_size(kDoubleLanes * sizeof(To))));
    const Stored stored = __builtin_convertvector(out, Stored);
    std::memcpy(to + first, &stored, valid * sizeof(To));
  };
  int first = 0;
  for (; first + kDoubleLanes <= count; first += kDoubleLanes) apply(first, kDoubleLanes);
  if (first < count) apply(first, count - first);
  constexpr double kLargest = 1e30;
  return sum_pairs(squares).real() + sum_pairs(squares).imag() < kLargest;
}

struct Frame {
  SampleMap remove = {1, 0}, restore = {1, 0};
  bool edge_on = false;

  // `anchor` holds the anchor's complex weights. The maps are NaN for a silent row.
  template <class T>
  static Frame of(const Config& config, const float* anchor, const T* row, int length) {
    const int channels = config.channels;
    if (!config.frame) {
      bool null_cross = true;
      for (int i = 1; i <= length; ++i)
        null_cross &= std::abs(row[i * channels - 1]) <= config.null_cross;
      return {.edge_on = null_cross};
    }
    const int count = config.frame_window * channels;
    const T* const tail = row + length * channels - count;

    Doubles largest = {};
    for (int i = 0; i < count; i += kDoubleLanes) {
      const Doubles v = load_doubles(tail + i, count - i), size = v < 0 ? -v : v;
      largest = size > largest ? size : largest;
    }
    double size = 0;
    for (int lane = 0; lane < kDoubleLanes; ++lane) size = std::max(size, largest[lane]);
    const double unit = 1 / size;

    Doubles squares = {}, products = {}, turns = {};
    for (int i = 0; i < count; i += kDoubleLanes) {
      const Doubles v = load_doubles(tail + i, count - i) * unit;
      squares += v * v;
      products += v * flip<1>(v);
      turns += v * flip<1>(load_doubles(tail + i + 2, count - i - 2) * unit);
    }
    const double real = sum_pairs(squares).real(), imaginary = sum_pairs(squares).imag();
    const double power = real + imaginary;
    const Complex square(real - imaginary, 2 * sum_pairs(products).real());

    SampleMap align = {1, 0};
    const double square_size = std::sqrt(std::norm(square));
    const bool linear = channels == 2 && square_size >= (1 - config.linear_tolerance) * power;
    if (linear) {
      align = {0.5, 0.5 * square / square_size};
    } else if (channels == 2 && sum_pairs(turns).real() > sum_pairs(turns).imag()) {
      align = {0, 1};
    }

    Complex sum;
    const T* sample = tail + count - config.anchor_window * channels;
    for (int i = 0; i < config.anchor_window; ++i, sample += channels) {
      const Complex z(sample[0] * unit, channels == 2 ? sample[1] * unit : 0);
      sum += align(z) * Complex(anchor[2 * i], anchor[2 * i + 1]);
    }
    if (channels == 1) sum = sum.real();
    const Complex turn = sum == 0.0 ? 1 : sum / std::sqrt(std::norm(sum));
    const double rms = size * std::sqrt(power / config.frame_window);
    return {align.scaled_after(std::conj(turn) / rms), align.scaled_before(turn * rms), linear};
  }
};

}  // namespace gwk::GWK_ISA
