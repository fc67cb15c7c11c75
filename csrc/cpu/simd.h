// Vectors, threads and dropout for the CPU kernels.
//
// Each kernel file is compiled once for each SIMD level, with CDT_LEVEL naming its namespace and
// CDT_LANES the floats in a vector. Kernels use no inline code from outside that namespace, such as
// std::vector: the linker could keep its AVX-512 copy for all levels.
#pragma once

#include <cstdlib>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif

#include "../stream.h"
#include "types.h"

#if CDT_LANES == 16 && defined(__AVX512F__)
#define CDT_AVX512
#endif
#define CDT_INLINE inline __attribute__((always_inline))

namespace cdt::CDT_LEVEL {

#include "kernels.inc"

constexpr int kLanes = CDT_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes), aligned(2)));
using Bf16 = uint16_t;  // rows of these have room for whole vectors

template <class T>
CDT_INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
CDT_INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

CDT_INLINE int whole_vectors(int count) { return (count + kLanes - 1) / kLanes * kLanes; }

CDT_INLINE Floats splat(float x) { return x - Floats{}; }

CDT_INLINE Ints lane_numbers() {
  Ints numbers;
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

CDT_INLINE float sum(Floats x) {
  using Four = float __attribute__((vector_size(16)));
  Four total{};
  for (int i = 0; i < kLanes; i += 4) total += Four{x[i], x[i + 1], x[i + 2], x[i + 3]};
  return (total[0] + total[2]) + (total[1] + total[3]);
}

// To the nearest bf16, ties to even, in each word's high half.
CDT_INLINE Words rounded(Floats x) {
  const Words bits = (Words)x;
  return x == x ? (bits + 0x7FFFu + (bits >> 16 & 1u)) & 0xFFFF0000u : Words{} + 0x7FC00000u;
}

// Compilers make several instructions of these conversions, where AVX-512 has one.
CDT_INLINE Words widened(Halves x) {
#ifdef CDT_AVX512
  return (Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)x);
#else
  return __builtin_convertvector(x, Words);
#endif
}

CDT_INLINE Halves narrowed(Floats x) {
#ifdef CDT_AVX512
  if (kHasBf16) {
    __m256i result;
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(result) : "v"(x));
    return (Halves)result;
  }
#endif
  return __builtin_convertvector(rounded(x) >> 16, Halves);
}

template <class T>
struct Rows {
  T* data;
  int64_t stride;

  CDT_INLINE T* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row, int64_t column = 0) const {
    return {data + row * stride + column, stride};
  }
  Rows every(int step, int first) const { return {data + first * stride, stride * step}; }
  operator Rows<const T>() const { return {data, stride}; }
};

// Whole cache lines, and an odd number of them, so that a column's lines spread over the cache.
template <class T>
CDT_INLINE int64_t pitch(int columns) {
  constexpr int kLine = 64 / sizeof(T);
  return ((columns + kLine - 1) / kLine | 1) * kLine;
}

// Hands out the thread's buffers. A copy hands out those that come after, so a function that takes
// it by value gives its own back as it returns.
struct Scratch {
  int taken = 0;

  template <class T = float>
  T* take(int64_t count) {
    return static_cast<T*>(thread_buffer(taken++, count * sizeof(T)));
  }
  template <class T = float>
  Rows<T> rows(int64_t count, int columns) {
    return {take<T>(count * pitch<T>(columns)), pitch<T>(columns)};
  }
};

// A place in a row. A kernel's body is written once against this, and serves the ragged end too.
template <bool kWhole>
struct Place {
  int column;
  int count = kLanes;

  CDT_INLINE Floats load(const float* row) const {
#ifdef CDT_AVX512
    if (!kWhole) return _mm512_maskz_loadu_ps((1u << count) - 1, row + column);
#elif CDT_LANES == 8 && defined(__AVX2__)
    if (!kWhole) return _mm256_maskload_ps(row + column, (__m256i)(lane_numbers() < count));
#endif
    Floats x{};
    memcpy(&x, row + column, 4 * (kWhole ? kLanes : count));
    return x;
  }
  CDT_INLINE void store(float* row, Floats x) const {
    using Unaligned = float __attribute__((vector_size(4 * kLanes), aligned(4)));
    // A typed store: after a memcpy the compiler would have to reload every pointer and size.
    if (kWhole) *reinterpret_cast<Unaligned*>(row + column) = x;
#ifdef CDT_AVX512
    else _mm512_mask_storeu_ps(row + column, (1u << count) - 1, x);
#else
    else memcpy(row + column, &x, 4 * count);
#endif
  }
  CDT_INLINE Floats load(const Bf16* row) const {
    return (Floats)(widened(halves(row)) << 16);
  }
  CDT_INLINE Halves halves(const Bf16* row) const {
    return *reinterpret_cast<const Halves*>(row + column);
  }
  CDT_INLINE Halves halves(const float* row) const { return narrowed(load(row)); }
  // A whole vector, so that a row of odd length ends in the zero that completes its last pair.
  CDT_INLINE void store(Bf16* row, Floats x) const {
    *reinterpret_cast<Halves*>(row + column) = narrowed(inside(x));
  }
  CDT_INLINE void add(float* row, Floats x) const { store(row, load(row) + x); }
  CDT_INLINE Floats inside(Floats x) const {
    return kWhole ? x : (lane_numbers() < count ? x : Floats{});
  }
};
using Whole = Place<true>;

template <class Body>
CDT_INLINE void across(int width, Body body) {
  int column = 0;
  for (; column + kLanes <= width; column += kLanes) body(Whole{column});
  if (__builtin_expect(column < width, 0)) body(Place<false>{column, width - column});
}

CDT_INLINE Floats relu(Floats x) { return x < 0 ? Floats{} : x; }  // this way round, a NaN stays
CDT_INLINE Floats relu_backward(Floats y, Floats d_y) { return y > 0 ? d_y : Floats{}; }

// exp for x <= 0, to 2e-7. Results too small to matter are 0, since denormals are slow.
CDT_INLINE Floats exp_of_negative(Floats x) {
  const Floats shifted = x * 1.44269504f + 12582912.0f;  // 1.5 * 2^23 rounds to an integer
  const Floats n = shifted - 12582912.0f;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = splat(1.0f / 720);
  series = (((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
  series = (series * r + 1.0f) * r + 1.0f;
  const Floats power = (Floats)(((Words)shifted + 127u) << 23);
  return x < -50.0f ? Floats{} : series * power;
}

// Redraws a site's dropout mask from the counter-based stream.
struct Mask {
  bool active;
  uint32_t key;
  int32_t threshold;
  float gain;

  explicit Mask(Dropout d, uint32_t offset = 0)
      : active(d.clock != nullptr),
        key(active ? stream_key(d.clock[0], d.clock[1], d.site + offset) : 0),
        threshold(d.threshold),
        gain(d.gain) {}

  // Lane i holds element index + i * step.
  CDT_INLINE Floats apply(Floats x, uint32_t index, uint32_t step = 1) const {
    if (!active) return x;
    Words bits = (Words)lane_numbers() * (step * kIndexStride) + (index * kIndexStride + key);
    mix(bits);
    return (Ints)(bits >> 8) >= threshold ? x * gain : Floats{};
  }
};

// Runs body(shard, begin, end) on even parts of [0, count). The threads are OpenMP's, and so the
// same ones that PyTorch and its matrix libraries use. A result depends on `shards` alone.
template <class Body>
inline void in_shards(int shards, int64_t count, int64_t floats_each, Body body) {
  void* failure = nullptr;
#ifdef _OPENMP
  const int threads = count * floats_each < 16384 ? 1 : lesser(shards, omp_get_max_threads());
#pragma omp parallel for num_threads(threads) schedule(static) if (threads > 1)
#endif
  for (int shard = 0; shard < shards; ++shard) {
    Body own = body;  // a local copy keeps the captures in registers
    try {
      own(shard, count * shard / shards, count * (shard + 1) / shards);
    } catch (...) {
      keep_exception(&failure);
    }
  }
  if (failure) throw_kept(failure);
  (void)floats_each;
}

// A shard's partial gradient, zeroed; null if the weight is frozen.
inline float* open_grad(Weight weight, int shard, int size) {
  if (!weight.grad) return nullptr;
  return static_cast<float*>(memset(weight.grad + shard * weight.shard_stride, 0, 4 * size));
}

}  // namespace cdt::CDT_LEVEL
