// The operators between a training step's matrix products, each in one pass over its rows.
// rowwise.py has the definitions.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"
#include "threads.h"

// Mirrored in structs.py. A row is RMS-normalised, weighted and rotated; each step is optional.
struct RowNorm {
  i64 rows, width, unit, pairs;
  i64 heads, places;  // `heads` rows share a position; the angles repeat every `places` positions
  double eps;
  const float *weight, *cos, *sin;
};

namespace {

constexpr i64 kGroups = 16;  // of rows; fixed, so that no sum depends on the thread count

// Calls each(group, row) for every row.
template <class Each>
void for_rows(i64 threads, i64 rows, i64 width, const Each& each) {
  if (rows == 1) return each(kGroups - 1, 0);
  in_parallel(kGroups, rows * width < 32768 ? 1 : threads, [&](i64 group) {
    const i64 end = cut(rows, 1, group + 1, kGroups);
    for (i64 row = cut(rows, 1, group, kGroups); row < end; ++row) each(group, row);
  });
}

// `sums` holds one array for each group.
inline void sum_groups(const std::vector<float>& sums, float* total) {
  const i64 size = sums.size() / kGroups;
  std::copy_n(sums.data(), size, total);
  for (i64 group = 1; group < kGroups; ++group)
    for (i64 j = 0; j < size; ++j) total[j] += sums[group * size + j];
}

inline float unit_factor(const float* x, i64 n, double eps) {
  return 1 / std::sqrt(dot(x, x, n) / n + static_cast<float>(eps));
}

// Channels j and j + pairs are rotated together. A `sign` of -1 rotates them back.
inline void turn_pairs(float* x, i64 pairs, const float* cos, const float* sin, float sign = 1) {
  for_lanes(pairs, [&](i64 j, int count) {
    const Vec a = load(x + j, count), b = load(x + pairs + j, count);
    const Vec c = load(cos + j, count), s = mul(load(sin + j, count), splat(sign));
    store(x + j, minus(mul(a, c), mul(b, s)), count);
    store(x + pairs + j, mul_add(a, s, mul(b, c)), count);
  });
}

inline void turn_row(const RowNorm& n, i64 row, float* x, float sign) {
  const i64 at = row / n.heads % n.places * n.pairs;
  turn_pairs(x, n.pairs, n.cos + at, n.sin + at, sign);
}

inline void norm_forward(i64 threads, const RowNorm& n, const float* xs, float* ys) {
  for_rows(threads, n.rows, n.width, [&](i64, i64 row) {
    const float* x = xs + row * n.width;
    float* y = ys + row * n.width;
    const Vec factor = splat(n.unit ? unit_factor(x, n.width, n.eps) : 1);
    for_lanes(n.width, [&](i64 j, int count) {
      const Vec unit = mul(load(x + j, count), factor);
      store(y + j, n.weight ? mul(unit, load(n.weight + j, count)) : unit, count);
    });
    if (n.pairs) turn_row(n, row, y, 1);
  });
}

inline void norm_backward(i64 threads, const RowNorm& n, const float* xs, const float* dys,
                          float* dxs, float* dweight) {
  std::vector<float> sums(n.weight ? kGroups * n.width : 0);
  for_rows(threads, n.rows, n.width, [&](i64 group, i64 row) {
    const float* x = xs + row * n.width;
    float* dx = dxs + row * n.width;
    std::copy_n(dys + row * n.width, n.width, dx);
    if (n.pairs) turn_row(n, row, dx, -1);
    const float factor = n.unit ? unit_factor(x, n.width, n.eps) : 1;
    if (n.weight)
      for_lanes(n.width, [&](i64 j, int count) {
        float* sum = &sums[group * n.width + j];
        const Vec dy = load(dx + j, count), unit = mul(load(x + j, count), splat(factor));
        store(sum, mul_add(dy, unit, load(sum, count)), count);
        store(dx + j, mul(dy, load(n.weight + j, count)), count);
      });
    if (!n.unit) return;
    const Vec along = splat(-dot(dx, x, n.width) * factor * factor / n.width);
    for_lanes(n.width, [&](i64 j, int count) {
      const Vec across = mul_add(load(x + j, count), along, load(dx + j, count));
      store(dx + j, mul(across, splat(factor)), count);
    });
  });
  sum_groups(sums, dweight);
}

// y = the sum over k < span of taps[k] times the row at x + k * step.
inline void convolve_row(const float* x, i64 step, const float* taps, i64 span, i64 width, float* y) {
  for_lanes(width, [&](i64 j, int count) {
    Vec total = splat(0);
    for (i64 k = 0; k < span; ++k)
      total = mul_add(load(x + k * step + j, count), load(taps + k * width + j, count), total);
    store(y + j, total, count);
  });
}

inline float log_sum_exp(const float* x, i64 n) {
  const i64 whole = n / kLanes * kLanes;
  const float top = maximum(x, n);
  Vec totals = splat(0);
  float rest = 0;
  for (i64 j = 0; j < whole; j += kLanes)
    totals = plus(totals, exp_negative(minus(load(x + j), splat(top))));
  for (i64 j = whole; j < n; ++j) rest += std::exp(x[j] - top);
  return top + std::log(rest + sum(totals));
}

}  // namespace
