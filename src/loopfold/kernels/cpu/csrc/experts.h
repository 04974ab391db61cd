// The expert product. kernels/experts.py defines it.
#pragma once

#include <numeric>
#include <vector>

#include "few.h"
#include "gemm.h"
#include "threads.h"

// Mirrored by ExpertProblem in structs.py. All arrays are contiguous.
struct Problem {
  i64 threads, routes, experts, in_rows, out_rows, in_width, hidden_width, out_width;
  const i64* chosen;  // [routes]
  float* gates;       // [routes]
  float* x;           // [in_rows, in_width]
  float* first;       // [experts, in_width, out_width or hidden_width, or twice that if gated]
  float* second;      // [experts, hidden_width, out_width], or null
  float* hidden;      // [routes, kept_width()] in sorted order, if there is a second
  i64 is_gated;
  const BFloat16 *first_copy, *second_copy;  // if not null, a forward pass reads these instead

  i64 first_width() const { return is_gated ? 2 * hidden_width : hidden_width; }
  // A gated expert keeps the two halves of its first product, and after them their activation.
  i64 kept_width() const { return is_gated ? 3 * hidden_width : hidden_width; }
  Rows activations(float* kept) const { return {kept + kept_width() - hidden_width, kept_width()}; }
};

namespace {

// The routes, sorted by expert and then by row.
struct Sorted {
  std::vector<i64> start;  // expert e has the routes start[e] .. start[e + 1]
  std::vector<i64> route, in_row, out_row;
  std::vector<float> gate;

  explicit Sorted(const Problem& p)
      : start(p.experts + 1), route(p.routes), in_row(p.routes), out_row(p.routes), gate(p.routes) {
    for (i64 r = 0; r < p.routes; ++r) ++start[p.chosen[r] + 1];
    std::partial_sum(start.begin(), start.end(), start.begin());
    std::vector<i64> next(start);
    const i64 per_in_row = p.routes / p.in_rows, per_out_row = p.routes / p.out_rows;
    for (i64 r = 0; r < p.routes; ++r) {
      const i64 at = next[p.chosen[r]]++;
      route[at] = r;
      in_row[at] = r / per_in_row;
      out_row[at] = r / per_out_row;
      gate[at] = p.gates[r];
    }
  }
};

// One depth x width matrix for each expert, which may be stored as its transpose.
struct Weights {
  float* data;
  i64 depth, width;
  bool transposed = false;
  const BFloat16* copy = nullptr;

  Operand operator[](i64 e) const {
    if (copy) return {{nullptr, width}, false, nullptr, copy + e * depth * width};
    return {{data + e * depth * width, transposed ? depth : width}, transposed};
  }
  Weights transpose() const { return {data, width, depth, !transposed}; }

  void multiply_unpacked(i64 e, i64 rows, Rows in, const Result& out) const {
    if (copy) return multiply_few(rows, width, depth, in, copy + e * depth * width, out);
    multiply_few(rows, width, depth, in, data + e * depth * width, out);
  }
};

// With few routes for each expert, packing its weights would cost more than it saves. The choice
// is made for the whole problem, since the two ways sum in different orders.
inline bool are_few(const Problem& p, Weights w) { return p.routes <= 6 * p.experts && !w.transposed; }

// out[r] = in[r] W for every sorted route r, and then finish(r) while the row is in cache.
template <class Finish>
void expand(const Problem& p, const Sorted& s, Rows in, Weights w, Rows out, const Finish& finish) {
  constexpr i64 kChunk = 128 * kTileRows;  // so that one busy expert does not idle other threads
  struct Task { i64 expert, begin, end; };
  std::vector<Task> tasks;
  for (i64 e = 0; e < p.experts; ++e)
    for (i64 r = s.start[e]; r < s.start[e + 1]; r += kChunk)
      tasks.push_back({e, r, std::min(r + kChunk, s.start[e + 1])});
  in_parallel(tasks.size(), p.threads, [&](i64 t) {
    const auto [expert, begin, end] = tasks[t];
    if (are_few(p, w))
      w.multiply_unpacked(expert, end - begin, in.from(begin), {out.from(begin)});
    else
      multiply(end - begin, w.width, w.depth, {in.from(begin)}, w[expert], {out.from(begin)});
    for (i64 r = begin; r < end; ++r) finish(r);
  });
}

// `combine` for few routes. Each thread takes whole experts, whose weights it can then stream.
// Experts are summed in a fixed number of groups, so the thread count does not change the result.
void combine_few(const Problem& p, const Sorted& s, Rows in, Weights w, Result out, i64 rows) {
  const i64 groups = std::min<i64>(8, p.routes), size = rows * w.width;
  std::vector<float> sums(groups * size);
  in_parallel(groups, p.threads, [&](i64 g) {
    const Result own{{&sums[g * size], w.width, out.rows.index}, true, out.scale};
    const i64 last = cut(p.routes, 1, g + 1, groups);
    for (i64 begin = cut(p.routes, 1, g, groups), end; begin < last; begin = end) {
      const i64 e = p.chosen[s.route[begin]];
      end = std::min(last, s.start[e + 1]);
      w.multiply_unpacked(e, end - begin, in.from(begin), own.from(begin, 0));
    }
  });
  std::copy_n(sums.data(), size, out.rows.data);
  for (i64 g = 1; g < groups; ++g)
    for (i64 j = 0; j < size; ++j) out.rows.data[j] += sums[g * size + j];
}

// Each of out's `rows` rows becomes the sum of in[r] W over the routes r that name it.
void combine(const Problem& p, const Sorted& s, Rows in, Weights w, Result out, i64 rows) {
  if (are_few(p, w)) return combine_few(p, s, in, w, out, rows);
  // Cutting by rows makes each thread read all the weights, and cutting by columns all of `in`.
  // The first is cheaper when experts are busy, and a dot product needs its whole row.
  i64 column_parts = std::clamp<i64>(p.threads * 256 * p.experts / p.routes, 1, p.threads);
  column_parts = out.dots ? 1 : std::min(column_parts, ceil_div(w.width, kPanel));
  while (p.threads % column_parts) --column_parts;
  const i64 row_parts = p.threads / column_parts;
  const i64* row_of = out.rows.index;
  out.add = true;
  in_parallel(p.threads, p.threads, [&](i64 t) {
    const i64 i = t / column_parts, j = t % column_parts;
    const i64 top = cut(rows, 1, i, row_parts), bottom = cut(rows, 1, i + 1, row_parts);
    const i64 left = cut(w.width, kLanes, j, column_parts);
    const i64 width = cut(w.width, kLanes, j + 1, column_parts) - left;
    for (i64 row = top; row < bottom; ++row)
      std::fill_n(out.rows.data + row * w.width + left, width, 0.0f);
    for (i64 e = 0; e < p.experts; ++e) {
      const i64 *from = row_of + s.start[e], *to = row_of + s.start[e + 1];
      const i64 begin = std::lower_bound(from, to, top) - row_of;
      const i64 end = std::lower_bound(from, to, bottom) - row_of;
      multiply(end - begin, width, w.depth, {in.from(begin)}, w[e].from(0, left),
               out.from(begin, left));
    }
  });
}

// grad[e] = the sum of in[r]^T out[r] over the routes r of expert e; zero if it has none.
void weight_gradient(const Problem& p, const Sorted& s, Rows in, Operand out, Weights grad,
                     bool add) {
  const i64 parts = ceil_div(2 * p.threads, p.experts);
  in_parallel(p.experts * parts, p.threads, [&](i64 t) {
    const i64 e = t / parts, begin = s.start[e];
    const i64 top = cut(grad.depth, kTileRows, t % parts, parts);
    const i64 bottom = cut(grad.depth, kTileRows, t % parts + 1, parts);
    multiply(bottom - top, grad.width, s.start[e + 1] - begin, {in.from(begin, top), true},
             out.from(begin, 0), {grad[e].rows.from(top), add});
  });
}

// Fills one route's activation, from its first product at `h`.
inline void activate_route(const Problem& p, float* h) {
  const i64 f = p.hidden_width;
  for_lanes(f, [&](i64 j, int count) {
    const Vec first = load(h + j, count);
    if (!p.is_gated) return store(h + j, larger(splat(0), first), count);  // NaN survives
    store(h + 2 * f + j, mul(self_gated(first, splat(1)), load(h + f + j, count)), count);
  });
}

// From the gradient of one route's activation to that of its first product, both in `dh`.
inline void differentiate_route(const Problem& p, const float* h, float gate, float* dh) {
  const i64 f = p.hidden_width;
  if (!p.is_gated) {
    for (i64 j = 0; j < f; ++j) dh[j] *= h[j] > 0 ? gate : 0;
    return;
  }
  for_lanes(f, [&](i64 j, int count) {
    const Vec x = load(h + j, count), open = sigmoid(x), silu = mul(x, open);
    const Vec grad = mul(load(dh + 2 * f + j, count), splat(gate));
    const Vec slope = mul_add(silu, minus(splat(1), open), open);
    store(dh + j, mul(mul(grad, load(h + f + j, count)), slope), count);
    store(dh + f + j, mul(grad, silu), count);
  });
}

void expert_product(const Problem& p, float* y) {
  const Sorted s(p);
  const Rows x{p.x, p.in_width, s.in_row.data()}, hidden{p.hidden, p.kept_width()};
  const Result out{{y, p.out_width, s.out_row.data()}, true, s.gate.data()};
  const i64 columns = p.second ? p.first_width() : p.out_width;
  const Weights first{p.first, p.in_width, columns, false, p.first_copy};
  if (!p.second) return combine(p, s, x, first, out, p.out_rows);
  expand(p, s, x, first, hidden, [&](i64 r) { activate_route(p, hidden[r]); });
  const Weights second{p.second, p.hidden_width, p.out_width, false, p.second_copy};
  combine(p, s, p.activations(p.hidden), second, out, p.out_rows);
}

}  // namespace
