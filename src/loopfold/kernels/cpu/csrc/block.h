// One visit of a causal block by some states, each with a KV cache, in a single call. It equals
// nn/block.py, whose hundred small operators cost more than their arithmetic when decoding.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "attention.h"
#include "experts.h"
#include "layers.h"
#include "rowwise.h"

// These are mirrored in structs.py.
struct Norm {
  const float* weight;  // null for no norm
  const float* bias;    // null for an RMS norm
  i64 size;
  double eps;
};

enum Weighting : i64 { kSigmoid, kSoftmax, kSoftmaxOfChosen };

struct Experts {
  i64 count, active;  // per head. A count of 0 means that the block has no such experts
  Weighting weighting;
  Matrix router;  // without one, each head has a single expert
  Matrix first, second;
};

enum Placement : i64 { kPre, kPost, kPeri };
enum Activation : i64 { kRelu, kRelu2, kGelu, kGeluTanh, kSilu };
enum Mixer : i64 { kAttention, kStickBreaking, kConvolution };  // whose gate is `query`

struct Block {
  i64 width, heads, size, rotated_pairs, unit_heads;
  i64 span;  // of a window or a convolution, or else 0
  Mixer mixer;
  Placement placement;
  Activation activation;
  const float* taps;          // [span, width]
  const double* frequencies;  // [rotated_pairs]
  Norm attention_norm, feed_forward_norm, query_norm, key_norm;
  Matrix query, key, value, output, gate, up, down;
  Experts value_experts, output_experts, feed_forward_experts;
};

// One sequence's part of a stage's cache. A head's keys or values are [capacity, head size].
struct Store {
  float* data;
  i64 capacity, to_values, to_next_visit;
};

namespace {

struct State {
  Store store;
  i64 index;                      // among the states of its sequence
  const float* angles = nullptr;  // the cosines of its position, and then the sines
};
using States = std::vector<State>;

// Gives the states their angles, which live in the result.
inline Floats with_angles(i64 threads, const Block& block, i64 stride, States& states) {
  const i64 pairs = block.rotated_pairs;
  Floats all(states.size() * 2 * pairs);
  for_rows(threads, states.size(), 16 * pairs, [&](i64, i64 i) {
    float* own = all.data() + i * 2 * pairs;
    for (i64 j = 0; j < pairs; ++j) {
      const double angle = static_cast<double>(states[i].index * stride) * block.frequencies[j];
      own[j] = static_cast<float>(std::cos(angle));
      own[pairs + j] = static_cast<float>(std::sin(angle));
    }
    states[i].angles = own;
  });
  return all;
}

template <class Function>
void transform(float* x, i64 n, const Function& f) {
  for_lanes(n, [&](i64 j, int count) { store(x + j, f(load(x + j, count)), count); });
}

inline void scale_to_unit(float* x, i64 n, double eps) {
  const Vec factor = splat(unit_factor(x, n, eps));
  transform(x, n, [&](Vec v) { return mul(v, factor); });
}

// In place, on n floats that are one or several of the norm's rows.
inline void normalise(const Norm& norm, float* x, i64 n) {
  for (const float* end = x + n; norm.weight && x < end; x += norm.size) {
    if (norm.bias) {
      const Vec mean = splat(static_cast<float>(std::accumulate(x, x + norm.size, 0.0) / norm.size));
      transform(x, norm.size, [&](Vec v) { return minus(v, mean); });
    }
    const Vec factor = splat(unit_factor(x, norm.size, norm.eps));
    for_lanes(norm.size, [&](i64 j, int count) {
      const Vec bias = norm.bias ? load(norm.bias + j, count) : splat(0);
      const Vec unit = mul(load(x + j, count), factor);
      store(x + j, mul_add(unit, load(norm.weight + j, count), bias), count);
    });
  }
}

inline void activate(Activation kind, float* x, i64 n) {
  const auto relu = [](Vec v) { return larger(splat(0), v); };
  switch (kind) {
    case kRelu: return transform(x, n, relu);
    case kRelu2: return transform(x, n, [&](Vec v) { return mul(relu(v), relu(v)); });
    case kGeluTanh: return transform(x, n, [](Vec v) { return gelu_tanh(v); });
    case kSilu: return transform(x, n, [](Vec v) { return self_gated(v, splat(1)); });
    case kGelu:
      for (i64 j = 0; j < n; ++j) x[j] *= 0.5f * (1 + std::erf(x[j] * 0.707106781f));
  }
}

class Visit {
 public:
  // The states of one sequence are neighbours, and in order. `scales` may be null.
  Visit(i64 threads, const Block& block, const States& states, i64 visit, const float* scales)
      : threads_(threads), b_(block), states_(states), n_(states.size()), visit_(visit),
        scales_(scales) {}

  // Updates x [states, width].
  void run(float* x) const {
    if (n_ == 0) return;
    const auto mixer = b_.mixer == kConvolution ? &Visit::convolution : &Visit::attention;
    sublayer(x, 0, b_.attention_norm, mixer);
    sublayer(x, 1, b_.feed_forward_norm, &Visit::feed_forward);
  }

 private:
  static constexpr i64 kBlockFrom = 8;  // queries of one sequence, which then attend together

  template <class Each>
  void for_states(i64 work, const Each& each) const {
    for_rows(threads_, n_, work, [&](i64, i64 i) { each(i); });
  }

  void sublayer(float* x, int number, const Norm& norm,
                Floats (Visit::*layer)(float*, float*) const) const {
    const i64 width = b_.width;
    const bool is_post = b_.placement == kPost;
    const Floats normed(is_post ? 0 : n_ * width);
    if (!is_post)
      for_states(width, [&](i64 i) {
        std::copy_n(x + i * width, width, &normed[i * width]);
        normalise(norm, &normed[i * width], width);
      });
    float* routing = is_post ? x : normed.data();
    const Floats update = (this->*layer)(routing, b_.placement == kPeri ? x : routing);
    for_states(width, [&](i64 i) {
      add_scaled(x + i * width, &update[i * width], scales_ ? scales_[number] : 1, width);
      if (is_post) normalise(norm, x + i * width, width);
    });
  }

  // With both experts and a dense MLP, that is the experts which are always on.
  Floats feed_forward(float* routing, float* x) const {
    if (!b_.feed_forward_experts.count) return dense(x);
    Floats y = routed(b_.feed_forward_experts, routing, 1, x, n_, n_);
    if (b_.up.outputs) {
      const Floats shared = dense(x);
      for_states(b_.width, [&](i64 i) {
        add_scaled(&y[i * b_.width], &shared[i * b_.width], 1, b_.width);
      });
    }
    return y;
  }

  Floats dense(float* x) const {
    const i64 hidden = b_.up.outputs;
    Floats gate(n_ * b_.gate.outputs), up(n_ * hidden), y(n_ * b_.width);
    apply(threads_, n_, {{b_.gate, x, gate.data()}, {b_.up, x, up.data()}});
    for_states(4 * hidden, [&](i64 i) {
      activate(b_.activation, &(gate.size() ? gate : up)[i * hidden], hidden);
      if (gate.size()) multiply_by(&up[i * hidden], &gate[i * hidden], hidden);
    });
    apply(threads_, n_, {{b_.down, up.data(), y.data()}});
    return y;
  }

  Floats convolution(float* routing, float* x) const {
    const i64 width = b_.width;
    Floats gate(n_ * width), y(n_ * width);
    apply(threads_, n_, {{b_.query, routing, gate.data()}});
    for_states(width, [&](i64 i) { std::copy_n(x + i * width, width, cached(0, i, 0)[index(i)]); });
    for_states(width * b_.span, [&](i64 i) {
      const i64 span = std::min(b_.span, index(i) + 1);
      convolve_row(cached(0, i, 0)[index(i)], -width, b_.taps, span, width, &y[i * width]);
      multiply_by(&gate[i * width], &y[i * width], width);
    });
    apply(threads_, n_, {{b_.output, gate.data(), y.data()}});
    return y;
  }

  Floats attention(float* routing, float* x) const {
    const i64 inner = b_.query.outputs, kept = b_.key.outputs;
    Floats q(n_ * inner), k(n_ * kept), v(n_ * b_.value.outputs);
    apply(threads_, n_,
          {{b_.query, routing, q.data()}, {b_.key, routing, k.data()}, {b_.value, x, v.data()}});
    if (b_.value_experts.count) v = routed(b_.value_experts, routing, b_.heads, x, n_, n_ * b_.heads);
    for_states(2 * inner, [&](i64 i) {
      position(i, &q[i * inner], inner, b_.query_norm);
      position(i, &k[i * kept], kept, b_.key_norm);
      for (i64 head = 0; head < key_heads(); ++head) {
        std::copy_n(&k[i * kept + head * b_.size], b_.size, cached(0, i, head)[index(i)]);
        std::copy_n(&v[i * kept + head * b_.size], b_.size, cached(1, i, head)[index(i)]);
      }
    });
    attend(q.data());
    if (b_.output_experts.count)
      return routed(b_.output_experts, routing, b_.heads, q.data(), n_ * b_.heads, n_);
    Floats y(n_ * b_.width);
    apply(threads_, n_, {{b_.output, q.data(), y.data()}});
    return y;
  }

  // Applies QK-norm and RoPE to every head of state i's queries, or of its keys.
  void position(i64 i, float* x, i64 n, const Norm& norm) const {
    const float* angles = states_[i].angles;
    normalise(norm, x, n);
    for (const float* end = x + n; x < end; x += b_.size) {
      if (b_.unit_heads) scale_to_unit(x, b_.size, 1e-6);
      turn_pairs(x, b_.rotated_pairs, angles, angles + b_.rotated_pairs);
    }
  }

  // Replaces each query by its mix of the values.
  void attend(float* q) const {
    struct Task { i64 state, states, head, heads; };
    std::vector<Task> tasks;
    std::vector<i64> first(n_), end(n_);
    i64 keys = 0;
    for (i64 i = 0; i < n_; ++i) {
      end[i] = index(i) + 1, first[i] = b_.span ? std::max<i64>(0, end[i] - b_.span) : 0;
      keys += end[i] - first[i];
    }
    // Heads that share their keys read them together, unless that would leave a thread idle.
    const i64 together = n_ * key_heads() >= threads_ ? b_.heads / key_heads() : 1;
    for (i64 i = 0, count; i < n_; i += count) {
      count = 1;
      while (n_ > kFewRows && i + count < n_ && count < kQueries &&
             states_[i + count].store.data == states_[i].store.data)
        ++count;
      if (count < kBlockFrom) count = 1;
      for (i64 head = 0; head < b_.heads; head += together)
        tasks.push_back({i, count, head, together});
    }
    const i64 inner = b_.query.outputs;
    in_parallel(tasks.size(), threads_for(4 * keys * inner, threads_), [&](i64 t) {
      const auto [i, count, head, heads] = tasks[t];
      const i64 own = head / (b_.heads / key_heads());
      const Rows k = cached(0, i, own), v = cached(1, i, own);
      const Rows queries = Rows{q, inner}.from(i, head * b_.size);
      if (count == 1)
        return attend_once(queries.data, heads, k.from(first[i]), v.from(first[i]), end[i] - first[i]);
      QueryBlock block(b_.size, b_.size);
      for (i64 h = 0; h < heads; ++h) {
        block.score(0, count, queries.from(0, h * b_.size), k, {&first[i], &end[i]}, end[i + count - 1]);
        b_.mixer == kStickBreaking ? block.break_stick() : block.softmax();
        block.forward(v, queries.from(0, h * b_.size));
      }
    });
  }

  // For some neighbouring heads of one state.
  void attend_once(float* q, i64 heads, Rows k, Rows v, i64 keys) const {
    const Floats weights(heads * keys), shares(heads);
    const Vec scale = splat(1 / std::sqrt(static_cast<float>(b_.size)));
    dots(heads, {b_.size, keys}, k.data, 0, keys, q, weights.data());
    for (i64 h = 0; h < heads; ++h) {
      float* own = &weights[h * keys];
      if (b_.mixer == kStickBreaking) {
        transform(own, keys, [&](Vec score) { return sigmoid(mul(score, scale)); });
        float left = shares[h] = 1;
        own[keys - 1] = 0;
        for (i64 key = keys - 2; key >= 0; --key) {
          const float chance = own[key];
          own[key] *= left, left = left < kSpent ? 0 : left * (1 - chance);
        }
      } else {
        const Vec top = splat(maximum(own, keys));
        transform(own, keys, [&](Vec score) { return exp_negative(mul(minus(score, top), scale)); });
        shares[h] = 1 / total(own, keys);
      }
    }
    multiply_few(heads, b_.size, keys, {weights.data(), keys}, v.data,
                 {{q, b_.size}, false, shares.data()});
  }

  // Chooses experts for each state and head, and reads only their weights.
  Floats routed(const Experts& e, float* routing, i64 heads, float* x, i64 in_rows,
                i64 out_rows) const {
    const i64 routes = n_ * heads * e.active;
    const Floats scores(n_ * heads * e.count), gates(routes);
    const Array<i64> chosen(routes), orders(scores.size());
    apply(threads_, n_, {{e.router, routing, scores.data()}});
    for_rows(threads_, n_ * heads, 32 * e.count, [&](i64, i64 i) {
      i64* order = &orders[i * e.count];
      choose(e, &scores[i * e.count], order, &gates[i * e.active]);
      for (i64 j = 0; j < e.active; ++j) chosen[i * e.active + j] = i % heads * e.count + order[j];
    });
    const i64 macs = routes * (e.first.inputs * e.first.outputs + e.second.inputs * e.second.outputs);
    const Problem problem{threads_for(macs, threads_), routes, heads * e.count, in_rows, out_rows,
                          chosen.data(), gates.data(), x, nullptr, e.first, e.second};
    Floats y(out_rows * problem.out_width());
    expert_product(problem, y.data(), n_ <= kFewRows);
    return y;
  }

  // Puts the best experts first in `order`, and gives their gates.
  static void choose(const Experts& e, const float* scores, i64* order, float* gates) {
    std::iota(order, order + e.count, 0);
    if (!e.router.outputs) return void(gates[0] = 1);
    const auto rank = [&](i64 j) { return std::isnan(scores[j]) ? INFINITY : scores[j]; };
    std::nth_element(order, order + e.active - 1, order + e.count,
                     [&](i64 a, i64 b) { return rank(a) > rank(b); });
    if (e.weighting == kSigmoid) {
      for (i64 j = 0; j < e.active; ++j) gates[j] = 1 / (1 + std::exp(-scores[order[j]]));
      return;
    }
    const float top = maximum(scores, e.count);
    float all = 0;
    for (i64 j = 0; j < (e.weighting == kSoftmax ? e.count : e.active); ++j)
      all += std::exp(scores[order[j]] - top);
    for (i64 j = 0; j < e.active; ++j) gates[j] = std::exp(scores[order[j]] - top) / all;
  }

  i64 key_heads() const { return b_.key.outputs / b_.size; }
  i64 index(i64 i) const { return states_[i].index; }

  // The keys (part 0) or values (part 1) of one head in state i's sequence.
  Rows cached(i64 part, i64 i, i64 head) const {
    const Store& store = states_[i].store;
    float* slot = store.data + visit_ * store.to_next_visit + part * store.to_values;
    return {slot + head * store.capacity * b_.size, b_.size};
  }

  const i64 threads_;
  const Block& b_;
  const States& states_;
  const i64 n_, visit_;
  const float* const scales_;
};

}  // namespace
