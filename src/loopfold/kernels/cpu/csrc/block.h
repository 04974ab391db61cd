// One visit of a causal block by a few tokens with a KV cache, in a single call. It equals
// nn/block.py, whose hundred small operators cost more than their arithmetic at this size.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "experts.h"
#include "few.h"
#include "rowwise.h"

// These are mirrored in structs.py.
struct Norm {
  const float* weight;  // null for no norm
  const float* bias;    // null for an RMS norm
};

enum Weighting : i64 { kSigmoid, kSoftmax, kSoftmaxOfChosen };

struct Experts {
  i64 count, active;  // per head. A count of 0 means that the block has a dense layer instead
  Weighting weighting;
  i64 is_gated;
  Dense router;  // without one, each head has a single expert
  float *first, *second;
  const BFloat16 *first_copy, *second_copy;  // or null
};

enum Placement : i64 { kPre, kPost, kPeri };
enum Activation : i64 { kRelu, kRelu2, kGelu, kGeluTanh, kSilu };

struct Block {
  i64 width, heads, size, rotated_pairs, unit_heads, hidden;
  Placement placement;
  Activation activation;
  double eps;
  i64 span;                   // if not 0, a convolution replaces attention, and `query` is its gate
  i64 normed_together;        // whether a learned QK-norm spans all heads, or each by itself
  const float* taps;          // [span, width]
  const double* frequencies;  // [rotated_pairs]
  const float *query_norm, *key_norm;  // the weights of that norm, or null
  Norm attention_norm, feed_forward_norm;
  Dense query, key, value, output, gate, up, down;
  Experts value_experts, output_experts, feed_forward_experts;
};

// Where the tokens of a visit go in the KV cache.
struct Place {
  i64 rows, size, stride, capacity;
  const i64* count;  // [batch] the number of real tokens; padding follows them
  const i64* index;  // [batch, sequence] positions in the cache
  float* slot;       // [keys and values, batch, key heads, capacity, head size]
  const float* scales;  // of the two sublayers' updates, or null
};

namespace {

using Floats = std::vector<float>;

inline void scale_to_unit(float* x, i64 n, float eps) {
  const float factor = unit_factor(x, n, eps);
  for (i64 j = 0; j < n; ++j) x[j] *= factor;
}

template <class Function>
void transform(float* x, i64 n, const Function& f) {
  for_lanes(n, [&](i64 j, int count) { store(x + j, f(load(x + j, count)), count); });
}

inline void activate(Activation kind, Floats& x) {
  const auto each = [&](const auto& f) { transform(x.data(), x.size(), f); };
  const auto relu = [](Vec v) { return larger(splat(0), v); };
  switch (kind) {
    case kRelu: return each(relu);
    case kRelu2: return each([&](Vec v) { return mul(relu(v), relu(v)); });
    case kGeluTanh: return each([](Vec v) { return gelu_tanh(v); });
    case kSilu: return each([](Vec v) { return self_gated(v, splat(1)); });
    case kGelu:
      for (float& v : x) v *= 0.5f * (1 + std::erf(v * 0.707106781f));
  }
}

class Visit {
 public:
  Visit(i64 threads, const Block& block, const Place& place)
      : threads_(threads), b_(block), place_(place) {
    for (i64 row = 0; row < place.rows; ++row)
      for (i64 i = 0; i < place.count[row]; ++i) real_.push_back(row * place.size + i);
    n_ = real_.size();
  }

  // Padding costs nothing, and passes through unchanged.
  void run(const float* in, float* out) const {
    const i64 width = b_.width;
    std::copy_n(in, place_.rows * place_.size * width, out);
    if (n_ == 0) return;
    Floats x(n_ * width);
    for (i64 i = 0; i < n_; ++i) std::copy_n(in + real_[i] * width, width, &x[i * width]);
    sublayer(x, 0, b_.attention_norm, b_.span ? &Visit::convolution : &Visit::attention);
    sublayer(x, 1, b_.feed_forward_norm, &Visit::feed_forward);
    for (i64 i = 0; i < n_; ++i) std::copy_n(&x[i * width], width, out + real_[i] * width);
  }

 private:
  void sublayer(Floats& x, int number, Norm norm,
                Floats (Visit::*layer)(Floats&, Floats&) const) const {
    Floats routing = x;
    if (b_.placement != kPost) normalise(routing, norm);
    const Floats update = (this->*layer)(routing, b_.placement == kPeri ? x : routing);
    const float scale = place_.scales ? place_.scales[number] : 1;
    for (std::size_t j = 0; j < x.size(); ++j) x[j] += scale * update[j];
    if (b_.placement == kPost) normalise(x, norm);
  }

  void normalise(Floats& states, Norm norm) const {
    const i64 width = b_.width;
    for (i64 i = 0; norm.weight && i < n_; ++i) {
      float* x = &states[i * width];
      if (norm.bias) {
        const float mean = static_cast<float>(std::accumulate(x, x + width, 0.0) / width);
        for (i64 j = 0; j < width; ++j) x[j] -= mean;
      }
      scale_to_unit(x, width, static_cast<float>(b_.eps));
      for (i64 j = 0; j < width; ++j) x[j] = x[j] * norm.weight[j] + (norm.bias ? norm.bias[j] : 0);
    }
  }

  Floats feed_forward(Floats& routing, Floats& x) const {
    if (b_.feed_forward_experts.count)
      return routed(b_.feed_forward_experts, routing, 1, x, b_.width, n_, b_.width);
    Floats gate(n_ * b_.gate.outputs), up(n_ * b_.hidden), y(x.size());
    apply(threads_, n_, {{b_.gate, x.data(), gate.data()}, {b_.up, x.data(), up.data()}});
    activate(b_.activation, gate.empty() ? up : gate);
    for (std::size_t j = 0; j < gate.size(); ++j) up[j] *= gate[j];
    apply(threads_, n_, {{b_.down, up.data(), y.data()}});
    return y;
  }

  Floats convolution(Floats& routing, Floats& x) const {
    const i64 width = b_.width;
    Floats gate(x.size()), mixed(width), y(x.size());
    apply(threads_, n_, {{b_.query, routing.data(), gate.data()}});
    for (i64 i = 0; i < n_; ++i) {  // in order, so that earlier tokens are already cached
      float* own = place_.slot + (real_[i] / place_.size * place_.capacity + index(i)) * width;
      std::copy_n(&x[i * width], width, own);
      convolve_row(own, -width, b_.taps, std::min(b_.span, index(i) + 1), width, mixed.data());
      for (i64 j = 0; j < width; ++j) gate[i * width + j] *= mixed[j];
    }
    apply(threads_, n_, {{b_.output, gate.data(), y.data()}});
    return y;
  }

  Floats attention(Floats& routing, Floats& x) const {
    Floats q(n_ * b_.query.outputs), k(n_ * b_.key.outputs), v(k.size()), y(x.size());
    apply(threads_, n_,
          {{b_.query, routing.data(), q.data()},
           {b_.key, routing.data(), k.data()},
           {b_.value, x.data(), v.data()}});
    if (b_.value_experts.count)
      v = routed(b_.value_experts, routing, b_.heads, x, b_.width, n_ * b_.heads, b_.size);
    i64 keys = 0;
    for (i64 i = 0; i < n_; ++i) {
      position(i, &q[i * b_.query.outputs], &k[i * b_.key.outputs]);
      for (i64 head = 0; head < key_heads(); ++head) {
        const i64 from = (i * key_heads() + head) * b_.size;
        std::copy_n(&k[from], b_.size, cached(0, i, head) + index(i) * b_.size);
        std::copy_n(&v[from], b_.size, cached(1, i, head) + index(i) * b_.size);
      }
      keys += index(i) + 1;
    }
    const i64 tasks = n_ * b_.heads, parts = threads_for(4 * keys * b_.query.outputs, threads_);
    in_parallel(parts, parts, [&](i64 t) {
      Floats weights;
      for (i64 task = cut(tasks, 1, t, parts); task < cut(tasks, 1, t + 1, parts); ++task)
        attend(task / b_.heads, task % b_.heads, &q[task * b_.size], weights);
    });
    if (b_.output_experts.count)
      return routed(b_.output_experts, routing, b_.heads, q, b_.size, n_, b_.width);
    apply(threads_, n_, {{b_.output, q.data(), y.data()}});
    return y;
  }

  // Applies QK-norm and RoPE to every head of token i's queries and keys.
  void position(i64 i, float* q, float* k) const {
    const i64 pairs = b_.rotated_pairs;
    Floats cos(pairs), sin(pairs);
    for (i64 j = 0; j < pairs; ++j) {
      const double angle = static_cast<double>(index(i) * place_.stride) * b_.frequencies[j];
      cos[j] = static_cast<float>(std::cos(angle)), sin[j] = static_cast<float>(std::sin(angle));
    }
    if (b_.query_norm) {
      normalise_heads(q, b_.query.outputs, b_.query_norm);
      normalise_heads(k, b_.key.outputs, b_.key_norm);
    }
    for (i64 head = 0; head < b_.heads + key_heads(); ++head) {
      float* x = head < b_.heads ? q + head * b_.size : k + (head - b_.heads) * b_.size;
      if (b_.unit_heads) scale_to_unit(x, b_.size, 1e-6f);
      turn_pairs(x, pairs, cos.data(), sin.data());
    }
  }

  void normalise_heads(float* x, i64 size, const float* weight) const {
    const i64 group = b_.normed_together ? size : b_.size;
    for (float* end = x + size; x < end; x += group) {
      scale_to_unit(x, group, static_cast<float>(b_.eps));
      for (i64 j = 0; j < group; ++j) x[j] *= weight[j];
    }
  }

  // Replaces one head's query by its mix of the values.
  void attend(i64 i, i64 head, float* q, Floats& weights) const {
    const i64 keys = index(i) + 1, own = head / (b_.heads / key_heads());
    weights.resize(keys);
    dots<float>(1, {b_.size, keys, false, cached(0, i, own), nullptr}, 0, keys, q, weights.data());
    const Vec top = splat(*std::max_element(weights.begin(), weights.end()));
    const Vec scale = splat(1 / std::sqrt(static_cast<float>(b_.size)));
    transform(weights.data(), keys, [&](Vec v) { return exp_negative(mul(minus(v, top), scale)); });
    const float share = 1 / std::accumulate(weights.begin(), weights.end(), 0.0f);
    multiply_few(1, b_.size, keys, {weights.data(), keys}, cached(1, i, own),
                 {{q, b_.size}, false, &share});
  }

  // Chooses experts for each token and head, and reads only their weights.
  Floats routed(const Experts& e, const Floats& routing, i64 heads, Floats& x, i64 in_width,
                i64 out_rows, i64 out_width) const {
    Floats scores(n_ * heads * e.count), gates;
    apply(threads_, n_, {{e.router, routing.data(), scores.data()}});
    std::vector<i64> chosen, order(e.count);
    for (i64 i = 0; i < n_ * heads; ++i) {
      const float* own = &scores[i * e.count];
      const auto rank = [&](i64 j) { return std::isnan(own[j]) ? INFINITY : own[j]; };
      std::iota(order.begin(), order.end(), 0);
      std::nth_element(order.begin(), order.begin() + e.active - 1, order.end(),
                       [&](i64 a, i64 b) { return rank(a) > rank(b); });
      for (i64 j = 0; j < e.active; ++j) {
        chosen.push_back(i % heads * e.count + order[j]);
        gates.push_back(e.router.outputs ? 1 / (1 + std::exp(-own[order[j]])) : 1);
      }
      if (e.weighting != kSigmoid) {
        const float top = *std::max_element(own, own + e.count);
        float total = 0, *weights = &gates[i * e.active];
        for (i64 j = 0; j < (e.weighting == kSoftmax ? e.count : e.active); ++j)
          total += std::exp(own[order[j]] - top);
        for (i64 j = 0; j < e.active; ++j) weights[j] = std::exp(own[order[j]] - top) / total;
      }
    }
    const i64 routes = chosen.size(), hidden_width = e.second ? b_.hidden : 0;
    const i64 macs = routes * in_width * (e.second ? 2 * hidden_width : out_width);
    Floats hidden(routes * hidden_width * (e.is_gated ? 3 : 1)), y(out_rows * out_width);
    expert_product({threads_for(macs, threads_), routes, heads * e.count,
                    static_cast<i64>(x.size()) / in_width, out_rows, in_width, hidden_width,
                    out_width, chosen.data(), gates.data(), x.data(), e.first, e.second,
                    hidden.data(), e.is_gated, e.first_copy, e.second_copy},
                   y.data());
    return y;
  }

  i64 key_heads() const { return b_.key.outputs / b_.size; }
  i64 index(i64 i) const { return place_.index[real_[i]]; }

  // The keys (part 0) or values (part 1) of one head in token i's sequence.
  float* cached(i64 part, i64 i, i64 head) const {
    const i64 row = part * place_.rows + real_[i] / place_.size;
    return place_.slot + (row * key_heads() + head) * place_.capacity * b_.size;
  }

  const i64 threads_;
  const Block& b_;
  const Place& place_;
  std::vector<i64> real_;  // the indices of the tokens that are not padding
  i64 n_;
};

}  // namespace
