// The expert product, a dense product, attention and GELU, behind a C interface. See experts.py
// for the maths of the first.
//
// Work is cut so that no two tasks write the same number and every sum has a fixed order. So
// there are no locks and no per-thread outputs, and the thread count does not change a bit.
#include <numeric>
#include <vector>

#include "attention.h"
#include "gemm.h"
#include "threads.h"

#if defined(_WIN32)
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

// Mirrored by _Problem in native.py. All arrays are contiguous.
struct Problem {
  i64 threads, routes, experts, in_rows, out_rows, in_width, hidden_width, out_width;
  const i64* chosen;  // [routes]
  float* gates;       // [routes]
  float* x;           // [in_rows, in_width]
  float* first;       // [experts, in_width, hidden_width or out_width]
  float* second;      // [experts, hidden_width, out_width], or null
  float* hidden;      // [routes, hidden_width] in sorted order, if there is a second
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

  Operand operator[](i64 e) const {
    return {{data + e * depth * width, transposed ? depth : width}, transposed};
  }
  Weights transpose() const { return {data, width, depth, !transposed}; }
};

// Where part i of n begins when `size` is cut at multiples of `unit`.
inline i64 cut(i64 size, i64 unit, i64 i, i64 n) {
  return std::min(size, ceil_div(size, unit) * i / n * unit);
}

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

inline float dot(const float* a, const float* b, i64 n) {
  Vec total = splat(0);
  for (i64 j = 0; j < n; j += kLanes) {
    const int count = static_cast<int>(std::min<i64>(kLanes, n - j));
    total = mul_add(load(a + j, count), load(b + j, count), total);
  }
  return sum(total);
}

}  // namespace

EXPORT void experts_forward(const Problem* problem, float* y) {
  const Problem& p = *problem;
  const Sorted s(p);
  const i64 f = p.hidden_width;
  const Rows x{p.x, p.in_width, s.in_row.data()}, hidden{p.hidden, f};
  const Result out{{y, p.out_width, s.out_row.data()}, true, s.gate.data()};
  if (!p.second) return combine(p, s, x, {p.first, p.in_width, p.out_width}, out, p.out_rows);
  expand(p, s, x, {p.first, p.in_width, f}, hidden, [&](i64 r) {
    float* h = hidden[r];
    for (i64 j = 0; j < f; ++j) h[j] = h[j] < 0 ? 0 : h[j];  // this way round, NaN survives
  });
  combine(p, s, hidden, {p.second, f, p.out_width}, out, p.out_rows);
}

// `add` adds the weights' gradients to what is there. grad_hidden is working space.
EXPORT void experts_backward(const Problem* problem, float* grad_y, float* grad_x,
                             float* grad_gates, float* grad_first, float* grad_second,
                             float* grad_hidden, bool add) {
  const Problem& p = *problem;
  const Sorted s(p);
  const i64 f = p.hidden_width;
  const Rows x{p.x, p.in_width, s.in_row.data()}, dx{grad_x, p.in_width, s.in_row.data()};
  const Rows dy{grad_y, p.out_width, s.out_row.data()};
  std::vector<float> dgate(p.routes);
  if (!p.second) {
    // A gate's gradient is (dy W^T) . x, so the forward pass had nothing to keep for it.
    const Weights w{p.first, p.in_width, p.out_width};
    combine(p, s, dy, w.transpose(), {dx, true, s.gate.data(), dgate.data(), x}, p.in_rows);
    weight_gradient(p, s, x, {dy, false, s.gate.data()}, {grad_first, w.depth, w.width}, add);
  } else {
    const Weights up{p.first, p.in_width, f}, down{p.second, f, p.out_width};
    const Rows hidden{p.hidden, f}, dhidden{grad_hidden, f};
    expand(p, s, dy, down.transpose(), dhidden, [&](i64 r) {
      float *h = hidden[r], *dh = dhidden[r], gate = s.gate[r];
      dgate[r] = dot(h, dh, f);
      for (i64 j = 0; j < f; ++j) dh[j] *= h[j] > 0 ? gate : 0;
    });
    weight_gradient(p, s, hidden, {dy, false, s.gate.data()}, {grad_second, f, p.out_width}, add);
    weight_gradient(p, s, x, {dhidden}, {grad_first, p.in_width, f}, add);
    combine(p, s, dhidden, up.transpose(), {dx}, p.in_rows);
  }
  for (i64 r = 0; r < p.routes; ++r) grad_gates[s.route[r]] = dgate[r];
}

// c (m x n) = a (m x k) times b (k x n). Either operand may be stored as its transpose.
EXPORT void dense_product(i64 threads, i64 m, i64 n, i64 k, float* a, bool a_transposed, float* b,
                          bool b_transposed, float* c, const float* bias) {
  const Operand left{{a, a_transposed ? m : k}, a_transposed};
  const Operand right{{b, b_transposed ? k : n}, b_transposed};
  const Result result{{c, n}, false, nullptr, nullptr, {}, bias};
  // Blocks as square as the thread count allows read the least of both operands.
  i64 column_parts = 1;
  for (i64 parts = 2; parts <= threads; ++parts)
    if (threads % parts == 0 && m * parts * parts <= 2 * n * threads) column_parts = parts;
  const i64 row_parts = threads / column_parts;
  in_parallel(threads, threads, [&](i64 t) {
    const i64 i = t / column_parts, j = t % column_parts;
    const i64 row = cut(m, kTileRows, i, row_parts), column = cut(n, kLanes, j, column_parts);
    multiply(cut(m, kTileRows, i + 1, row_parts) - row,
             cut(n, kLanes, j + 1, column_parts) - column, k, left.from(row, 0),
             right.from(0, column), result.from(row, column));
  });
}

// Every array is [rows, states, heads, size]. With a null dq it sets `out`; otherwise `out` is the
// output's gradient, and it sets dq, dk and dv.
EXPORT void causal_attention(i64 threads, i64 rows, i64 states, i64 heads, i64 size, float* q,
                             float* k, float* v, float* out, float* dq, float* dk, float* dv) {
  const i64 stride = heads * size;
  in_parallel(threads, threads, [&](i64 t) {
    QueryBlock block(states, size);
    const i64 end = cut(rows * heads, 1, t + 1, threads);
    for (i64 head = cut(rows * heads, 1, t, threads); head < end; ++head) {
      const i64 offset = head / heads * states * stride + head % heads * size;
      const auto of = [&](float* array) { return Rows{array + offset, stride}; };
      for (i64 i = 0; dq && i < states; ++i)
        for (float* array : {dk, dv}) std::fill_n(of(array)[i], size, 0.0f);
      // The short block comes first, where there are few keys to waste its empty lanes on.
      for (i64 first = 0, count = (states - 1) % kQueries + 1; first < states;) {
        block.weigh(first, count, of(q), of(k));
        if (dq)
          block.backward(of(q), of(k), of(v), of(out), of(dq), of(dk), of(dv));
        else
          block.forward(of(v), of(out));
        first += count, count = kQueries;
      }
    }
  });
}

// q, k, v, out and by_distance are [rows, states, heads, size], and `seen` is [rows, keys]. Without
// by_distance there are no relative terms; by_type is [rows, queries, heads, 2].
EXPORT void full_attention(i64 threads, i64 rows, i64 queries, i64 heads, i64 size, i64 keys,
                           i64 ratio, i64 apart, i64 table_stride, float* q, float* k, float* v,
                           float* out, const bool* seen, float* by_distance, float* table,
                           float* by_type, const bool* differ) {
  const i64 stride = heads * size;
  in_parallel(threads, threads, [&](i64 t) {
    QueryBlock block(keys + ratio * kQueries, size);
    std::vector<float> close(2 * keys * size);  // a head's keys and values, which every block reads
    const Rows own_k{close.data(), size}, own_v = own_k.from(keys);
    const i64 end = cut(rows * heads, 1, t + 1, threads);
    for (i64 task = cut(rows * heads, 1, t, threads); task < end; ++task) {
      const i64 row = task / heads, head = task % heads;
      const auto of = [&](float* array, i64 states) {
        return Rows{array, stride}.from(row * states, head * size);
      };
      for (i64 key = 0; key < keys; ++key) {
        std::copy_n(of(k, keys)[key], size, own_k[key]);
        std::copy_n(of(v, keys)[key], size, own_v[key]);
      }
      const RelativeTerms terms{of(by_distance, queries),
                                Rows{table, size}.from(0, head * table_stride),
                                Rows{by_type, 2 * heads}.from(row * queries, 2 * head),
                                differ ? differ + row * queries * keys : nullptr,
                                queries, ratio, apart};
      for (i64 first = 0; first < queries; first += kQueries) {
        block.weigh(first, std::min(kQueries, queries - first), of(q, queries), own_k, keys,
                    seen + row * keys, by_distance ? &terms : nullptr);
        block.forward(own_v, of(out, queries));
      }
    }
  });
}

// In place. x (1 + tanh u) / 2 is x sigmoid(2u), here with no exponential that could overflow.
EXPORT void gelu_tanh(i64 threads, i64 size, float* data) {
  in_parallel(threads, threads, [&](i64 t) {
    const i64 end = cut(size, kLanes, t + 1, threads);
    for (i64 i = cut(size, kLanes, t, threads); i < end; i += kLanes) {
      const int count = static_cast<int>(std::min<i64>(kLanes, end - i));
      const Vec x = load(data + i, count), above = larger(splat(0), x);
      const Vec below = minus(x, above), magnitude = minus(above, below);
      const Vec slope = mul_add(mul(x, x), splat(-0.0713548163f), splat(-1.59576912f));
      const Vec small = exp_negative(mul(magnitude, slope));
      store(data + i, divide(mul_add(below, small, above), plus(small, splat(1))), count);
    }
  });
}
