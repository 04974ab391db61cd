// The kernel's C interface: experts, dense products, attention, row-wise maps, a decoding block.
//
// Work is cut so that no two tasks write the same number and every sum has a fixed order. So
// there are no locks and no per-thread outputs, and results do not depend on the thread count.
#include <vector>

#include "attention.h"
#include "block.h"
#include "experts.h"
#include "few.h"
#include "gemm.h"
#include "rowwise.h"
#include "threads.h"

#if defined(_WIN32)
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

EXPORT void experts_forward(const Problem* problem, float* y) { expert_product(*problem, y); }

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
    const Weights up{p.first, p.in_width, p.first_width()}, down{p.second, f, p.out_width};
    const Rows hidden{p.hidden, p.kept_width()}, dhidden{grad_hidden, p.kept_width()};
    const Rows active = p.activations(p.hidden), dactive = p.activations(grad_hidden);
    expand(p, s, dy, down.transpose(), dactive, [&](i64 r) {
      dgate[r] = dot(active[r], dactive[r], f);
      differentiate_route(p, hidden[r], s.gate[r], dhidden[r]);
    });
    weight_gradient(p, s, active, {dy, false, s.gate.data()}, {grad_second, f, p.out_width}, add);
    weight_gradient(p, s, x, {dhidden}, {grad_first, up.depth, up.width}, add);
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

// Every array is [batch, sequence, heads, size]. With a null dq it sets `out`; otherwise `out` is
// the output's gradient, and it sets dq, dk and dv.
EXPORT void causal_attention(i64 threads, i64 rows, i64 states, i64 heads, i64 size, float* q,
                             float* k, float* v, float* out, float* dq, float* dk, float* dv) {
  const i64 stride = heads * size;
  in_parallel(threads, threads, [&](i64 t) {
    QueryBlock block(states, size);
    std::vector<float> close(4 * states * size);  // a head's k, v, dk and dv, for all its blocks
    const Rows own_k{close.data(), size}, own_v = own_k.from(states);
    const Rows own_dk = own_v.from(states), own_dv = own_dk.from(states);
    const i64 end = cut(rows * heads, 1, t + 1, threads);
    for (i64 head = cut(rows * heads, 1, t, threads); head < end; ++head) {
      const i64 offset = head / heads * states * stride + head % heads * size;
      const auto of = [&](float* array) { return Rows{array + offset, stride}; };
      copy_rows(of(k), own_k, states, size), copy_rows(of(v), own_v, states, size);
      if (dq) std::fill_n(own_dk.data, 2 * states * size, 0.0f);
      // The short block comes first, where there are few keys to waste its empty lanes on.
      for (i64 first = 0, count = (states - 1) % kQueries + 1; first < states;) {
        block.weigh(first, count, of(q), own_k);
        if (dq)
          block.backward(of(q), own_k, own_v, of(out), of(dq), own_dk, own_dv);
        else
          block.forward(own_v, of(out));
        first += count, count = kQueries;
      }
      if (dq) copy_rows(own_dk, of(dk), states, size), copy_rows(own_dv, of(dv), states, size);
    }
  });
}

// q, k, v, out and by_distance are [batch, sequence, heads, size], and `seen` is [batch, keys].
// Without by_distance there are no relative terms; by_type is [batch, queries, heads, 2].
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
      copy_rows(of(k, keys), own_k, keys, size), copy_rows(of(v, keys), own_v, keys, size);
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

// With a null dy it sets `out` to the result; otherwise to x's gradient, and dweight too.
EXPORT void row_norm(i64 threads, const RowNorm* norm, const float* x, const float* dy, float* out,
                     float* dweight) {
  dy ? norm_backward(threads, *norm, x, dy, out, dweight) : norm_forward(threads, *norm, x, out);
}

// Forward or backward, as row_norm is. x is [batch, sequence, width] and taps [span, width].
EXPORT void convolve(i64 threads, i64 rows, i64 states, i64 width, i64 span, const float* x,
                     const float* taps, const float* dy, float* out, float* dtaps) {
  std::vector<float> sums(dy ? kGroups * span * width : 0);
  for_rows(threads, rows * states, width, [&](i64 group, i64 row) {
    const i64 at = row * width, before = std::min(span, row % states + 1);
    if (!dy) return convolve_row(x + at, -width, taps, before, width, out + at);
    convolve_row(dy + at, width, taps, std::min(span, states - row % states), width, out + at);
    for (i64 k = 0; k < before; ++k)
      for_lanes(width, [&](i64 j, int count) {
        float* sum = &sums[(group * span + k) * width + j];
        const Vec slope = load(dy + at + j, count), value = load(x + at - k * width + j, count);
        store(sum, mul_add(slope, value, load(sum, count)), count);
      });
  });
  sum_groups(sums, dtaps);
}

// Forward or backward, as row_norm is.
EXPORT void squared_relu(i64 threads, i64 size, const float* x, const float* dy, float* out) {
  constexpr i64 kRow = 1024;
  for_rows(threads, ceil_div(size, kRow), kRow, [&](i64, i64 row) {
    for_lanes(std::min(kRow, size - row * kRow), [&](i64 j, int count) {
      const i64 at = row * kRow + j;
      const Vec relu = larger(splat(0), load(x + at, count));
      store(out + at, mul(relu, dy ? mul(load(dy + at, count), splat(2)) : relu), count);
    });
  });
}

EXPORT void row_log_sum_exp(i64 threads, i64 rows, i64 width, const float* x, float* totals) {
  for_rows(threads, rows, width, [&](i64, i64 r) { totals[r] = log_sum_exp(x + r * width, width); });
}

// dx = scale * (softmax - one-hot target). A row whose target is negative gets zeros.
EXPORT void entropy_gradient(i64 threads, i64 rows, i64 width, const float* x, const float* totals,
                             const i64* targets, float* dx, float scale) {
  for_rows(threads, rows, width, [&](i64, i64 row) {
    const Vec total = splat(totals[row]), factor = splat(targets[row] < 0 ? 0 : scale);
    for_lanes(width, [&](i64 j, int count) {
      const i64 at = row * width + j;
      store(dx + at, mul(exp_negative(minus(load(x + at, count), total)), factor), count);
    });
    if (targets[row] >= 0) dx[row * width + targets[row]] -= scale;
  });
}

// In place.
EXPORT void gelu_tanh(i64 threads, i64 size, float* data) {
  in_parallel(threads, threads, [&](i64 t) {
    const i64 begin = cut(size, kLanes, t, threads), end = cut(size, kLanes, t + 1, threads);
    transform(data + begin, end - begin, [](Vec v) { return gelu_tanh(v); });
  });
}

// y (rows x outputs) = x (rows x inputs) times the layer's weights, which are not packed first.
EXPORT void few_product(i64 threads, i64 rows, const Dense* layer, const float* x, float* y) {
  apply(threads, rows, {{*layer, x, y}});
}

// Copies floats as bfloat16. Returns false, perhaps early, if that would lose a bit.
EXPORT bool copy_as_bf16(i64 threads, i64 size, const std::uint32_t* from, BFloat16* to) {
  constexpr i64 kChunk = 1 << 15;
  std::atomic<bool> exact{true};
  in_parallel(ceil_div(size, kChunk), threads, [&](i64 t) {
    if (!exact) return;
    std::uint32_t bits = 0;
    for (i64 i = t * kChunk, end = std::min(size, i + kChunk); i < end; ++i)
      to[i] = static_cast<BFloat16>(from[i] >> 16), bits |= from[i];
    if (bits & 0xffff) exact = false;
  });
  return exact;
}

// x and y are [batch, sequence, width].
EXPORT void visit_block(i64 threads, const Block* block, const Place* place, const float* x,
                        float* y) {
  Visit(threads, *block, *place).run(x, y);
}

// The distance between two vectors after each is scaled to unit length.
EXPORT float turn(i64 size, const float* a, const float* b) {
  const auto to_unit = [&](const float* x) { return 1 / std::max(std::sqrt(dot(x, x, size)), 1e-12f); };
  const float for_a = to_unit(a), for_b = to_unit(b);
  Floats gap(size);
  for (i64 j = 0; j < size; ++j) gap[j] = a[j] * for_a - b[j] * for_b;
  return std::sqrt(dot(gap.data(), gap.data(), size));
}
