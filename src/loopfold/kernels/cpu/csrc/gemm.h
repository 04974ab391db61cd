// A single-threaded matrix product whose operands are gathered, and whose result is scattered,
// row by row. That is what lets experts run without ever copying their tokens together.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>

#include "simd.h"

namespace {

constexpr int kTileRows = 6;
constexpr i64 kPanel = kTileVectors * kLanes;
constexpr i64 kDepth = 512;                // products summed in registers before a store
constexpr i64 kPackedFloats = 65536;       // a block of the right operand, sized for L2
constexpr i64 kStripDepth = 256;           // the same depth, for a transposed left operand
constexpr i64 kStrip = 32 * kTileRows;     // its columns that are copied together
constexpr i64 kStripStride = kStrip + 16;  // an odd number of cache lines, so rows share no set

// Row i is at data + stride * index[i], or at data + stride * i without an index.
struct Rows {
  float* data = nullptr;
  i64 stride = 0;
  const i64* index = nullptr;

  float* operator[](i64 i) const { return data + stride * (index ? index[i] : i); }
  Rows from(i64 row, i64 column = 0) const {
    if (!data) return *this;
    if (index) return {data + column, stride, index + row};
    return {data + row * stride + column, stride};
  }
};

inline void copy_rows(Rows from, Rows to, i64 rows, i64 width) {
  for (i64 i = 0; i < rows; ++i) std::copy_n(from[i], width, to[i]);
}

struct Operand {
  Rows rows;
  bool transposed = false;       // a transposed right operand has no index and no scale
  const float* scale = nullptr;  // right operand only: a factor for each row
  const BFloat16* halves = nullptr;  // a plain right operand may be these, with the stride of `rows`

  Operand from(i64 row, i64 column) const {
    return {transposed ? rows.from(column, row) : rows.from(row, column), transposed,
            scale ? scale + row : nullptr, halves ? halves + row * rows.stride + column : nullptr};
  }
};

struct Result {
  Rows rows;
  bool add = false;              // add to what is there; rows may then repeat
  const float* scale = nullptr;  // a factor for each row
  float* dots = nullptr;         // if set, dots[i] += unscaled row i . partner[i]
  Rows partner = {};
  const float* bias = nullptr;   // for each column, unless adding

  Result from(i64 row, i64 column) const {
    return {rows.from(row, column), add, scale ? scale + row : nullptr,
            dots ? dots + row : nullptr, partner.from(row, column),
            bias ? bias + column : nullptr};
  }
};

struct Scratch {
  alignas(64) float packed[kPackedFloats];
  alignas(64) float strip[kStripDepth * kStripStride];
};

// Up to kTileRows rows of the left operand and of the result, with their addresses looked up.
struct Tile {
  int height;
  const float* left[kTileRows];
  const float* next_left[kTileRows];  // the following tile's, to prefetch
  float* out[kTileRows];
  const float* partner[kTileRows];
  const float *scale, *bias;
  float* dots;
  bool add;
};

// One tile times one packed panel of `width` columns. Left elements are `Step` floats apart.
template <int Vectors, int Step>
NOT_INLINED void multiply_tile(const Tile& tile, const float* panel, i64 depth, i64 column, int width) {
  Vec sums[kTileRows][Vectors];
  const float* left[kTileRows];
  for (int i = 0; i < kTileRows; ++i) {
    left[i] = Step == 1 ? tile.left[i] : tile.left[0] + i;
    for (int v = 0; v < Vectors; ++v) sums[i][v] = splat(0);
    // Scattered rows defeat the hardware prefetcher. These arrive while the sums are made.
    for (int j = 0; j < Vectors * kLanes + 16; j += 16) {
      prefetch(tile.out[i] + column + j);
      if (tile.dots) prefetch(tile.partner[i] + column + j);
    }
  }
  const auto accumulate = [&](i64 k) {
    Vec right[Vectors];
    for (int v = 0; v < Vectors; ++v) right[v] = load(panel + (k * Vectors + v) * kLanes);
    for (int i = 0; i < kTileRows; ++i) {
      Vec a = splat(left[i][k * Step]);
      for (int v = 0; v < Vectors; ++v) sums[i][v] = mul_add(a, right[v], sums[i][v]);
    }
  };
  i64 k = 0;
  if (Step == 1 && column == 0)  // the next tile's rows need fetching only once
    while (k + 16 <= depth) {
      for (int i = 0; i < kTileRows; ++i) prefetch(tile.next_left[i] + k);
      for (const i64 stop = k + 16; k < stop; ++k) accumulate(k);
    }
#pragma GCC unroll 4
  for (; k < depth; ++k) accumulate(k);
  // Fixed indices above keep the sums in registers; the variable ones below read this copy.
  Vec done[kTileRows][Vectors];
  for (int i = 0; i < kTileRows; ++i)
    for (int v = 0; v < Vectors; ++v) done[i][v] = sums[i][v];
  const int last = width - (Vectors - 1) * kLanes;
  for (int i = 0; i < tile.height; ++i) {
    Vec scale = splat(tile.scale ? tile.scale[i] : 1), dot = splat(0);
    for (int v = 0; v < Vectors; ++v) {
      const int count = v == Vectors - 1 ? last : kLanes;
      const i64 at = column + v * kLanes;
      float* out = tile.out[i] + at;
      if (tile.dots) dot = mul_add(done[i][v], load(tile.partner[i] + at, count), dot);
      const float* base = tile.add ? out : tile.bias ? tile.bias + at : nullptr;
      store(out, base ? mul_add(done[i][v], scale, load(base, count)) : mul(done[i][v], scale),
            count);
    }
    if (tile.dots) tile.dots[i] += sum(dot);
  }
}

template <int Step, int Vectors = kTileVectors>
void multiply_any_tile(const Tile& tile, const float* panel, i64 depth, i64 column, int width) {
  if constexpr (Vectors > 1)
    if (width <= (Vectors - 1) * kLanes)
      return multiply_any_tile<Step, Vectors - 1>(tile, panel, depth, column, width);
  multiply_tile<Vectors, Step>(tile, panel, depth, column, width);
}

// Cuts n columns into panels of nearly equal width, since a narrow one would run slowly.
template <class Visit>
inline void for_each_panel(i64 n, const Visit& visit) {
  i64 column = 0;
  for (i64 vectors = ceil_div(n, kLanes); vectors > 0;) {
    const bool even_out = vectors % kTileVectors && vectors > kTileVectors && kTileVectors > 2;
    const i64 taken = std::min<i64>(vectors, kTileVectors - even_out);
    visit(column, static_cast<int>(std::min(taken * kLanes, n - column)), taken * kLanes);
    column += taken * kLanes;
    vectors -= taken;
  }
}

// `pack` for an operand that is not transposed, and whose row k is at row_at(k).
template <class RowAt>
void pack_rows(const RowAt& row_at, const float* scales, i64 depth, i64 n, float* packed) {
  for (i64 k = 0; k < depth; ++k) {
    const auto *row = row_at(k), *ahead = row_at(std::min(k + 4, depth - 1));
    const Vec scale = splat(scales ? scales[k] : 1);
    for_each_panel(n, [&](i64 column, int width, i64 padded) {
      float* to = packed + column * depth + k * padded;
      for (int j = 0; j < width; j += kLanes) {
        prefetch(ahead + column + j);
        store(to + j, mul(load(row + column + j, std::min(kLanes, width - j)), scale));
      }
    });
  }
}

// Copies a depth x n block into panels, each depth x (whole vectors), padded with zeros.
inline void pack(const Operand& b, i64 depth, i64 n, float* packed) {
  if (b.halves)
    return pack_rows([&](i64 k) { return b.halves + k * b.rows.stride; }, b.scale, depth, n, packed);
  if (!b.transposed) return pack_rows([&](i64 k) { return b.rows[k]; }, b.scale, depth, n, packed);
  for_each_panel(n, [&](i64 column, int width, i64 padded) {
    const Rows from = b.rows.from(column);
    float* to = packed + column * depth;
    const i64 whole_width = width / 8 * 8, whole_depth = depth / 8 * 8;
    for (i64 j = 0; j < whole_width; j += 8)
      for (i64 k = 0; k < whole_depth; k += 8) {
        for (int i = 0; i < 4; ++i) prefetch(from[j + 8 + i + (k & 8) / 2] + k);
        transpose8(from[j] + k, from.stride, to + k * padded + j, padded);
      }
    for (i64 j = 0; j < padded; ++j)
      for (i64 k = j < whole_width ? whole_depth : 0; k < depth; ++k)
        to[k * padded + j] = j < width ? from[j][k] : 0;
  });
}

// m rows of the left operand times a packed block.
template <int Step>
void multiply_packed(i64 m, i64 n, i64 depth, Rows a, const float* packed, const Result& c) {
  for (i64 row = 0; row < m; row += kTileRows) {
    Tile tile;
    tile.height = static_cast<int>(std::min<i64>(kTileRows, m - row));
    tile.scale = c.scale ? c.scale + row : nullptr;
    tile.dots = c.dots ? c.dots + row : nullptr;
    tile.add = c.add, tile.bias = c.bias;
    for (int i = 0; i < kTileRows; ++i) {
      const i64 at = std::min(row + i, m - 1);  // a short tile repeats its last row
      tile.left[i] = a[at];
      tile.next_left[i] = a[std::min(at + kTileRows, m - 1)];
      tile.out[i] = c.rows[at];
      tile.partner[i] = c.dots ? c.partner[at] : nullptr;
    }
    for_each_panel(n, [&](i64 column, int width, i64) {
      multiply_any_tile<Step>(tile, packed + column * depth, depth, column, width);
    });
  }
}

// The same for a transposed left operand, whose columns are first copied close together.
inline void multiply_strips(i64 m, i64 n, i64 depth, Rows a, Scratch& scratch, const Result& c) {
  for (i64 row = 0; row < m; row += kStrip) {
    const i64 height = std::min(kStrip, m - row);
    for (i64 k = 0; k < depth; ++k) {
      const float *from = a[k] + row, *ahead = a[std::min(k + 4, depth - 1)] + row;
      for (i64 j = 0; j < height; j += kLanes) {
        prefetch(ahead + j);
        store(scratch.strip + k * kStripStride + j,
              load(from + j, static_cast<int>(std::min<i64>(kLanes, height - j))));
      }
    }
    multiply_packed<kStripStride>(height, n, depth, {scratch.strip, 1}, scratch.packed,
                                  c.from(row, 0));
  }
}

// c (m x n) = a (m x k) times b (k x n).
inline void multiply(i64 m, i64 n, i64 k, const Operand& a, const Operand& b, Result c) {
  if (m == 0 || n == 0) return;
  if (k == 0) {
    for (i64 i = 0; i < m && !c.add; ++i) std::fill_n(c.rows[i], n, 0.0f);
    return;
  }
  thread_local const auto scratch = std::make_unique<Scratch>();
  const i64 depth_limit = a.transposed ? kStripDepth : kDepth;
  const i64 depth_step = ceil_div(ceil_div(k, ceil_div(k, depth_limit)), 8) * 8;
  const i64 width_limit = kPackedFloats / depth_step / kPanel * kPanel;
  const i64 width_step = ceil_div(ceil_div(n, ceil_div(n, width_limit)), kPanel) * kPanel;
  for (i64 inner = 0; inner < k; inner += depth_step, c.add = true) {
    const i64 depth = std::min(depth_step, k - inner);
    for (i64 column = 0; column < n; column += width_step) {
      const i64 width = std::min(width_step, n - column);
      const Rows left = a.from(0, inner).rows;
      pack(b.from(inner, column), depth, width, scratch->packed);
      if (a.transposed)
        multiply_strips(m, width, depth, left, *scratch, c.from(0, column));
      else
        multiply_packed<1>(m, width, depth, left, scratch->packed, c.from(0, column));
    }
  }
}

}  // namespace
