// Softmax attention, one head at a time: causal, or bidirectional for inference.
//
// A block of queries lies across the vector lanes, so scores are stored [key][query] and the
// softmax runs down whole vectors, with no sum across lanes.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "gemm.h"

namespace {

constexpr i64 kQueries = 2 * kLanes;  // in a block

// Element (i, k) is at data[i * down + k * across].
struct Strided {
  const float* data;
  i64 down, across;
};

// out (m x width) = or += a (m x depth) times b (depth x width), with no operand packed.
template <int Vectors>
void small_columns(i64 m, int width, i64 depth, Strided a, Rows b, Rows out, bool add) {
  const int last = width - (Vectors - 1) * kLanes;
  for (i64 row = 0; row < m; row += kTileRows) {
    Vec sums[kTileRows][Vectors];
    const float* left[kTileRows];
    for (int i = 0; i < kTileRows; ++i) {
      left[i] = a.data + std::min(row + i, m - 1) * a.down;
      for (int v = 0; v < Vectors; ++v) sums[i][v] = splat(0);
    }
    for (i64 k = 0; k < depth; ++k) {
      Vec right[Vectors];
      for (int v = 0; v < Vectors; ++v) {
        const float* from = b.data + k * b.stride + v * kLanes;
        right[v] = v == Vectors - 1 ? load(from, last) : load(from);
      }
      for (int i = 0; i < kTileRows; ++i) {
        const Vec value = splat(left[i][k * a.across]);
        for (int v = 0; v < Vectors; ++v) sums[i][v] = mul_add(value, right[v], sums[i][v]);
      }
    }
    for (int i = 0; i < kTileRows; ++i)
      for (int v = 0; v < Vectors && row + i < m; ++v) {
        float* to = out.data + (row + i) * out.stride + v * kLanes;
        const int count = v == Vectors - 1 ? last : kLanes;
        store(to, add ? plus(sums[i][v], load(to, count)) : sums[i][v], count);
      }
  }
}

inline void small_product(i64 m, i64 n, i64 depth, Strided a, Rows b, Rows out, bool add = false) {
  for (i64 j = 0; j < n; j += 2 * kLanes) {
    const int width = static_cast<int>(std::min<i64>(2 * kLanes, n - j));
    const auto columns = width > kLanes ? small_columns<2> : small_columns<1>;
    columns(m, width, depth, a, b.from(0, j), out.from(0, j), add);
  }
}

inline void copy_rows(Rows from, Rows to, i64 rows, i64 width) {
  for (i64 i = 0; i < rows; ++i) std::copy_n(from[i], width, to[i]);
}

// Funnel's terms for one head of one sequence, already scaled. nn/relative.py explains them.
struct RelativeTerms {
  Rows by_distance, table, by_type;
  const bool* differ;  // [queries, keys], or null
  i64 queries, ratio, apart;
};

// The queries first .. first + count of one head.
class QueryBlock {
 public:
  QueryBlock(i64 states, i64 size)
      : size_(size),
        scale_(1 / std::sqrt(static_cast<float>(size))),
        space_((2 * states + size) * kQueries),
        weights_{space_.data(), kQueries},
        slopes_{weights_[states], kQueries},
        turned_{slopes_[states], kQueries} {}

  // Computes the causal softmax weights. The backward pass recomputes them, so none are stored.
  void weigh(i64 first, i64 count, Rows q, Rows k) {
    first_ = first, count_ = count, keys_ = first + count;
    against(k, keys_, q, weights_);
    for (i64 key = first + 1; key < keys_; ++key) std::fill_n(weights_[key], key - first, -INFINITY);
    softmax();
  }

  // The softmax weights over all keys that are `seen`. With relative terms, the block must have
  // been constructed with room for keys + ratio * kQueries positions.
  void weigh(i64 first, i64 count, Rows q, Rows k, i64 keys, const bool* seen,
             const RelativeTerms* terms) {
    first_ = first, count_ = count, keys_ = keys;
    against(k, keys, q, weights_);
    if (terms) add(*terms);
    for (i64 key = 0; key < keys; ++key)
      if (!seen[key]) std::fill_n(weights_[key], kQueries, -INFINITY);
    softmax();
  }

  void forward(Rows v, Rows out) const { mix(weights_, v, out); }

  // Sets these queries' rows of dq, and adds to dk and dv.
  void backward(Rows q, Rows k, Rows v, Rows dout, Rows dq, Rows dk, Rows dv) {
    against(v, keys_, dout, slopes_);
    for (i64 lane = 0; lane < count_; lane += kLanes) {
      Vec mean = splat(0);
      for (i64 key = 0; key < keys_; ++key)
        mean = mul_add(load(weights_[key] + lane), load(slopes_[key] + lane), mean);
      for (i64 key = 0; key < keys_; ++key) {
        float* slope = slopes_[key] + lane;
        const Vec weight = mul(load(weights_[key] + lane), splat(scale_));
        store(slope, mul(minus(load(slope), mean), weight));
      }
    }
    mix(slopes_, k, dq);
    spread(slopes_, q, dk);
    spread(weights_, dout, dv);
  }

 private:
  void softmax() {
    for (i64 lane = 0; lane < count_; lane += kLanes) {
      Vec top = splat(-INFINITY), total = splat(0);
      for (i64 key = 0; key < keys_; ++key) top = larger(top, load(weights_[key] + lane));
      for (i64 key = 0; key < keys_; ++key) {
        float* w = weights_[key] + lane;
        const Vec weight = exp_negative(mul(minus(load(w), top), splat(scale_)));
        total = plus(total, weight);
        store(w, weight);
      }
      const Vec share = divide(splat(1), total);
      for (i64 key = 0; key < keys_; ++key)
        store(weights_[key] + lane, mul(load(weights_[key] + lane), share));
    }
  }

  // Adds the relative terms. Only the rows of the distance table that this block needs are scored:
  // each query's rows start `ratio` earlier than those of the query before it.
  void add(const RelativeTerms& terms) {
    const Rows distances = terms.table.from(terms.ratio * (terms.queries - first_ - count_));
    against(distances, terms.ratio * (count_ - 1) + keys_, terms.by_distance, slopes_);
    const float unscale = 1 / scale_;
    for (i64 i = 0; i < count_; ++i) {
      const float* own = slopes_[terms.ratio * (count_ - 1 - i)] + i;
      const float* types = terms.by_type[first_ + i];
      const bool* differ = terms.differ ? terms.differ + (first_ + i) * keys_ : nullptr;
      float* scores = weights_.data + i;
      for (i64 key = terms.apart; key < keys_; ++key)
        scores[key * kQueries] += unscale * (own[key * kQueries] + types[differ && differ[key]]);
    }
  }

  // table[key][query] = by_key[key] . by_query[query]
  void against(Rows by_key, i64 keys, Rows by_query, Rows table) {
    const Rows from = by_query.from(first_);
    const i64 whole_count = count_ / 8 * 8, whole_size = size_ / 8 * 8;
    const i64 lanes = ceil_div(count_, kLanes) * kLanes;
    for (i64 i = 0; i < whole_count; i += 8)
      for (i64 c = 0; c < whole_size; c += 8)
        transpose8(from[i] + c, from.stride, turned_[c] + i, kQueries);
    for (i64 i = 0; i < lanes; ++i)
      for (i64 c = i < whole_count ? whole_size : 0; c < size_; ++c)
        turned_[c][i] = i < count_ ? from[i][c] : 0;
    small_product(keys, lanes, size_, {by_key.data, by_key.stride, 1}, turned_, table);
  }

  // out[query] = the sum over keys of table[key][query] by_key[key]
  void mix(Rows table, Rows by_key, Rows out) const {
    small_product(count_, size_, keys_, {table.data, 1, kQueries}, by_key, out.from(first_));
  }

  // out[key] += the sum over queries of table[key][query] by_query[query]
  void spread(Rows table, Rows by_query, Rows out) const {
    small_product(keys_, size_, count_, {table.data, kQueries, 1}, by_query.from(first_), out, true);
  }

  i64 size_, first_ = 0, count_ = 0, keys_ = 0;
  float scale_;
  std::vector<float> space_;
  Rows weights_, slopes_, turned_;
};

}  // namespace
