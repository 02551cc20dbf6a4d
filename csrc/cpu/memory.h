// Cache-line-aligned storage: owned for the weights, and carved from the caller's for scratch.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <new>

#include "cpu/engine.h"

namespace gwk::GWK_ISA {

// Zero-filled.
template <class T>
class Buffer {
 public:
  explicit Buffer(size_t count = 0)
      : data_(static_cast<T*>(operator new(count * sizeof(T), kAlign))) {
    std::memset(get(), 0, count * sizeof(T));
  }
  Buffer(const T* values, size_t count) : Buffer(count) {
    std::memcpy(get(), values, count * sizeof(T));
  }
  T* get() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlign{kAlignment};
  struct Free {
    void operator()(T* data) const { operator delete(data, kAlign); }
  };
  std::unique_ptr<T, Free> data_;
};

// With a null base it only measures.
class Arena {
 public:
  explicit Arena(std::byte* base) : base_(base) {}

  // A whole vector may be loaded from the last element.
  template <class T>
  T* take(size_t count) {
    T* piece = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += (count * sizeof(T) / kAlignment + 2) * kAlignment;
    return piece;
  }
  size_t used() const { return used_; }

 private:
  std::byte* base_;
  size_t used_ = 0;
};

}  // namespace gwk::GWK_ISA
