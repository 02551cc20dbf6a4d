// Tile products on the host. A warp's first lane holds the whole tile and does all of the work; the
// others only count their calls, which must match. No call is a barrier.
#pragma once

#include <type_traits>

#include "cuda_runtime.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

constexpr int kSide = 16;

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  static_assert(M == kSide && N == kSide && K == kSide);
  float at[kSide][kSide];
};

template <class Work>
void for_each_element(Work work) {
  ++host::self().place.tile_calls;
  if (threadIdx.x % host::kWarp) return;
  for (int i = 0; i < kSide; ++i) {
    for (int j = 0; j < kSide; ++j) work(i, j);
  }
}

template <class T>
void require_aligned(const T* data, unsigned pitch) {
  host::require(std::uintptr_t(data) % 32 == 0 && pitch * sizeof(T) % 16 == 0, "a misaligned tile");
}

template <class Fragment>
void fill_fragment(Fragment& f, float value) {
  for_each_element([&](int i, int j) { f.at[i][j] = value; });
}

template <class Use, class T, class Layout>
void load_matrix_sync(fragment<Use, kSide, kSide, kSide, T, Layout>& f, const T* from,
                      unsigned pitch) {
  require_aligned(from, pitch);
  for_each_element([&](int i, int j) {
    f.at[i][j] = std::is_same_v<Layout, row_major> ? from[i * pitch + j] : from[j * pitch + i];
  });
}

template <class Sum, class A, class B>
void mma_sync(Sum& d, const A& a, const B& b, const Sum& c) {
  for_each_element([&](int i, int j) {
    float sum = c.at[i][j];
    for (int k = 0; k < kSide; ++k) sum += a.at[i][k] * b.at[k][j];
    d.at[i][j] = sum;
  });
}

template <class Sum>
void store_matrix_sync(float* to, const Sum& f, unsigned pitch, layout_t) {
  require_aligned(to, pitch);
  for_each_element([&](int i, int j) { to[i * pitch + j] = f.at[i][j]; });
}

}  // namespace nvcuda::wmma
