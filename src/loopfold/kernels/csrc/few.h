// Dense layers for a handful of rows. Their time goes on reading the weights, so those are read
// once, in order, and as bfloat16 where that holds them exactly. The arithmetic is float32's.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "simd.h"
#include "threads.h"

// Mirrored by Dense in few.py.
struct Dense {
  i64 inputs, outputs, narrow;  // no outputs, if the block has no such layer
  const void* weight;           // [outputs, inputs]
  const float* bias;            // or null
};

namespace {

constexpr int kDotOutputs = 4, kDotRows = 3;  // 12 sums, 3 rows and a weight in 16 registers
constexpr i64 kThreadMacs = 1 << 15;          // less work is done sooner than a thread is woken

inline i64 threads_for(i64 macs, i64 threads) {
  return std::clamp<i64>(macs / kThreadMacs, 1, threads);
}

// y[i][o] = x[i] . w[o] + bias[o] for `Height` rows and up to kDotOutputs outputs.
template <int Height, class Weight>
void dot_tile(i64 depth, const float* x, const Weight* w, int outputs, const float* bias, float* y,
              i64 y_stride) {
  Vec sums[kDotOutputs][Height];
  const Weight* from[kDotOutputs];
  for (int o = 0; o < kDotOutputs; ++o) {
    from[o] = w + std::min(o, outputs - 1) * depth;  // a short tile repeats its last output
    for (int i = 0; i < Height; ++i) sums[o][i] = splat(0);
  }
  const Weight* next = w + 2 * kDotOutputs * depth;
  i64 k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    for (std::size_t at = 0; at < kDotOutputs * kLanes; at += 64 / sizeof(Weight))
      prefetch(next + kDotOutputs * k + at);
    Vec left[Height];
    for (int i = 0; i < Height; ++i) left[i] = load(x + i * depth + k);
    for (int o = 0; o < kDotOutputs; ++o) {
      const Vec right = load(from[o] + k);
      for (int i = 0; i < Height; ++i) sums[o][i] = mul_add(left[i], right, sums[o][i]);
    }
  }
  float totals[kDotOutputs][Height];  // fixed indices keep the sums in registers
  for (int o = 0; o < kDotOutputs; ++o)
    for (int i = 0; i < Height; ++i) totals[o][i] = sum(sums[o][i]);
  for (int o = 0; o < outputs; ++o)
    for (int i = 0; i < Height; ++i) {
      float total = totals[o][i];
      for (i64 rest = k; rest < depth; ++rest)
        total = std::fma(x[i * depth + rest], widen(w[o * depth + rest]), total);
      y[i * y_stride + o] = bias ? total + bias[o] : total;
    }
}

// The outputs first .. last of every row.
template <class Weight>
void dots(i64 rows, const Dense& layer, i64 first, i64 last, const float* x, float* y) {
  const i64 depth = layer.inputs;
  for (i64 o = first; o < last; o += kDotOutputs)
    for (i64 i = 0; i < rows; i += kDotRows) {
      const auto tile = rows - i == 1   ? dot_tile<1, Weight>
                        : rows - i == 2 ? dot_tile<2, Weight>
                                        : dot_tile<kDotRows, Weight>;
      tile(depth, x + i * depth, static_cast<const Weight*>(layer.weight) + o * depth,
           static_cast<int>(std::min<i64>(kDotOutputs, last - o)),
           layer.bias ? layer.bias + o : nullptr, y + i * layer.outputs + o, layer.outputs);
    }
}

struct Application {
  const Dense& layer;
  const float* x;
  float* y;
};

// Several layers at once, so that the threads meet only once.
inline void apply(i64 threads, i64 rows, std::initializer_list<Application> all) {
  i64 macs = 0;
  for (const auto& one : all) macs += rows * one.layer.inputs * one.layer.outputs;
  const i64 parts = threads_for(macs, threads);
  in_parallel(parts, parts, [&](i64 t) {
    for (const auto& [layer, x, y] : all) {
      const i64 first = cut(layer.outputs, 16, t, parts), last = cut(layer.outputs, 16, t + 1, parts);
      (layer.narrow ? dots<Narrow> : dots<float>)(rows, layer, first, last, x, y);
    }
  });
}

}  // namespace
