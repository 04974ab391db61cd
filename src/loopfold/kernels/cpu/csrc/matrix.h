// A layer's weights in any of their three forms, and working space.
#pragma once

#include <memory>
#include <new>

#include "simd.h"

constexpr std::int64_t kInt8Block = 32, kInt8Panel = 16;  // inputs and outputs; as in int8.py

// Mirrored in structs.py. A dense layer's floats are [outputs, inputs], and those of a stack of
// experts [experts, inputs, outputs]. int8.py has the layout of the bytes and their scales.
struct Matrix {
  i64 inputs, outputs;     // outputs is 0 if there is no such layer
  float* values;           // null if it is kept only in one of the smaller forms
  const BFloat16* halves;  // or null: the same numbers, which are half as much to read
  const std::uint8_t* bytes;
  const BFloat16* scales;
  const float* bias;  // or null
  const Matrix* adapter;  // or null: two layers, down and up, whose product is added to a dense one

  i64 blocks() const { return ceil_div(inputs, kInt8Block); }
  i64 panels() const { return ceil_div(outputs, kInt8Panel); }

  Matrix expert(i64 e) const {
    const i64 size = inputs * outputs, scaled = panels() * blocks() * kInt8Panel;
    const auto moved = [&](auto* start, i64 each) { return start ? start + e * each : nullptr; };
    return {inputs, outputs, moved(values, size), moved(halves, size),
            moved(bytes, scaled * kInt8Block), moved(scales, scaled), nullptr, nullptr};
  }
};

namespace {

// Aligned to cache lines, and not filled with zeros as a vector would be.
template <class T>
class Array {
 public:
  explicit Array(i64 size = 0)
      : space_(size ? new char[size * sizeof(T) + kLine] : nullptr), size_(size) {}

  T* data() const {
    const auto start = reinterpret_cast<std::uintptr_t>(space_.get());
    return reinterpret_cast<T*>((start + kLine - 1) / kLine * kLine);
  }
  T& operator[](i64 i) const { return data()[i]; }
  i64 size() const { return size_; }

 private:
  static constexpr std::size_t kLine = 64;
  std::unique_ptr<char[]> space_;
  i64 size_;
};

using Floats = Array<float>;

}  // namespace
