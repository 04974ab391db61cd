// Softmax attention over keys at a few fixed distances from each query. shifted.py defines it.
// A head's channels are transposed, so that a vector holds consecutive states, and a shift is a load.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "simd.h"
#include "threads.h"

// Mirrored in structs.py. q, k and v are [rows, states, heads, size]. Head h has the entries from
// bounds[h] to bounds[h + 1] of bias [entries], shifts [grids, entries] and reads [grids, entries,
// states], where `grids` is `rows` or 1.
struct Shifted {
  i64 rows, states, heads, size, grids;
  const float *q, *k, *v, *bias, *reads;
  const i64 *shifts, *bounds;
};

namespace {

// Lines of one number for each state, with zeros on both sides as far as any shift reaches.
struct Lines {
  float* data;
  i64 stride;

  float* operator[](i64 line) const { return data + line * stride; }
};

// One head of one row.
class ShiftedHead {
 public:
  ShiftedHead(const Shifted& p, i64 task, int channel_sets, int entry_sets)
      : p(p), row(task / p.heads), head(task % p.heads), count(p.bounds[head + 1] - p.bounds[head]),
        scale(splat(1 / std::sqrt(static_cast<float>(p.size)))) {
    const i64 first = row % p.grids * p.bounds[p.heads] + p.bounds[head];
    shifts = p.shifts + first, reads = p.reads + first * p.states;
    i64 reach = 0;
    for (i64 n = 0; n < count; ++n) reach = std::max(reach, std::abs(shifts[n]));
    const i64 stride = ((ceil_div(p.states, kLanes) + ceil_div(reach, kLanes)) | 1) * kLanes;
    memory.resize((channel_sets * p.size + entry_sets * count + 1) * stride + 2 * count * kLanes);
    scores = memory.data(), slopes = scores + count * kLanes;
    unused = {slopes + count * kLanes + stride, stride};
  }

  void forward(float* out) {
    const Lines q = transposed(p.q), k = transposed(p.k), v = transposed(p.v);
    for_lanes(p.states, [&](i64 at, int lanes) {
      weigh(q, k, at, lanes);
      for (i64 n = 0; n < count; ++n) set(scores, n, if_read(n, at, lanes, get(scores, n)));
      mix(scores, v, at, q);  // these queries are read no more
    });
    write(q, out);
  }

  void backward(const float* grad, float* dq, float* dk, float* dv, float* dbias) {
    const Lines q = transposed(p.q), k = transposed(p.k), v = transposed(p.v), dy = transposed(grad);
    const Lines result = take(p.size), all_weights = take(count), all_slopes = take(count);
    std::vector<float> by_lane(count * kLanes);
    for_lanes(p.states, [&](i64 at, int lanes) {
      weigh(q, k, at, lanes);
      Vec mean = splat(0);
      for (i64 n = 0; n < count; ++n) {
        set(slopes, n, if_read(n, at, lanes, dots(dy, v, at, shifts[n])));
        mean = mul_add(get(scores, n), get(slopes, n), mean);
      }
      for (i64 n = 0; n < count; ++n) {
        const Vec slope = mul(get(scores, n), minus(get(slopes, n), mean));
        set(by_lane.data(), n, plus(get(by_lane.data(), n), slope));
        set(slopes, n, if_read(n, at, lanes, mul(slope, scale)));
        store(all_slopes[n] + at, get(slopes, n));
        store(all_weights[n] + at, if_read(n, at, lanes, get(scores, n)));
      }
      mix(slopes, k, at, result);
    });
    write(result, dq);
    collect(all_slopes, q, result, dk);
    collect(all_weights, dy, result, dv);
    dbias += row * p.bounds[p.heads] + p.bounds[head];
    for (i64 n = 0; n < count; ++n) dbias[n] = sum(get(by_lane.data(), n));
  }

 private:
  const Shifted& p;
  const i64 row, head, count;
  const Vec scale;
  const i64* shifts;
  const float* reads;
  std::vector<float> memory;
  float *scores, *slopes;  // a vector for each entry
  Lines unused;

  static Vec get(const float* vectors, i64 n) { return load(vectors + n * kLanes); }
  static void set(float* vectors, i64 n, Vec value) { store(vectors + n * kLanes, value); }

  Lines take(i64 lines) {
    const Lines taken = unused;
    unused.data = unused[lines];
    return taken;
  }

  i64 start() const { return (row * p.states * p.heads + head) * p.size; }

  static void transpose(const float* from, i64 from_stride, float* to, i64 to_stride, i64 m, i64 n) {
    const i64 whole_m = m / 8 * 8, whole_n = n / 8 * 8;
    for (i64 i = 0; i < whole_m; i += 8)
      for (i64 j = 0; j < whole_n; j += 8)
        transpose8(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
    for (i64 i = 0; i < m; ++i)
      for (i64 j = i < whole_m ? whole_n : 0; j < n; ++j)
        to[j * to_stride + i] = from[i * from_stride + j];
  }

  Lines transposed(const float* x) {
    const Lines lines = take(p.size);
    transpose(x + start(), p.heads * p.size, lines.data, lines.stride, p.states, p.size);
    return lines;
  }

  void write(Lines lines, float* y) const {
    transpose(lines.data, lines.stride, y + start(), p.heads * p.size, p.size, p.states);
  }

  Vec if_read(i64 n, i64 at, int lanes, Vec value) const {
    return if_below(splat(0), load(reads + n * p.states + at, lanes), value, splat(0));
  }

  Vec dots(Lines own, Lines others, i64 at, i64 shift) const {
    Vec total = splat(0);
    for (i64 c = 0; c < p.size; ++c)
      total = mul_add(load(own[c] + at), load(others[c] + at + shift), total);
    return total;
  }

  // Sets `scores` to the weights of the queries from `at` on.
  void weigh(Lines q, Lines k, i64 at, int lanes) {
    const Vec never = splat(-1e30f);
    Vec top = never, total = splat(0);
    for (i64 n = 0; n < count; ++n) {
      const Vec product = if_read(n, at, lanes, dots(q, k, at, shifts[n]));
      const Vec score = mul_add(product, scale, splat(p.bias[p.bounds[head] + n]));
      set(scores, n, if_below(load(reads + n * p.states + at, lanes), splat(0), never, score));
      top = larger(top, get(scores, n));
    }
    for (i64 n = 0; n < count; ++n) {
      set(scores, n, exp_negative(minus(get(scores, n), top)));
      total = plus(total, get(scores, n));
    }
    const Vec share = divide(splat(1), total);
    for (i64 n = 0; n < count; ++n) set(scores, n, mul(get(scores, n), share));
  }

  // Sets y to the sum of the shifted `others`, each times its vector of factors.
  void mix(const float* factors, Lines others, i64 at, Lines y, i64 direction = 1) const {
    for (i64 c = 0; c < p.size; ++c) {
      Vec total = splat(0);
      for (i64 n = 0; n < count; ++n)
        total = mul_add(get(factors, n), load(others[c] + at + direction * shifts[n]), total);
      store(y[c] + at, total);
    }
  }

  // Gives each key the sum of x over the queries that read it, each times its factor.
  void collect(Lines factors, Lines x, Lines result, float* y) {
    for (i64 at = 0; at < p.states; at += kLanes) {
      for (i64 n = 0; n < count; ++n) set(scores, n, load(factors[n] + at - shifts[n]));
      mix(scores, x, at, result, -1);
    }
    write(result, y);
  }
};

// With a null dy it sets `out` to the result. Otherwise dbias is [rows, entries].
inline void attend_shifted(i64 threads, const Shifted& p, const float* dy, float* out, float* dk,
                           float* dv, float* dbias) {
  in_parallel(p.rows * p.heads, p.rows * p.states < 256 ? 1 : threads, [&](i64 task) {
    if (!dy) return ShiftedHead(p, task, 3, 0).forward(out);
    ShiftedHead(p, task, 5, 2).backward(dy, out, dk, dv, dbias);
  });
}

}  // namespace
