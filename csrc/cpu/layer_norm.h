// LayerNorm. `norm` is the gain, followed by the shift.
#pragma once

#include "simd.h"

namespace cdt::CDT_LEVEL {

constexpr float kNormEpsilon = 1e-5f;

// A row less its mean, over its deviation.
struct Unit {
  const float* x;
  float mean, scale;

  template <class At>
  CDT_INLINE Floats operator()(At at) const {
    return (at.load(x) - mean) * scale;
  }
};

// Calls body(row, unit) for each row. One row's statistics are a long chain of waits, so a few rows
// take each stage together.
template <class Body>
CDT_INLINE void each_unit(Rows<const float> x, int rows, int width, Body body) {
  const float share = 1.0f / width;
  for (int first = 0; first < rows; first += kLanes) {
    const int count = lesser(kLanes, rows - first);
    float means[kLanes], scales[kLanes] = {};
    for (int i = 0; i < count; ++i) {
      Floats total{};
      across(width, [&](auto at) { total += at.load(x[first + i]); });
      means[i] = sum(total) * share;
    }
    for (int i = 0; i < count; ++i) {
      Floats squares{};
      across(width, [&](auto at) {
        const Floats centred = at.inside(at.load(x[first + i]) - means[i]);
        squares += centred * centred;
      });
      scales[i] = sum(squares);
    }
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) scales[i] = 1 / __builtin_sqrtf(scales[i] * share + kNormEpsilon);
    for (int i = 0; i < count; ++i) body(first + i, Unit{x[first + i], means[i], scales[i]});
  }
}

// Hands each part of a row's gradient to emit(at, d_x). unit(at) and d_unit(at) give their parts.
template <class OfUnit, class OfGradient, class Emit>
CDT_INLINE void normalise_backward(OfUnit unit, float scale, OfGradient d_unit, int width,
                                   Emit emit) {
  Floats total{}, moments{};
  across(width, [&](auto at) {
    total += d_unit(at);
    moments += d_unit(at) * unit(at);
  });
  const float share = scale / width, mean = sum(total) * share, moment = sum(moments) * share;
  across(width, [&](auto at) { emit(at, d_unit(at) * scale - mean - unit(at) * moment); });
}

// Hands each part of the result to emit(at, y).
template <class Emit>
CDT_INLINE void layer_norm(const Unit unit, const float* norm, int width, Emit emit) {
  across(width, [&](auto at) { emit(at, unit(at) * at.load(norm) + at.load(norm + width)); });
}

// Hands each part of the row's gradient to emit(at, d_x), which may overwrite that part of d_y.
template <class Emit>
CDT_INLINE void layer_norm_backward(const Unit unit, const float* d_y, const float* norm,
                                    float* d_norm, int width, Emit emit) {
  const auto d_unit = [&](auto at) { return at.load(d_y) * at.load(norm); };
  normalise_backward(unit, unit.scale, d_unit, width, [&](auto at, Floats d_x) {
    if (d_norm) {
      at.add(d_norm, at.load(d_y) * unit(at));
      at.add(d_norm + width, at.load(d_y));
    }
    emit(at, d_x);
  });
}

}  // namespace cdt::CDT_LEVEL
