// A language model reads more tokens of some sequences, from their ids to their logits, in a
// single call. It runs the steps of config/schedule.py as nn/trunk.py and nn/stage.py do.
//
// The tokens of all sequences lie end to end, so there is no padding. All that a sequence keeps is
// addressed by position, so taking tokens back needs only a smaller `start` in the next call.
#pragma once

#include <cfloat>
#include <map>
#include <vector>

#include "block.h"

// These are mirrored in structs.py.
enum StepKind : i64 { kInject, kVisit, kEndPass };
enum Fold : i64 { kNoFold, kPool, kMaxPool, kUnpool };
enum Injection : i64 { kNoInjection, kAdd, kMultiply, kLinear };
enum Halting : i64 { kNever, kSettling, kGated };

struct Step {
  StepKind kind;
  i64 block, number;
};

struct Stage {
  i64 stride, ratio, step_count, block_count, passes;
  i64 variants;  // the first so many passes have blocks of their own, which differ in adapters
  Fold fold;
  Injection injection;
  Halting halting;
  double damping, threshold;
  const Step* steps;
  const Block* const* blocks;  // [variants, blocks]
  const float* repeat_scales;  // [blocks, 2], or null
  const float* inject_scale;   // or null
  Matrix fold_weight, inject_weight, positions, gate;
  Norm norm;
};

struct Model {
  i64 width, stage_count;
  double embed_scale;
  const Stage* stages;
  Matrix embedding, bigrams, positions, head;
  Norm norm;
};

// What one sequence keeps for one stage.
struct Memory {
  Store store;
  float* folded;  // every state that a pool has been given, or that an unpool serves
};

struct Reading {
  i64 start, count;  // the positions of the new tokens
  i64 asked;         // how many of the last ones get logits
  const Memory* memory;  // for each stage
};

namespace {

// The distance between two vectors after each is scaled to unit length.
inline float turn_between(const float* a, const float* b, i64 n) {
  const auto to_unit = [&](const float* x) { return 1 / std::max(std::sqrt(dot(x, x, n)), 1e-12f); };
  const float for_a = to_unit(a), for_b = to_unit(b);
  const Floats gap(n);
  for (i64 j = 0; j < n; ++j) gap[j] = a[j] * for_a - b[j] * for_b;
  return std::sqrt(dot(gap.data(), gap.data(), n));
}

inline Floats copy_of(const Floats& x) {
  Floats copy(x.size());
  std::copy_n(x.data(), x.size(), copy.data());
  return copy;
}

// The passes of one stage. States that leave the loop are dropped from all its arrays.
class Passes {
 public:
  Passes(i64 threads, const Stage& stage, States states, const Floats& entry)
      : threads_(threads), s_(stage), width_(stage.blocks[0]->width), states_(std::move(states)),
        entry_(copy_of(entry)), x_(copy_of(entry)), place_(states_.size()),
        going_on_(states_.size(), 1) {
    std::iota(place_.begin(), place_.end(), 0);
    if (s_.injection != kNoInjection && !s_.inject_scale)
      std::fill_n(x_.data(), x_.size(), s_.injection == kMultiply ? 1.0f : 0.0f);
  }

  void run(float* out) {
    const Floats angles = with_angles(threads_, *s_.blocks[0], s_.stride, states_);
    const bool looks_back = s_.damping || s_.halting == kSettling;
    Floats before = looks_back ? copy_of(x_) : Floats();
    for (i64 at = 0, pass = 0; at < s_.step_count && count(); ++at) {
      const Step& step = s_.steps[at];
      if (step.kind == kInject) inject();
      if (step.kind == kVisit) visit(step);
      if (step.kind != kEndPass) continue;
      end_pass(before);
      if (s_.halting && pass + 1 < s_.passes) halt(pass, pass ? before : entry_, out);
      if (looks_back) before = copy_of(x_);
      ++pass;
    }
    for (i64 i = 0; i < count(); ++i) std::copy_n(state(i), width_, out + place_[i] * width_);
  }

 private:
  i64 count() const { return states_.size(); }
  float* state(i64 i) const { return &x_[i * width_]; }

  void inject() {
    if (!s_.inject_scale) return mix_entry();
    const Floats before = copy_of(x_);
    mix_entry();
    for (i64 j = 0; j < count() * width_; ++j) x_[j] = before[j] + *s_.inject_scale * (x_[j] - before[j]);
  }

  void mix_entry() {
    if (s_.injection == kAdd) return add_scaled(x_.data(), entry_.data(), 1, count() * width_);
    if (s_.injection == kMultiply) return multiply_by(x_.data(), entry_.data(), count() * width_);
    const Floats both(2 * count() * width_);
    copy_rows({x_.data(), width_}, {both.data(), 2 * width_}, count(), width_);
    copy_rows({entry_.data(), width_}, {&both[width_], 2 * width_}, count(), width_);
    apply(threads_, count(), {{s_.inject_weight, both.data(), x_.data()}});
  }

  void visit(const Step& step) {
    for (i64 i = 0; s_.positions.outputs && step.block == 0 && i < count(); ++i)
      add_entry(s_.positions, states_[i].index * s_.stride, 1, state(i));
    const float* scales = s_.repeat_scales && step.number ? s_.repeat_scales + 2 * step.block : nullptr;
    const i64 slot = step.number * s_.block_count + step.block;
    const i64 variant = std::min(step.number, s_.variants - 1);
    Visit(threads_, *s_.blocks[variant * s_.block_count + step.block], states_, slot, scales).run(x_.data());
  }

  void end_pass(const Floats& before) {
    normalise(s_.norm, x_.data(), count() * width_);
    const Vec share = splat(static_cast<float>(s_.damping));
    for_lanes(s_.damping ? count() * width_ : 0, [&](i64 j, int lanes) {
      const Vec now = load(&x_[j], lanes);
      store(&x_[j], mul_add(minus(load(&before[j], lanes), now), share, now), lanes);
    });
  }

  void halt(i64 pass, const Floats& before, float* out) {
    i64 kept = 0;
    for (i64 i = 0; i < count(); ++i) {
      if (stops(i, &before[i * width_])) {
        std::copy_n(state(i), width_, out + place_[i] * width_);
        repeat(states_[i], pass);
        continue;
      }
      for (const Floats* array : {&x_, &entry_})
        std::memmove(&(*array)[kept * width_], &(*array)[i * width_], width_ * sizeof(float));
      states_[kept] = states_[i], place_[kept] = place_[i], going_on_[kept++] = going_on_[i];
    }
    states_.resize(kept);
  }

  bool stops(i64 i, const float* before) {
    if (s_.halting == kSettling) return turn_between(before, state(i), width_) < s_.threshold;
    const float unit = unit_factor(state(i), width_, FLT_EPSILON);
    going_on_[i] /= 1 + std::exp(unit * dot(state(i), s_.gate.values, width_) + s_.gate.bias[0]);
    return going_on_[i] < s_.threshold;
  }

  // Gives a state the keys and values of this pass in all later ones.
  void repeat(const State& state, i64 pass) const {
    const Store& store = state.store;
    const i64 size = s_.blocks[0]->size, in_pass = s_.block_count * store.to_next_visit;
    for (i64 head = 0; head < in_pass; head += store.capacity * size) {
      float* own = store.data + pass * in_pass + head + state.index * size;
      for (i64 later = 1; pass + later < s_.passes; ++later)
        std::copy_n(own, size, own + later * in_pass);
    }
  }

  const i64 threads_;
  const Stage& s_;
  const i64 width_;
  States states_;
  const Floats entry_, x_;
  std::vector<i64> place_;
  std::vector<float> going_on_;  // under a gate, each state's chance of having come so far
};

class Decoder {
 public:
  Decoder(i64 threads, const Model& model, const Reading* readings, i64 sequences)
      : threads_(threads), m_(model), width_(model.width), readings_(readings, readings + sequences) {}

  // `pairs` are the tokens' rows in the table of bigrams, if there is one.
  void run(const i64* ids, const i64* pairs, float* logits) const {
    std::map<i64, Floats> latest;  // by stride
    latest[1] = embedded(ids, pairs);
    for (i64 number = 0, stride = 1; number < m_.stage_count; ++number) {
      const Stage& stage = m_.stages[number];
      if (stage.fold == kUnpool) {
        Floats x = unpooled(number, latest[stride]);
        if (latest.count(stage.stride)) add_scaled(x.data(), latest[stage.stride].data(), 1, x.size());
        latest[stage.stride] = std::move(x);
      } else if (stage.fold != kNoFold) {
        latest[stage.stride] = pooled(number, latest[stride]);
      }
      stride = stage.stride;
      States states;
      for (const auto& [memory, index] : places(stride)) states.push_back({memory[number].store, index});
      if (!states.empty()) Passes(threads_, stage, states, latest[stride]).run(latest[stride].data());
    }
    head(latest[1], logits);
  }

 private:
  struct Place {
    const Memory* memory;
    i64 index;
  };

  // Those of this call's states. State j exists as soon as token j times the stride does.
  std::vector<Place> places(i64 stride) const {
    std::vector<Place> all;
    for (const Reading& r : readings_)
      for (i64 j = ceil_div(r.start, stride); j < ceil_div(r.start + r.count, stride); ++j)
        all.push_back({r.memory, j});
    return all;
  }

  Floats embedded(const i64* ids, const i64* pairs) const {
    const auto tokens = places(1);
    const float scale = static_cast<float>(m_.embed_scale);
    Floats x(tokens.size() * width_);
    for_rows(threads_, tokens.size(), width_, [&](i64, i64 i) {
      float* own = &x[i * width_];
      std::fill_n(own, width_, 0.0f);
      add_entry(m_.embedding, ids[i], scale, own);
      if (m_.bigrams.outputs) add_entry(m_.bigrams, pairs[i], scale, own);
      if (m_.positions.outputs) add_entry(m_.positions, tokens[i].index, 1, own);
    });
    return x;
  }

  void keep(i64 number, i64 stride, const Floats& x, i64 width) const {
    const float* from = x.data();
    for (const auto& [memory, index] : places(stride))
      std::copy_n(from, width, memory[number].folded + index * width), from += width;
  }

  // As nn/folds.py has it. The very first window has one member, and zeros for the rest.
  Floats pooled(i64 number, const Floats& fine) const {
    const Stage& stage = m_.stages[number];
    const auto coarse = places(stage.stride);
    const i64 r = stage.ratio, n = coarse.size();
    keep(number, stage.stride / r, fine, width_);
    Floats x(n * width_), windows(n * r * width_);
    for (i64 i = 0; i < n; ++i) {
      const i64 members = coarse[i].index ? r : 1;
      const float* from = coarse[i].memory[number].folded + (coarse[i].index * r + 1 - members) * width_;
      float *window = &windows[i * r * width_], *own = &x[i * width_];
      std::copy_n(from, members * width_, std::fill_n(window, (r - members) * width_, 0.0f));
      std::copy_n(from, width_, own);
      for (i64 k = 1; k < members; ++k)
        for (i64 j = 0; j < width_; ++j) {
          const float next = from[k * width_ + j];
          own[j] = stage.fold == kMaxPool ? std::max(own[j], next) : own[j] + next;
        }
      for (i64 j = 0; stage.fold == kPool && j < width_; ++j) own[j] /= members;
      for (i64 j = 0; members < r && j < r * width_; ++j) window[j] *= r;
    }
    apply(threads_, n, {{stage.fold_weight, windows.data(), x.data()}});
    return x;
  }

  Floats unpooled(i64 number, const Floats& coarse) const {
    const Stage& stage = m_.stages[number];
    const i64 r = stage.ratio, n = coarse.size() / width_, mapped = stage.fold_weight.outputs;
    const Floats served(n * mapped);
    apply(threads_, n, {{stage.fold_weight, coarse.data(), served.data()}});
    keep(number, stage.stride * r, mapped ? served : coarse, mapped ? mapped : width_);
    const auto fine = places(stage.stride);
    Floats x(fine.size() * width_);
    float* to = x.data();
    for (const auto& [memory, index] : fine)
      to = std::copy_n(memory[number].folded + (mapped ? index : index / r) * width_, width_, to);
    return x;
  }

  void head(const Floats& x, float* logits) const {
    i64 end = 0, asked = 0;
    for (const Reading& r : readings_) {
      end += r.count;
      std::memmove(x.data() + asked * width_, x.data() + (end - r.asked) * width_,
                   r.asked * width_ * sizeof(float));
      asked += r.asked;
    }
    normalise(m_.norm, x.data(), asked * width_);
    if (asked) apply(threads_, asked, {{m_.head, x.data(), logits}});
  }

  const i64 threads_;
  const Model& m_;
  const i64 width_;
  const std::vector<Reading> readings_;
};

}  // namespace
