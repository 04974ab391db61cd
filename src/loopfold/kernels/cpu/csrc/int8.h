// Products with 8-bit weights. kernels/int8.py defines them, and lays the weights out.
//
// Each block of 32 inputs is summed in integers, with outputs across the vector lanes, so nothing
// is summed across lanes. A row's result does not depend on the other rows.
#pragma once

#include <algorithm>

#include "gemm.h"
#include "matrix.h"

namespace {

// A block of one row of inputs, rounded to 8 bits.
struct Rounded {
  std::int8_t values[kInt8Block];
  float scale;
  std::int32_t start;  // of each sum over this block
};

// A lane of `Ints` holds one sum, or four bytes. Weights are stored with 128 added, because VNNI
// multiplies unsigned bytes by signed ones. Its sums start at -128 times the sum of the inputs.
#if defined(__AVX512F__)

using Ints = __m512i;
constexpr int kInt8Rows = 3, kInt8Panels = 4;  // 12 integer and 12 float sums in 32 registers
inline Ints splat_int(std::int32_t x) { return _mm512_set1_epi32(x); }
inline Ints load_ints(const void* p) { return _mm512_loadu_si512(p); }
inline Vec to_floats(Ints v) { return _mm512_cvtepi32_ps(v); }
inline void store_bytes(std::int8_t* p, Vec whole) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(whole)));
}
#if defined(__AVX512VNNI__)
constexpr std::int32_t kExcess = 128;
inline Ints add_dots(Ints sums, Ints w, Ints x) { return _mm512_dpbusd_epi32(sums, w, x); }
#else
constexpr std::int32_t kExcess = 0;
inline Ints add_dots(Ints sums, Ints w, Ints x) {  // with a sign moved, no pair's sum saturates
  w = _mm512_xor_si512(w, _mm512_set1_epi8(-128));
  x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
  const Ints pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(w), x);
  return _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}
#endif

#elif defined(__AVX2__)

using Ints = __m256i;
constexpr int kInt8Rows = 2, kInt8Panels = 2;  // 8 integer sums; the float ones may spill
inline Ints splat_int(std::int32_t x) { return _mm256_set1_epi32(x); }
inline Ints load_ints(const void* p) { return _mm256_loadu_si256(static_cast<const Ints*>(p)); }
inline Vec to_floats(Ints v) { return _mm256_cvtepi32_ps(v); }
inline void store_bytes(std::int8_t* p, Vec whole) {
  const Ints v = _mm256_cvtps_epi32(whole);
  const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(p), _mm_packs_epi16(words, words));
}
#if defined(__AVXVNNI__)
constexpr std::int32_t kExcess = 128;
inline Ints add_dots(Ints sums, Ints w, Ints x) { return _mm256_dpbusd_avx_epi32(sums, w, x); }
#else
constexpr std::int32_t kExcess = 0;
inline Ints add_dots(Ints sums, Ints w, Ints x) {  // with a sign moved, no pair's sum saturates
  w = _mm256_xor_si256(w, _mm256_set1_epi8(-128));
  const Ints pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
  return _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}
#endif

#else

struct Ints {
  std::int32_t lane[kLanes];
};
constexpr int kInt8Rows = 1, kInt8Panels = 1;
constexpr std::int32_t kExcess = 128;
inline Ints splat_int(std::int32_t x) { return {{x, x, x, x}}; }
inline Ints load_ints(const void* p) {
  Ints v;
  std::memcpy(&v, p, sizeof v);
  return v;
}
inline Vec to_floats(Ints v) {
  return each([&](int i) { return static_cast<float>(v.lane[i]); });
}
inline void store_bytes(std::int8_t* p, Vec whole) {
  for (int i = 0; i < kLanes; ++i) p[i] = static_cast<std::int8_t>(std::lrint(whole[i]));
}
inline Ints add_dots(Ints sums, Ints w, Ints x) {
  const auto* weights = reinterpret_cast<const std::uint8_t*>(&w);
  const auto* inputs = reinterpret_cast<const std::int8_t*>(&x);
  for (int j = 0; j < 4 * kLanes; ++j) sums.lane[j / 4] += weights[j] * inputs[j];
  return sums;
}

#endif

constexpr int kPanelVectors = kInt8Panel / kLanes, kBlockVectors = kInt8Block / kLanes;

inline void round_row(const float* x, i64 n, Rounded* out) {
  for (i64 j = 0; j < n; j += kInt8Block, ++out) {
    Vec values[kBlockVectors], tops = splat(0), totals = splat(0);
    for (int v = 0; v < kBlockVectors; ++v) {
      const i64 at = j + v * kLanes;
      values[v] = load(x + at, static_cast<int>(std::clamp<i64>(n - at, 0, kLanes)));
      tops = larger(magnitude(values[v]), tops);
    }
    const float scale = std::max(largest(tops) / 127, 1e-30f);
    for (int v = 0; v < kBlockVectors; ++v) {
      const Vec whole = nearest(mul(values[v], splat(1 / scale)));
      store_bytes(out->values + v * kLanes, whole);
      totals = plus(totals, whole);
    }
    const float total = sum(totals);
    out->scale = std::isnan(total) ? total : scale;
    out->start = std::isnan(total) ? 0 : -kExcess * static_cast<std::int32_t>(total);
  }
}

// Rows of rounded inputs, as `Rows` are of floats.
struct RoundedRows {
  const Rounded* data;
  const i64* index = nullptr;
};

template <int Height>
NOT_INLINED void int8_tile(const Matrix& w, const i64 (&panels)[kInt8Panels],
                           const Rounded* const* x, Rows y) {
  constexpr int kVectors = kInt8Panels * kPanelVectors;
  const i64 blocks = w.blocks();
  Vec sums[Height][kVectors];
  for (auto& row : sums)
    for (Vec& v : row) v = splat(0);
  const std::uint8_t* bytes[kInt8Panels];
  const BFloat16* scales[kInt8Panels];
  for (int s = 0; s < kInt8Panels; ++s) {
    bytes[s] = w.bytes + panels[s] * blocks * kInt8Panel * kInt8Block;
    scales[s] = w.scales + panels[s] * blocks * kInt8Panel;
  }
  for (i64 b = 0; b < blocks; ++b) {
    Ints dots[Height][kVectors];
    for (int i = 0; i < Height; ++i)
      for (Ints& v : dots[i]) v = splat_int(x[i][b].start);
    UNROLLED
    for (int k = 0; k < kInt8Block; k += 4) {
      Ints weights[kVectors];
      UNROLLED
      for (int v = 0; v < kVectors; ++v) {
        const auto* at = bytes[v / kPanelVectors] + (b * kInt8Block + k) * kInt8Panel;
        weights[v] = in_register(load_ints(at + v % kPanelVectors * 4 * kLanes));
      }
      UNROLLED
      for (int i = 0; i < Height; ++i) {
        std::int32_t four;
        std::memcpy(&four, x[i][b].values + k, sizeof four);
        UNROLLED
        for (int v = 0; v < kVectors; ++v)
          dots[i][v] = add_dots(dots[i][v], weights[v], splat_int(four));
      }
    }
    UNROLLED
    for (int v = 0; v < kVectors; ++v) {
      const Vec own = load(scales[v / kPanelVectors] + b * kInt8Panel + v % kPanelVectors * kLanes);
      UNROLLED
      for (int i = 0; i < Height; ++i)
        sums[i][v] = mul_add(mul(to_floats(dots[i][v]), splat(x[i][b].scale)), own, sums[i][v]);
    }
  }
  UNROLLED
  for (int v = 0; v < kVectors; ++v) {
    const i64 at = panels[v / kPanelVectors] * kInt8Panel + v % kPanelVectors * kLanes;
    const int count = static_cast<int>(std::clamp<i64>(w.outputs - at, 0, kLanes));
    const Vec bias = w.bias ? load(w.bias + at, count) : splat(0);
    UNROLLED
    for (int i = 0; i < Height; ++i) store(y[i] + at, plus(sums[i][v], bias), count);
  }
}

// The outputs first .. last of every row. Panels that lie far apart are read side by side.
inline void int8_product(i64 rows, const Matrix& w, i64 first, i64 last, RoundedRows x, Rows y) {
  constexpr i64 kRowsInCache = 64 * kInt8Rows;
  const i64 begin = ceil_div(first, kInt8Panel), end = ceil_div(last, kInt8Panel);
  const i64 each = ceil_div(end - begin, kInt8Panels);
  for (i64 top = 0; top < rows; top += kRowsInCache)
    for (i64 p = begin; p < begin + each; ++p) {
      i64 panels[kInt8Panels];
      for (int s = 0; s < kInt8Panels; ++s) panels[s] = std::min(p + s * each, end - 1);
      for (i64 row = top; row < std::min(rows, top + kRowsInCache); row += kInt8Rows)
        with_constant<kInt8Rows>(rows - row, [&](auto height) {
          const Rounded* inputs[height];
          for (int i = 0; i < height; ++i)
            inputs[i] = x.data + (x.index ? x.index[row + i] : row + i) * w.blocks();
          int8_tile<height>(w, panels, inputs, y.from(row));
        });
    }
}

// Fills one panel of `to`, whose rows of floats or halves are in `from`. As `_pack` in int8.py.
template <class Weight>
void quantise_panel(const Weight* from, const Matrix& to, i64 panel) {
  for (i64 lane = 0; lane < kInt8Panel; ++lane)
    for (i64 b = 0, output = panel * kInt8Panel + lane; b < to.blocks(); ++b) {
      Vec values[kBlockVectors], tops = splat(0), zeros = splat(0);
      for (int v = 0; v < kBlockVectors; ++v) {
        const i64 at = b * kInt8Block + v * kLanes;
        const i64 count = output < to.outputs ? std::clamp<i64>(to.inputs - at, 0, kLanes) : 0;
        values[v] = load(from + output * to.inputs + at, static_cast<int>(count));
        tops = larger(magnitude(values[v]), tops), zeros = mul_add(values[v], splat(0), zeros);
      }
      // `zeros` is NaN if a weight is not finite.
      const float top = largest(tops) * static_cast<float>(1.004 / 127);
      const BFloat16 scale = narrow(std::max(top, 1e-30f) + sum(zeros));
      std::int8_t codes[kInt8Block];
      for (int v = 0; v < kBlockVectors; ++v)
        store_bytes(codes + v * kLanes, nearest(divide(values[v], splat(widen(scale)))));
      const i64 block = (panel * to.blocks() + b) * kInt8Panel;
      const_cast<BFloat16*>(to.scales)[block + lane] = scale;
      auto* bytes = const_cast<std::uint8_t*>(to.bytes) + block * kInt8Block + 4 * lane;
      for (int k = 0; k < kInt8Block; k += 4) {
        std::uint32_t four;
        std::memcpy(&four, codes + k, sizeof four);
        four ^= 0x80808080;
        std::memcpy(bytes + k * kInt8Panel, &four, sizeof four);
      }
    }
}

// One weight, as a float.
inline float int8_weight(const Matrix& w, i64 output, i64 input) {
  const i64 block = (output / kInt8Panel * w.blocks() + input / kInt8Block) * kInt8Panel;
  const i64 lane = output % kInt8Panel, k = input % kInt8Block;
  const int byte = w.bytes[block * kInt8Block + (k / 4 * kInt8Panel + lane) * 4 + k % 4];
  return (byte - 128) * widen(w.scales[block + lane]);
}

}  // namespace
