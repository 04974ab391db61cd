// Matrix products for a few rows. Reading the weights takes most of the time, so they are read once
// without packing, and as bfloat16 if that is exact. The arithmetic is in float32.
//
// A matrix is read as four long streams side by side, which the processor prefetches by itself.
// That is 1.5 times as fast as one stream. With several rows the arithmetic hides the streams from
// it, so there they are prefetched by hand.
#pragma once

#include <algorithm>

#include "gemm.h"
#include "matrix.h"
#include "threads.h"

namespace {

constexpr int kStreams = 4, kDotRows = kLanes == 16 ? 5 : 3;  // as many sums as registers allow
constexpr i64 kThreadMacs = 1 << 15;  // for less work, waking a thread costs more than it saves

template <class Weight>
constexpr i64 kAhead = 2048 / sizeof(Weight);

inline i64 threads_for(i64 macs, i64 threads) {
  return std::clamp<i64>(macs / kThreadMacs, 1, threads);
}

// y[i][o] = x[i] . weight[o] + bias[o] for `Height` rows and the given outputs.
template <int Height, class Weight>
void dot_tile(const Matrix& layer, const Weight* weights, const i64 (&outputs)[kStreams],
              const float* x, float* y) {
  const i64 depth = layer.inputs;
  Vec sums[Height][kStreams];
  const Weight* from[kStreams];
  for (int s = 0; s < kStreams; ++s) {
    from[s] = weights + outputs[s] * depth;
    for (int i = 0; i < Height; ++i) sums[i][s] = splat(0);
  }
  i64 k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    Vec left[Height];
    for (int i = 0; i < Height; ++i) left[i] = load(x + i * depth + k);
    for (int s = 0; s < kStreams; ++s) {
      const Vec right = load(from[s] + k);
      if (Height > 1) prefetch(from[s] + k + kAhead<Weight>);
      for (int i = 0; i < Height; ++i) sums[i][s] = mul_add(left[i], right, sums[i][s]);
    }
  }
  float totals[Height][kStreams];  // fixed indices keep the sums in registers
  UNROLLED
  for (int i = 0; i < Height; ++i) four_sums(sums[i], totals[i]);
  for (int s = 0; s < kStreams; ++s)
    for (int i = 0; i < Height; ++i) {
      float total = totals[i][s];
      for (i64 rest = k; rest < depth; ++rest)
        total = std::fma(x[i * depth + rest], widen(from[s][rest]), total);
      y[i * layer.outputs + outputs[s]] = layer.bias ? total + layer.bias[outputs[s]] : total;
    }
}

// The outputs first .. last of every row.
template <class Weight>
void dots(i64 rows, const Matrix& layer, const Weight* weights, i64 first, i64 last,
          const float* x, float* y) {
  const i64 each = ceil_div(last - first, kStreams);
  for (i64 o = first; o < first + each; ++o) {
    i64 outputs[kStreams];
    for (int s = 0; s < kStreams; ++s) outputs[s] = std::min(o + s * each, last - 1);  // may repeat
    for (i64 i = 0; i < rows; i += kDotRows)
      with_constant<kDotRows>(rows - i, [&](auto height) {
        dot_tile<height>(layer, weights, outputs, x + i * layer.inputs, y + i * layer.outputs);
      });
  }
}

// sums[i] += a[i][k] b[k] over `Vectors` of columns, for `Count` values of k. Of the last vector
// only `last` columns exist. `left` has those elements of a, row after row.
template <int Count, int Vectors, class Weight>
INLINED void add_columns(i64 m, i64 j, int last, const float* left, const Weight* const* from, Rows sums) {
  Vec right[Count][Vectors];
  for (int s = 0; s < Count; ++s)
    for (int v = 0; v < Vectors; ++v) {
      right[s][v] = load(from[s] + j + v * kLanes, v == Vectors - 1 ? last : kLanes);
      if (v * kLanes * sizeof(Weight) % 64 == 0) prefetch(from[s] + j + v * kLanes + kAhead<Weight>);
    }
  for (float* at = sums.data + j; m--; at += sums.stride, left += Count) {
    Vec total[Vectors];
    for (int v = 0; v < Vectors; ++v) total[v] = load(at + v * kLanes);
    for (int s = 0; s < Count; ++s)
      for (int v = 0; v < Vectors; ++v) total[v] = mul_add(splat(left[s]), right[s][v], total[v]);
    for (int v = 0; v < Vectors; ++v) store(at + v * kLanes, total[v]);
  }
}

// The same over all n columns, for values of k with a stride of `apart`.
template <int Count, class Weight>
void add_rows(i64 m, i64 n, i64 k, i64 apart, Rows a, const Weight* b, float* left, Rows sums) {
  const Weight* from[Count];
  for (int s = 0; s < Count; ++s) {
    from[s] = b + (k + s * apart) * n;
    for (i64 i = 0; i < m; ++i) left[i * Count + s] = a[i][k + s * apart];
  }
  i64 j = 0;
  for (; j + kPanel <= n; j += kPanel) add_columns<Count, kTileVectors>(m, j, kLanes, left, from, sums);
  for (; j < n; j += kLanes)
    add_columns<Count, 1>(m, j, static_cast<int>(std::min<i64>(kLanes, n - j)), left, from, sums);
}

// What `multiply` gives for plain operands, with b contiguous and not packed.
template <class Weight>
void multiply_few(i64 m, i64 n, i64 depth, Rows a, const Weight* b, const Result& c) {
  // An odd number of vectors, so that the rows' sums share no set of the cache.
  const i64 stride = (ceil_div(n, kLanes) | 1) * kLanes, each = depth / kStreams;
  const Floats space(m * (stride + kStreams));
  std::fill_n(space.data(), m * stride, 0.0f);
  const Rows sums{space.data(), stride};
  for (i64 k = 0; k < each; ++k) add_rows<kStreams>(m, n, k, each, a, b, sums[m], sums);
  for (i64 k = kStreams * each; k < depth; ++k) add_rows<1>(m, n, k, 0, a, b, sums[m], sums);
  for (i64 i = 0; i < m; ++i) {
    const Vec scale = splat(c.scale ? c.scale[i] : 1);
    for (i64 j = 0; j < n; j += kLanes) {
      const int count = static_cast<int>(std::min<i64>(kLanes, n - j));
      float* out = c.rows[i] + j;
      store(out, mul_add(load(sums[i] + j), scale, c.add ? load(out, count) : splat(0)), count);
    }
  }
}

}  // namespace
