// The kernel's C interface: experts, dense products, attention, row-wise maps, and decoding.
//
// Work is cut so that no two tasks write the same number and every sum has a fixed order. So
// there are no locks and no per-thread outputs, and results do not depend on the thread count.
#include <vector>

#include "attention.h"
#include "block.h"
#include "decoder.h"
#include "experts.h"
#include "gemm.h"
#include "layers.h"
#include "rowwise.h"
#include "shifted.h"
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
  const i64 f = p.second.inputs, in_width = p.first.inputs;
  const Rows x{p.x, in_width, s.in_row.data()}, dx{grad_x, in_width, s.in_row.data()};
  const Rows dy{grad_y, p.out_width(), s.out_row.data()};
  std::vector<float> dgate(p.routes);
  if (!p.second.outputs) {
    // A gate's gradient is (dy W^T) . x, so the forward pass had nothing to keep for it.
    const Weights w = Weights::of(p.first);
    combine(p, s, dy, w.transpose(), {dx, true, s.gate.data(), dgate.data(), x}, p.in_rows);
    weight_gradient(p, s, x, {dy, false, s.gate.data()}, {grad_first, w.depth, w.width}, add);
  } else {
    const Weights up = Weights::of(p.first), down = Weights::of(p.second);
    const Rows hidden{p.hidden, p.kept_width()}, dhidden{grad_hidden, p.kept_width()};
    const Rows active = p.activations(p.hidden), dactive = p.activations(grad_hidden);
    expand(p, s, dy, down.transpose(), dactive, [&](i64 r) {
      dgate[r] = dot(active[r], dactive[r], f);
      differentiate_route(p, hidden[r], s.gate[r], dhidden[r]);
    });
    weight_gradient(p, s, active, {dy, false, s.gate.data()}, {grad_second, f, down.width}, add);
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

EXPORT void attention(i64 threads, const Attention* problem, float* out,
                      const AttentionGradients* grads) {
  attend_in_ranges(threads, *problem, out, grads);
}

// With a null dy it sets `out` to the result; otherwise to q's gradient, and the others too.
EXPORT void shifted_attention(i64 threads, const Shifted* problem, const float* dy, float* out,
                              float* dk, float* dv, float* dbias) {
  attend_shifted(threads, *problem, dy, out, dk, dv, dbias);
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

// y (rows x outputs) = x (rows x inputs) times the layer's weights.
EXPORT void apply_layer(i64 threads, i64 rows, const Matrix* layer, const float* x, float* y) {
  apply(threads, rows, {{*layer, x, y}});
}

// Fills a matrix's bytes and scales from its floats or halves.
EXPORT void quantise(i64 threads, const Matrix* w) {
  in_parallel(w->panels(), threads, [&](i64 panel) {
    w->halves ? quantise_panel(w->halves, *w, panel) : quantise_panel(w->values, *w, panel);
  });
}

// Copies floats as bfloat16. Returns false, perhaps early, if that would lose a bit. Unless `to`
// is new, a chunk that is there already is only read.
EXPORT bool copy_as_bf16(i64 threads, i64 size, const std::uint32_t* from, BFloat16* to,
                         bool is_new) {
  constexpr i64 kChunk = 1 << 15;
  std::atomic<bool> exact{true};
  in_parallel(ceil_div(size, kChunk), threads, [&](i64 t) {
    if (!exact) return;
    const i64 first = t * kChunk, end = std::min(size, first + kChunk);
    std::uint32_t bits = 0, differences = is_new;
    if (!is_new)
      for (i64 i = first; i < end; ++i) differences |= from[i] ^ std::uint32_t{to[i]} << 16;
    if (differences)
      for (i64 i = first; i < end; ++i) to[i] = static_cast<BFloat16>(from[i] >> 16), bits |= from[i];
    if (bits & 0xffff) exact = false;
  });
  return exact;
}

// Where a padded batch goes in the KV cache. Mirrored in structs.py.
struct Place {
  i64 rows, size, stride, to_next_row;
  const i64* count;     // [rows] the number of real states; padding follows them
  const i64* index;     // [rows, size] positions in the cache
  const float* scales;  // of the two sublayers' updates, or null
  Store store;          // the first row's, at this visit
};

// x and y are [rows, size, width]. Padding costs nothing, and passes through unchanged.
EXPORT void visit_block(i64 threads, const Block* block, const Place* place, float* x, float* y) {
  const i64 width = block->width;
  std::vector<i64> real;
  States states;
  for (i64 row = 0; row < place->rows; ++row)
    for (i64 at = row * place->size; at < row * place->size + place->count[row]; ++at) {
      real.push_back(at), states.push_back({place->store, place->index[at]});
      states.back().store.data += row * place->to_next_row;
    }
  const Floats packed(real.size() * width), angles = with_angles(threads, *block, place->stride, states);
  copy_rows({x, width, real.data()}, {packed.data(), width}, real.size(), width);
  Visit(threads, *block, states, 0, place->scales).run(packed.data());
  std::copy_n(x, place->rows * place->size * width, y);
  copy_rows({packed.data(), width}, {y, width, real.data()}, real.size(), width);
}

EXPORT void decode(i64 threads, const Model* model, i64 sequences, const Reading* readings,
                   const i64* ids, const i64* pairs, float* logits) {
  Decoder(threads, *model, readings, sequences).run(ids, pairs, logits);
}

EXPORT float turn(i64 size, const float* a, const float* b) { return turn_between(a, b, size); }
