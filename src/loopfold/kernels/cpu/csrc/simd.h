// The few vector operations that the kernel needs, for the instruction set being compiled.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__GNUC__)
#define NOT_INLINED __attribute__((noinline))  // inlined, a tile's pointers spill from the registers
#define INLINED inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")      // only fixed indices keep an array in registers
#else
#define NOT_INLINED
#define INLINED inline
#define UNROLLED
#endif

using i64 = std::int64_t;
using BFloat16 = std::uint16_t;  // bfloat16: the upper half of a float

namespace {

inline i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// Calls f with the smaller of n and Most, as a constant that a template can take.
template <int Most, class Function>
inline void with_constant(i64 n, const Function& f) {
  if constexpr (Most > 1)
    if (n < Most) return with_constant<Most - 1>(n, f);
  f(std::integral_constant<int, Most>{});
}

inline float widen(float x) { return x; }
inline float widen(BFloat16 x) {
  const std::uint32_t bits = std::uint32_t{x} << 16;
  float wide;
  std::memcpy(&wide, &bits, sizeof wide);
  return wide;
}

// To the nearest, and of two as near the even one.
inline BFloat16 narrow(float x) {
  std::uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return std::isnan(x) ? 0x7fc0 : static_cast<BFloat16>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#if defined(__AVX512F__)

constexpr int kLanes = 16;
constexpr int kTileVectors = 4;  // 6 x 4 sums, 4 operands and a broadcast in 32 registers
using Vec = __m512;

inline __mmask16 first(int count) { return static_cast<__mmask16>((1u << count) - 1); }
inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec load(const float* p) { return _mm512_loadu_ps(p); }
inline Vec load(const float* p, int count) { return _mm512_maskz_loadu_ps(first(count), p); }
inline Vec load(const BFloat16* p) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(p));
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}
inline void store(float* p, Vec v) { _mm512_storeu_ps(p, v); }
inline void store(float* p, Vec v, int count) { _mm512_mask_storeu_ps(p, first(count), v); }
inline Vec mul(Vec a, Vec b) { return _mm512_mul_ps(a, b); }
inline Vec mul_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline float sum(Vec v) { return _mm512_reduce_add_ps(v); }
inline void four_sums(const Vec (&v)[4], float* totals) {
  const auto pairs = [](Vec a, Vec b) {
    return _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
  };
  const Vec low = pairs(v[0], v[1]), high = pairs(v[2], v[3]);
  Vec s = _mm512_add_ps(_mm512_shuffle_ps(low, high, 0x44), _mm512_shuffle_ps(low, high, 0xee));
  s = _mm512_add_ps(s, _mm512_shuffle_f32x4(s, s, 0x4e));
  _mm_storeu_ps(totals, _mm512_castps512_ps128(_mm512_add_ps(s, _mm512_shuffle_f32x4(s, s, 0xb1))));
}
inline Vec divide(Vec a, Vec b) { return _mm512_div_ps(a, b); }
inline Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline float largest(Vec v) { return _mm512_reduce_max_ps(v); }
inline Vec if_below(Vec a, Vec b, Vec then, Vec other) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), other, then);
}
inline Vec nearest(Vec v) { return _mm512_roundscale_ps(v, 0); }
inline Vec exp2_or_zero(Vec n, float floor) {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(n, splat(floor), _CMP_GT_OQ), splat(1), n);
}

#elif defined(__AVX2__)

constexpr int kLanes = 8;
constexpr int kTileVectors = 2;  // 6 x 2 sums, 2 operands and a broadcast in 16 registers
using Vec = __m256;

inline __m256i first(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec load(const float* p) { return _mm256_loadu_ps(p); }
inline Vec load(const float* p, int count) {
  return count == kLanes ? load(p) : _mm256_maskload_ps(p, first(count));
}
inline Vec load(const BFloat16* p) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(p));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}
inline void store(float* p, Vec v) { _mm256_storeu_ps(p, v); }
inline void store(float* p, Vec v, int count) {
  count == kLanes ? store(p, v) : _mm256_maskstore_ps(p, first(count), v);
}
inline Vec mul(Vec a, Vec b) { return _mm256_mul_ps(a, b); }
inline Vec mul_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline float sum(Vec v) {
  __m128 s = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  s = _mm_add_ps(s, _mm_movehl_ps(s, s));
  return _mm_cvtss_f32(_mm_add_ss(s, _mm_movehdup_ps(s)));
}
inline void four_sums(const Vec (&v)[4], float* totals) {
  const Vec s = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  _mm_storeu_ps(totals, _mm_add_ps(_mm256_castps256_ps128(s), _mm256_extractf128_ps(s, 1)));
}
inline Vec divide(Vec a, Vec b) { return _mm256_div_ps(a, b); }
inline Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline float largest(Vec v) {
  __m128 s = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  s = _mm_max_ps(s, _mm_movehl_ps(s, s));
  return _mm_cvtss_f32(_mm_max_ss(s, _mm_movehdup_ps(s)));
}
inline Vec if_below(Vec a, Vec b, Vec then, Vec other) {
  return _mm256_blendv_ps(other, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}
inline Vec nearest(Vec v) { return _mm256_round_ps(v, 0); }
inline Vec exp2_or_zero(Vec n, float floor) {
  const __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
  return _mm256_and_ps(_mm256_castsi256_ps(_mm256_slli_epi32(exponent, 23)),
                       _mm256_cmp_ps(n, splat(floor), _CMP_GT_OQ));
}

#else

constexpr int kLanes = 4;
constexpr int kTileVectors = 2;
#if defined(__GNUC__)
typedef float Vec __attribute__((vector_size(16)));  // SSE or NEON, whichever the target has
inline Vec mul(Vec a, Vec b) { return a * b; }
inline Vec mul_add(Vec a, Vec b, Vec c) { return a * b + c; }
#else
struct Vec {
  float lane[kLanes];
  float& operator[](int i) { return lane[i]; }
};
inline Vec mul_add(Vec a, Vec b, Vec c) {
  for (int i = 0; i < kLanes; ++i) c[i] += a[i] * b[i];
  return c;
}
inline Vec mul(Vec a, Vec b) { return mul_add(a, b, Vec{}); }
#endif

inline Vec splat(float x) { return Vec{x, x, x, x}; }
inline Vec load(const float* p, int count = kLanes) {
  Vec v{};
  for (int i = 0; i < count; ++i) v[i] = p[i];
  return v;
}
inline Vec load(const BFloat16* p) { return Vec{widen(p[0]), widen(p[1]), widen(p[2]), widen(p[3])}; }
inline void store(float* p, Vec v, int count = kLanes) {
  for (int i = 0; i < count; ++i) p[i] = v[i];
}
inline float sum(Vec v) { return (v[0] + v[1]) + (v[2] + v[3]); }
inline void four_sums(const Vec (&v)[4], float* totals) {
  for (int i = 0; i < 4; ++i) totals[i] = sum(v[i]);
}
template <class Function>
inline Vec each(const Function& f) {
  return Vec{f(0), f(1), f(2), f(3)};
}
inline Vec divide(Vec a, Vec b) {
  return each([&](int i) { return a[i] / b[i]; });
}
inline Vec larger(Vec a, Vec b) {
  return each([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}
inline float largest(Vec v) { return std::max({v[0], v[1], v[2], v[3]}); }
inline Vec if_below(Vec a, Vec b, Vec then, Vec other) {
  return each([&](int i) { return a[i] < b[i] ? then[i] : other[i]; });
}
inline Vec nearest(Vec v) {
  return each([&](int i) { return std::nearbyint(v[i]); });
}
inline Vec exp2_or_zero(Vec n, float floor) {
  return each([&](int i) { return n[i] > floor ? std::exp2(n[i]) : 0.0f; });
}

#endif

inline Vec plus(Vec a, Vec b) { return mul_add(a, splat(1), b); }
inline Vec minus(Vec a, Vec b) { return mul_add(b, splat(-1), a); }
inline Vec magnitude(Vec v) { return larger(mul(v, splat(-1)), v); }

inline Vec load(const BFloat16* p, int count) {
  if (count == kLanes) return load(p);
  BFloat16 whole[kLanes] = {};
  std::memcpy(whole, p, count * sizeof *p);
  return load(whole);
}

// Calls each(j, count) for the vectors of n floats, of which the last may be short.
template <class Each>
inline void for_lanes(i64 n, const Each& each) {
  i64 j = 0;
  for (; j + kLanes <= n; j += kLanes) each(j, kLanes);
  if (j < n) each(j, static_cast<int>(n - j));
}

inline float dot(const float* a, const float* b, i64 n) {
  Vec total = splat(0);
  for_lanes(n, [&](i64 j, int count) { total = mul_add(load(a + j, count), load(b + j, count), total); });
  return sum(total);
}

inline float total(const float* x, i64 n) {
  Vec sums = splat(0);
  for_lanes(n, [&](i64 j, int count) { sums = plus(sums, load(x + j, count)); });
  return sum(sums);
}

inline float maximum(const float* x, i64 n) {
  if (n < kLanes) return *std::max_element(x, x + n);
  Vec tops = load(x + n - kLanes);
  for (i64 j = 0; j + kLanes < n; j += kLanes) tops = larger(tops, load(x + j));
  return largest(tops);
}

inline void add_scaled(float* x, const float* other, float scale, i64 n) {
  for_lanes(n, [&](i64 j, int count) {
    store(x + j, mul_add(load(other + j, count), splat(scale), load(x + j, count)), count);
  });
}

inline void multiply_by(float* x, const float* other, i64 n) {
  for_lanes(n, [&](i64 j, int count) {
    store(x + j, mul(load(x + j, count), load(other + j, count)), count);
  });
}

// e^x for x <= 0, and NaN for NaN. What is too small to count becomes 0, not a slow denormal.
inline Vec exp_negative(Vec x) {
  constexpr float kFloor = -64, kLog2e = 1.44269504f, kLn2 = 0.693147181f;
  x = larger(splat(kFloor * kLn2), x);  // `larger` passes on a NaN only as its second operand
  const Vec n = nearest(mul(x, splat(kLog2e))), rest = mul_add(n, splat(-kLn2), x);
  Vec series = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = mul_add(series, rest, splat(term));
  return mul(series, exp2_or_zero(n, kFloor));
}

// x sigmoid(x slope) for a slope above zero, with no exponential that could overflow.
inline Vec self_gated(Vec x, Vec slope) {
  const Vec above = larger(splat(0), x), below = minus(x, above);
  const Vec small = exp_negative(mul(minus(below, above), slope));
  return divide(mul_add(below, small, above), plus(small, splat(1)));
}

inline Vec sigmoid(Vec x) {
  const Vec small = exp_negative(mul(magnitude(x), splat(-1)));
  return divide(if_below(x, splat(0), small, splat(1)), plus(small, splat(1)));
}

// x (1 + tanh u) / 2 is x sigmoid(2u).
inline Vec gelu_tanh(Vec x) {
  return self_gated(x, mul_add(mul(x, x), splat(0.0713548163f), splat(1.59576912f)));
}

// Keeps GCC from loading the vector again at each of its uses.
template <class Vector>
inline Vector in_register(Vector v) {
#if defined(__GNUC__) && defined(__AVX2__)
  __asm__("" : "+v"(v));
#endif
  return v;
}

inline void prefetch(const void* p) {
#if defined(__GNUC__)
  __builtin_prefetch(p);
#endif
}

// Writes the transpose of an 8 x 8 block.
inline void transpose8(const float* from, i64 from_stride, float* to, i64 to_stride) {
#if defined(__AVX2__)
  for (int half = 0; half < 8; half += 4) {
    __m256 r[4];  // four columns of rows i and i + 4
    for (int i = 0; i < 4; ++i) {
      const float* p = from + i * from_stride + half;
      r[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(p)),
                                  _mm_loadu_ps(p + 4 * from_stride), 1);
    }
    __m256 low01 = _mm256_unpacklo_ps(r[0], r[1]), high01 = _mm256_unpackhi_ps(r[0], r[1]);
    __m256 low23 = _mm256_unpacklo_ps(r[2], r[3]), high23 = _mm256_unpackhi_ps(r[2], r[3]);
    float* out = to + half * to_stride;
    _mm256_storeu_ps(out, _mm256_shuffle_ps(low01, low23, 0x44));
    _mm256_storeu_ps(out + to_stride, _mm256_shuffle_ps(low01, low23, 0xee));
    _mm256_storeu_ps(out + 2 * to_stride, _mm256_shuffle_ps(high01, high23, 0x44));
    _mm256_storeu_ps(out + 3 * to_stride, _mm256_shuffle_ps(high01, high23, 0xee));
  }
#else
  for (int i = 0; i < 8; ++i)
    for (int j = 0; j < 8; ++j) to[j * to_stride + i] = from[i * from_stride + j];
#endif
}

}  // namespace
