// Dense layers and tables, whatever the form of their weights.
#pragma once

#include <initializer_list>

#include "few.h"
#include "int8.h"
#include "rowwise.h"

namespace {

// Up to so many rows, weights are read without packing. A row's result is then the same to the
// bit whichever rows are beside it, which drafts rely on. As FEW_ROWS in dense.py.
constexpr i64 kFewRows = 32;

inline Array<Rounded> rounded(i64 threads, i64 rows, const Matrix& w, Rows x) {
  Array<Rounded> all(rows * w.blocks());
  for_rows(threads, rows, w.inputs,
           [&](i64, i64 row) { round_row(x[row], w.inputs, &all[row * w.blocks()]); });
  return all;
}

struct Application {
  const Matrix& layer;
  const float* x;  // [rows, inputs]
  float* y;        // [rows, outputs]
};

// Up to three layers at once, so that the threads synchronise only once.
inline void apply_weights(i64 threads, i64 rows, std::initializer_list<Application> all) {
  Array<Rounded> held[3];
  const Rounded* inputs[3] = {};
  i64 macs = 0, at = 0;
  for (const auto& [w, x, y] : all) {
    macs += rows * w.inputs * w.outputs;
    if (w.bytes && at && inputs[at - 1] && all.begin()[at - 1].x == x) {
      inputs[at] = inputs[at - 1];
    } else if (w.bytes) {
      held[at] = rounded(threads, rows, w, {const_cast<float*>(x), w.inputs});
      inputs[at] = held[at].data();
    }
    ++at;
  }
  const i64 parts = threads_for(macs, threads);
  in_parallel(parts, parts, [&](i64 t) {
    const Rounded* const* input = inputs;
    for (const auto& [w, x, y] : all) {
      const i64 first = cut(w.outputs, 64, t, parts), last = cut(w.outputs, 64, t + 1, parts);
      if (w.bytes) {
        int8_product(rows, w, first, last, {*input}, {y, w.outputs});
      } else if (rows > kFewRows) {
        const Operand left{{const_cast<float*>(x), w.inputs}}, right{{w.values, w.inputs}, true};
        const Result result{{y, w.outputs}, false, nullptr, nullptr, {}, w.bias};
        multiply(rows, last - first, w.inputs, left, right.from(0, first), result.from(0, first));
      } else if (w.halves) {
        dots(rows, w, w.halves, first, last, x, y);
      } else {
        dots(rows, w, w.values, first, last, x, y);
      }
      ++input;
    }
  });
}

// The same, with what the layers' adapters add.
inline void apply(i64 threads, i64 rows, std::initializer_list<Application> all) {
  apply_weights(threads, rows, all);
  for (const auto& [w, x, y] : all) {
    if (!w.adapter) continue;
    const Floats low(rows * w.adapter[0].outputs), added(rows * w.outputs);
    apply_weights(threads, rows, {{w.adapter[0], x, low.data()}});
    apply_weights(threads, rows, {{w.adapter[1], low.data(), added.data()}});
    add_scaled(y, added.data(), 1, added.size());
  }
}

// x += scale times one row of a table.
inline void add_entry(const Matrix& table, i64 row, float scale, float* x) {
  for (i64 j = 0; j < table.inputs; ++j)
    x[j] += scale * (table.bytes ? int8_weight(table, row, j) : table.values[row * table.inputs + j]);
}

}  // namespace
