// Attention, one head at a time, in which each query reads a range of keys.
//
// A block of queries lies across the vector lanes, so scores are stored [key][query] and the
// softmax runs down whole vectors, with no sum across lanes. Only the keys that some query of the
// block reads are scored, and the backward pass scores them again, so no square is ever held.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "gemm.h"
#include "matrix.h"
#include "threads.h"

namespace {

constexpr i64 kQueries = 2 * kLanes;  // in a block
constexpr float kSpent = 1e-12f;      // less of a stick counts as none, and so makes no denormal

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

// Query i reads the keys first[i] .. end[i] that are `seen`, which is null if all are. If none of
// them is, it reads them all.
struct KeyRanges {
  const i64 *first, *end;
  const bool* seen = nullptr;
};

// Funnel's terms for one head of one sequence, already scaled. See nn/attention/relative.py.
struct RelativeTerms {
  Rows by_distance, table, by_type;
  const bool* differ;  // [queries, keys], or null
  i64 queries, ratio, apart;
};

// The queries first .. first + count of one head. They are scored, weighed in one of three ways,
// and then go forward or backward.
class QueryBlock {
 public:
  QueryBlock(i64 size, i64 value_size)
      : size_(size), value_size_(value_size), scale_(1 / std::sqrt(static_cast<float>(size))),
        turned_(std::max(size, value_size) * kQueries) {}

  // Relative terms are for ranges of all the keys.
  void score(i64 first, i64 count, Rows q, Rows k, KeyRanges ranges, i64 keys,
             const RelativeTerms* terms = nullptr) {
    first_ = first, count_ = count, low_ = keys;
    i64 high = 0, shared_low = 0, shared_high = keys;
    for (i64 i = first; i < first + count; ++i) {
      low_ = std::min(low_, ranges.first[i]), shared_low = std::max(shared_low, ranges.first[i]);
      high = std::max(high, ranges.end[i]), shared_high = std::min(shared_high, ranges.end[i]);
    }
    low_ = std::max<i64>(low_, 0), keys_ = std::max<i64>(0, std::min(high, keys) - low_);
    make_room(keys_ + (terms ? terms->ratio * kQueries : 0));
    for (i64 i = 0; i < kQueries; ++i) {
      firsts_[i] = static_cast<float>(i < count ? ranges.first[first + i] - low_ : 0);
      ends_[i] = static_cast<float>(i < count ? ranges.end[first + i] - low_ : 0);
      sees_some_[i] = 1;
      if (!ranges.seen || i >= count) continue;
      const i64 from = std::clamp<i64>(ranges.first[first + i], 0, keys);
      const bool* end = ranges.seen + std::clamp<i64>(ranges.end[first + i], from, keys);
      sees_some_[i] = std::find(ranges.seen + from, end, true) != end;
    }
    against(k.from(low_), keys_, q, size_, weights_);
    if (terms) add(*terms);
    for (i64 key = 0; key < keys_; ++key) {
      if (low_ + key < shared_low || low_ + key >= shared_high) mask(key);
      for (i64 lane = 0; ranges.seen && !ranges.seen[low_ + key] && lane < count_; lane += kLanes) {
        float* w = weights_[key] + lane;
        store(w, if_below(splat(0), load(sees_some_ + lane), splat(-INFINITY), load(w)));
      }
    }
  }

  // Hides key i from query i.
  void hide_own() {
    for (i64 i = 0, key = first_ - low_; i < count_; ++i, ++key)
      if (0 <= key && key < keys_) weights_[key][i] = -INFINITY;
  }

  // A query that reads no key gets zeros.
  void softmax() {
    for (i64 lane = 0; lane < count_; lane += kLanes) {
      Vec top = splat(-1e30f), total = splat(0);
      for (i64 key = 0; key < keys_; ++key) top = larger(top, load(weights_[key] + lane));
      for (i64 key = 0; key < keys_; ++key) {
        float* w = weights_[key] + lane;
        const Vec weight = exp_negative(mul(minus(load(w), top), splat(scale_)));
        total = plus(total, weight);
        store(w, weight);
      }
      const Vec share = divide(splat(1), larger(splat(1), total));
      for (i64 key = 0; key < keys_; ++key)
        store(weights_[key] + lane, mul(load(weights_[key] + lane), share));
    }
  }

  // kernels/attention.py defines it. The last key of a range is the query's own.
  void break_stick() {
    for (i64 lane = 0; lane < count_; lane += kLanes) {
      Vec left = splat(1);
      const Vec own = minus(load(ends_ + lane), splat(1));
      for (i64 key = keys_ - 1; key >= 0; --key) {
        const Vec score = mul(load(weights_[key] + lane), splat(scale_));
        break_off(key, lane, if_below(splat(static_cast<float>(key)), own, score, splat(-INFINITY)), left);
      }
    }
  }

  // The two-sided kind, in which query i has key i for its own. `sides` has its two terms.
  void break_stick(Rows sides) {
    for (i64 lane = 0; lane < count_; lane += kLanes) {
      float terms[2][kLanes] = {};
      for (i64 i = 0; i < std::min<i64>(kLanes, count_ - lane); ++i)
        for (int side : {0, 1}) terms[side][i] = sides[first_ + lane + i][side];
      Vec left = splat(1);
      skew(weights_, lane, -INFINITY);
      store(weights_[first_ + lane - low_] + lane, splat(0));
      by_distance(lane, false, [&](i64 row, int side) {
        break_off(row, lane, mul_add(load(weights_[row] + lane), splat(scale_), load(terms[side])), left);
      });
      unskew(weights_, lane);
    }
  }

  void forward(Rows v, Rows out) const { mix(weights_, v, value_size_, out); }

  // A backward pass is `slopes`, then the method for its way of weighing, and then `backward`.
  void slopes(Rows v, Rows dout) { against(v.from(low_), keys_, dout, value_size_, slopes_); }

  void through_softmax() {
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
  }

  void through_stick() {
    weigh_slopes();
    for (i64 lane = 0; lane < count_; lane += kLanes) {
      Vec farther = splat(0);
      for (i64 key = 0; key < keys_; ++key) through_break(key, lane, farther);
    }
  }

  void through_stick(Rows dsides) {
    weigh_slopes();
    for (i64 lane = 0; lane < count_; lane += kLanes) {
      Vec farther = splat(0), left = splat(0), right = splat(0);
      skew(slopes_, lane, 0);
      by_distance(lane, true, [&](i64 row, int side) {
        Vec& sum = side ? right : left;
        sum = plus(sum, through_break(row, lane, farther));
      });
      unskew(slopes_, lane);
      float sums[2][kLanes];
      store(sums[0], left), store(sums[1], right);
      for (i64 i = 0; i < std::min<i64>(kLanes, count_ - lane); ++i)
        for (int side : {0, 1}) dsides[first_ + lane + i][side] = sums[side][i];
    }
  }

  // Sets these queries' rows of dq, and adds to dk and dv.
  void backward(Rows q, Rows k, Rows dout, Rows dq, Rows dk, Rows dv) const {
    mix(slopes_, k, size_, dq);
    spread(slopes_, q, size_, dk);
    spread(weights_, dout, value_size_, dv);
  }

 private:
  // Each table has kLanes spare rows at both ends, for `skew`.
  void make_room(i64 keys) {
    const i64 each = (keys + 2 * kLanes) * kQueries;
    if (space_.size() < 3 * each) space_ = Floats(std::max(3 * each, 2 * space_.size()));
    weights_ = {&space_[kLanes * kQueries], kQueries};
    slopes_ = {weights_.data + each, kQueries}, chances_ = {slopes_.data + each, kQueries};
  }

  void mask(i64 key) {
    const Vec at = splat(static_cast<float>(key)), never = splat(-INFINITY);
    for (i64 lane = 0; lane < count_; lane += kLanes) {
      const Vec early = if_below(at, load(ends_ + lane), load(weights_[key] + lane), never);
      store(weights_[key] + lane, if_below(at, load(firsts_ + lane), never, early));
    }
  }

  // A key takes its chance's share of what is `left` of the stick.
  void break_off(i64 row, i64 lane, Vec score, Vec& left) {
    const Vec small = exp_negative(mul(magnitude(score), splat(-1)));
    const Vec more = divide(splat(1), plus(small, splat(1))), less = mul(small, more);
    const Vec chance = if_below(score, splat(0), less, more);
    store(chances_[row] + lane, chance), store(weights_[row] + lane, mul(chance, left));
    left = mul(left, if_below(score, splat(0), more, less));
    left = if_below(left, splat(kSpent), splat(0), left);
  }

  void weigh_slopes() {
    for (i64 key = 0; key < keys_; ++key)
      multiply_by(slopes_[key], weights_[key], ceil_div(count_, kLanes) * kLanes);
  }

  // A higher score raises its own weight, and lowers all `farther` ones. Returns its gradient.
  Vec through_break(i64 row, i64 lane, Vec& farther) {
    const Vec own = load(slopes_[row] + lane);
    farther = plus(farther, own);
    const Vec slope = minus(own, mul(load(chances_[row] + lane), farther));
    store(slopes_[row] + lane, mul(slope, splat(scale_)));
    return slope;
  }

  // Calls each(row, side) for the rows of a skewed table: the nearest first, and of two as near
  // the right one, which is side 1. Or in just the opposite order.
  template <class Each>
  void by_distance(i64 lane, bool farthest_first, const Each& each) const {
    const i64 own = first_ + lane - low_, steps = 2 * std::max(own + kLanes, keys_ - own);
    for (i64 step = 0; step < steps; ++step) {
      const i64 at = farthest_first ? steps - 1 - step : step, distance = at / 2 + 1;
      const i64 row = at % 2 ? own - distance : own + distance;
      if (-kLanes < row && row < keys_) each(row, at % 2 == 0);
    }
  }

  // Moves lane i up by i rows, a bit of i at a time. A row then has the keys at one distance.
  void skew(Rows table, i64 lane, float beyond) const {
    for (i64 row = 0; row < kLanes; ++row)
      for (i64 spare : {-1 - row, keys_ + row}) store(table[spare] + lane, splat(beyond));
    for (int bit = 1; bit < kLanes; bit *= 2) shift(table[-kLanes] + lane, bit, kQueries, keys_ + kLanes);
  }

  void unskew(Rows table, i64 lane) const {
    for (int bit = 1; bit < kLanes; bit *= 2)
      shift(table[keys_ - 1] + lane, bit, -kQueries, keys_ + kLanes - 2 * bit);
  }

  // In the lanes whose number has this bit, each of the rows becomes the one `bit` steps on.
  static void shift(float* at, int bit, i64 step, i64 rows) {
    float bits[kLanes];
    for (int i = 0; i < kLanes; ++i) bits[i] = static_cast<float>(i & bit);
    const Vec marks = load(bits);
    for (; rows--; at += step) store(at, if_below(splat(0), marks, load(at + bit * step), load(at)));
  }

  // Adds the relative terms. Only the rows of the distance table that this block needs are scored:
  // each query's rows start `ratio` earlier than those of the query before it.
  void add(const RelativeTerms& terms) {
    const Rows distances = terms.table.from(terms.ratio * (terms.queries - first_ - count_));
    against(distances, terms.ratio * (count_ - 1) + keys_, terms.by_distance, size_, slopes_);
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
  void against(Rows by_key, i64 keys, Rows by_query, i64 size, Rows table) {
    const Rows from = by_query.from(first_), turned{turned_.data(), kQueries};
    const i64 whole_count = count_ / 8 * 8, whole_size = size / 8 * 8;
    const i64 lanes = ceil_div(count_, kLanes) * kLanes;
    for (i64 i = 0; i < whole_count; i += 8)
      for (i64 c = 0; c < whole_size; c += 8)
        transpose8(from[i] + c, from.stride, turned[c] + i, kQueries);
    for (i64 i = 0; i < lanes; ++i)
      for (i64 c = i < whole_count ? whole_size : 0; c < size; ++c)
        turned[c][i] = i < count_ ? from[i][c] : 0;
    small_product(keys, lanes, size, {by_key.data, by_key.stride, 1}, turned, table);
  }

  // out[query] = the sum over keys of table[key][query] by_key[key]
  void mix(Rows table, Rows by_key, i64 size, Rows out) const {
    small_product(count_, size, keys_, {table.data, 1, kQueries}, by_key.from(low_), out.from(first_));
  }

  // out[key] += the sum over queries of table[key][query] by_query[query]
  void spread(Rows table, Rows by_query, i64 size, Rows out) const {
    small_product(keys_, size, count_, {table.data, kQueries, 1}, by_query.from(first_),
                  out.from(low_), true);
  }

  const i64 size_, value_size_;
  const float scale_;
  i64 first_ = 0, count_ = 0;
  i64 low_ = 0, keys_ = 0;  // the tables are of the keys low .. low + keys
  float firsts_[kQueries], ends_[kQueries];  // of the ranges, counted from low
  float sees_some_[kQueries];
  Floats turned_, space_;
  Rows weights_, slopes_, chances_;
};

}  // namespace

// These are mirrored in structs.py.
enum Weighing : i64 { kBySoftmax, kByStick, kByTwoSidedStick };

// q and out are [rows, queries, heads, size], and k and v [rows, keys, key heads, size]. The size
// of v and out is value_size.
struct Attention {
  i64 rows, queries, heads, size, keys, key_heads, value_size;
  i64 to_next_first, to_next_end, skips_own;  // the first two are 0 where all rows share the ranges
  Weighing weighing;
  float *q, *k, *v;
  float* sides;            // [rows, queries, heads, 2], if two-sided
  const i64 *first, *end;  // [rows, queries]
  const bool* seen;        // [rows, keys], or null
  i64 ratio, apart, table_stride;
  float *by_distance, *table, *by_type;  // Funnel's terms, or null; by_type is shaped as sides
  const bool* differ;                    // [rows, queries, keys], or null
};

struct AttentionGradients {
  float *q, *k, *v, *sides;  // those of k and v are for each head of the queries
};

namespace {

// Without `grads` it sets `out`. With them, `out` is the output's gradient.
inline void attend_in_ranges(i64 threads, const Attention& a, float* out,
                             const AttentionGradients* grads) {
  const i64 heads = a.rows * a.heads, blocks = ceil_div(a.queries, kQueries);
  // A backward pass sums over a head's queries, so only a forward one shares them among threads.
  const i64 parts = grads || heads >= 4 * threads ? 1 : std::min(threads, blocks);
  in_parallel(heads * parts, threads, [&](i64 task) {
    const i64 row = task / parts / a.heads, head = task / parts % a.heads;
    const auto of = [&](float* array, i64 states, i64 size) {
      return Rows{array, a.heads * size}.from(row * states, head * size);
    };
    const auto by_query = [&](float* array) { return of(array, a.queries, a.size); };
    const Rows outs = of(out, a.queries, a.value_size);
    const i64 both = a.keys * (a.size + a.value_size), own = head / (a.heads / a.key_heads);
    const Floats close(grads ? 2 * both : both);  // what every block of the head reads
    const Rows k{close.data(), a.size}, v{k[a.keys], a.value_size};
    const Rows dk{v[a.keys], a.size}, dv{dk[a.keys], a.value_size};
    for (const auto& [from, to] : {std::pair{a.k, k}, {a.v, v}}) {
      const Rows all{from, a.key_heads * to.stride};
      copy_rows(all.from(row * a.keys, own * to.stride), to, a.keys, to.stride);
    }
    if (grads) std::fill_n(dk.data, both, 0.0f);
    const KeyRanges ranges{a.first + row * a.to_next_first, a.end + row * a.to_next_end,
                           a.seen ? a.seen + row * a.keys : nullptr};
    const RelativeTerms terms{by_query(a.by_distance),
                              Rows{a.table, a.size}.from(0, head * a.table_stride),
                              of(a.by_type, a.queries, 2),
                              a.differ ? a.differ + row * a.queries * a.keys : nullptr,
                              a.queries, a.ratio, a.apart};
    QueryBlock block(a.size, a.value_size);
    for (i64 number = task % parts; number < blocks; number += parts) {
      // The short block comes first, where a causal head has few keys to waste its empty lanes on.
      const i64 end = a.queries - (blocks - 1 - number) * kQueries;
      const i64 first = std::max<i64>(0, end - kQueries);
      block.score(first, end - first, by_query(a.q), k, ranges, a.keys, a.table ? &terms : nullptr);
      if (a.skips_own) block.hide_own();
      if (a.weighing == kBySoftmax) block.softmax();
      if (a.weighing == kByStick) block.break_stick();
      if (a.weighing == kByTwoSidedStick) block.break_stick(of(a.sides, a.queries, 2));
      if (!grads) {
        block.forward(v, outs);
        continue;
      }
      block.slopes(v, outs);
      if (a.weighing == kBySoftmax) block.through_softmax();
      if (a.weighing == kByStick) block.through_stick();
      if (a.weighing == kByTwoSidedStick) block.through_stick(of(grads->sides, a.queries, 2));
      block.backward(by_query(a.q), k, outs, by_query(grads->q), dk, dv);
    }
    if (!grads) return;
    copy_rows(dk, of(grads->k, a.keys, a.size), a.keys, a.size);
    copy_rows(dv, of(grads->v, a.keys, a.value_size), a.keys, a.value_size);
  });
}

}  // namespace
