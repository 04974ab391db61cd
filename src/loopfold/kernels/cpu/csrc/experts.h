// The expert product. kernels/experts.py defines it.
#pragma once

#include <numeric>
#include <vector>

#include "layers.h"

// Mirrored by ExpertProblem in structs.py. All arrays are contiguous.
struct Problem {
  i64 threads, routes, experts, in_rows, out_rows;
  const i64* chosen;  // [routes]
  float* gates;       // [routes]
  float* x;           // [in_rows, first.inputs]
  float* hidden;      // [routes, kept_width()] in sorted order, or null if no gradient follows
  Matrix first, second;  // there may be no second

  i64 out_width() const { return second.outputs ? second.outputs : first.outputs; }
  bool is_gated() const { return first.outputs == 2 * second.inputs; }
  // A gated expert keeps the two halves of its first product, and after them their activation.
  i64 kept_width() const { return is_gated() ? 3 * second.inputs : second.inputs; }
  Rows activations(float* kept) const { return {kept + kept_width() - second.inputs, kept_width()}; }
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

  static Weights of(const Matrix& stack) {
    return {stack.values, stack.inputs, stack.outputs, false, stack.halves};
  }
};

// The sorted routes begin .. end, which are all of one expert.
struct Share {
  i64 expert, begin, end;
};

// Each has at most `most` routes, so that one busy expert does not idle other threads.
inline std::vector<Share> shares_of(const Sorted& s, i64 most) {
  std::vector<Share> shares;
  for (std::size_t e = 0; e + 1 < s.start.size(); ++e)
    for (i64 r = s.start[e]; r < s.start[e + 1]; r += most)
      shares.push_back({static_cast<i64>(e), r, std::min(r + most, s.start[e + 1])});
  return shares;
}

// out[r] = in[r] W for every sorted route r, and then finish(r) while the row is in cache.
template <class Finish>
void expand(const Problem& p, const Sorted& s, Rows in, Weights w, Rows out, const Finish& finish) {
  const auto shares = shares_of(s, 128 * kTileRows);
  in_parallel(shares.size(), p.threads, [&](i64 t) {
    const auto [expert, begin, end] = shares[t];
    multiply(end - begin, w.width, w.depth, {in.from(begin)}, w[expert], {out.from(begin)});
    for (i64 r = begin; r < end; ++r) finish(r);
  });
}

// Each of out's `rows` rows becomes the sum of in[r] W over the routes r that name it.
void combine(const Problem& p, const Sorted& s, Rows in, Weights w, Result out, i64 rows) {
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
  const i64 f = p.second.inputs;
  for_lanes(f, [&](i64 j, int count) {
    const Vec first = load(h + j, count);
    if (!p.is_gated()) return store(h + j, larger(splat(0), first), count);  // NaN survives
    store(h + 2 * f + j, mul(self_gated(first, splat(1)), load(h + f + j, count)), count);
  });
}

// From the gradient of one route's activation to that of its first product, both in `dh`.
inline void differentiate_route(const Problem& p, const float* h, float gate, float* dh) {
  const i64 f = p.second.inputs;
  if (!p.is_gated()) {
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

// One expert's product without packing. An expert in int8 reads `bytes` in place of `in`.
inline void multiply_unpacked(i64 rows, const Matrix& w, Rows in, RoundedRows bytes, Rows out) {
  if (w.bytes) return int8_product(rows, w, 0, w.outputs, bytes, out);
  if (w.halves) return multiply_few(rows, w.outputs, w.inputs, in, w.halves, {out});
  multiply_few(rows, w.outputs, w.inputs, in, w.values, {out});
}

// Each thread takes whole experts, whose weights it can then stream. A row's routes are summed in
// their own order, so its result does not depend on the other rows.
void expert_by_expert(const Problem& p, float* y) {
  const Sorted s(p);
  const i64 width = p.out_width(), kept = p.kept_width();
  const Rows x{p.x, p.first.inputs, s.in_row.data()};
  const auto bytes = rounded(p.threads, p.first.bytes ? p.in_rows : 0, p.first, {p.x, x.stride});
  const Floats results(p.routes * width);
  const auto shares = shares_of(s, 96);
  in_parallel(shares.size(), p.threads, [&](i64 t) {
    const auto [expert, begin, end] = shares[t];
    const i64 n = end - begin;
    const Floats own(p.hidden ? 0 : n * kept);
    const Rows out{results.data(), width, &s.route[begin]};
    const Rows hidden{p.hidden ? p.hidden + begin * kept : own.data(), kept};
    multiply_unpacked(n, p.first.expert(expert), x.from(begin), {bytes.data(), &s.in_row[begin]},
                      kept ? hidden : out);
    if (!kept) return;
    for (i64 r = 0; r < n; ++r) activate_route(p, hidden[r]);
    const Rows active = p.activations(hidden.data);
    const auto active_bytes = rounded(1, p.second.bytes ? n : 0, p.second, active);
    multiply_unpacked(n, p.second.expert(expert), active, {active_bytes.data()}, out);
  });
  const i64 each = p.routes / p.out_rows;
  for_rows(p.threads, p.out_rows, each * width, [&](i64, i64 row) {
    std::fill_n(y + row * width, width, 0.0f);
    for (i64 r = row * each; r < (row + 1) * each; ++r)
      add_scaled(y + row * width, &results[r * width], p.gates[r], width);
  });
}

// That holds a result for each route, so many rows go through it a slice at a time.
void in_slices(const Problem& p, float* y) {
  const i64 per_in_row = p.routes / p.in_rows, per_out_row = p.routes / p.out_rows;
  const i64 unit = std::lcm(per_in_row, per_out_row);
  const i64 most = ceil_div(std::max<i64>(2048, 32 * p.experts), unit) * unit;
  for (i64 r = 0; r < p.routes; r += most) {
    Problem slice = p;
    slice.routes = std::min(most, p.routes - r);
    slice.in_rows = slice.routes / per_in_row, slice.out_rows = slice.routes / per_out_row;
    slice.chosen += r, slice.gates += r, slice.x += r / per_in_row * p.first.inputs;
    expert_by_expert(slice, y + r / per_out_row * p.out_width());
  }
}

// With few routes for each expert, packing its weights would cost more than it saves. The choice
// is made for the whole problem, since the two ways sum in different orders.
void expert_product(const Problem& p, float* y, bool are_few = false) {
  if (are_few || p.routes <= 6 * p.experts) return expert_by_expert(p, y);
  if (p.first.bytes || p.second.bytes) return in_slices(p, y);
  const Sorted s(p);
  const Rows x{p.x, p.first.inputs, s.in_row.data()};
  const Result out{{y, p.out_width(), s.out_row.data()}, true, s.gate.data()};
  if (!p.second.outputs) return combine(p, s, x, Weights::of(p.first), out, p.out_rows);
  const Floats own(p.hidden ? 0 : p.routes * p.kept_width());
  const Rows hidden{p.hidden ? p.hidden : own.data(), p.kept_width()};
  expand(p, s, x, Weights::of(p.first), hidden, [&](i64 r) { activate_route(p, hidden[r]); });
  combine(p, s, p.activations(hidden.data), Weights::of(p.second), out, p.out_rows);
}

}  // namespace
