// LayerNorm of one row. `norm` is the gain, followed by the shift.
#pragma once

#include "simd.h"

namespace cdt::CDT_LEVEL {

constexpr float kNormEpsilon = 1e-5f;

CDT_INLINE float row_mean(const float* x, int width) {
  Floats total{};
  across(width, [&](auto at) { total += at.load(x); });
  return sum(total) / width;
}

// Hands each part of the row less its mean, times a scale, to emit(at, unit). Returns that scale.
template <class Emit>
CDT_INLINE float normalise(const float* x, int width, Emit emit) {
  const float mean = row_mean(x, width);
  Floats squares{};
  across(width, [&](auto at) {
    const Floats centred = at.inside(at.load(x) - mean);
    squares += centred * centred;
  });
  const float scale = 1 / __builtin_sqrtf(sum(squares) / width + kNormEpsilon);
  across(width, [&](auto at) { emit(at, (at.load(x) - mean) * scale); });
  return scale;
}

template <class T, class Emit>
CDT_INLINE void normalise_backward(const T* unit, float scale, const float* d_unit, int width,
                                   Emit emit) {
  Floats pulls{}, moments{};
  across(width, [&](auto at) {
    pulls += at.load(d_unit);
    moments += at.load(d_unit) * at.load(unit);
  });
  const float share = scale / width, mean_pull = sum(pulls) * share,
              mean_moment = sum(moments) * share;
  across(width, [&](auto at) {
    emit(at, at.load(d_unit) * scale - mean_pull - at.load(unit) * mean_moment);
  });
}

// Hands each part of the result to emit(at, y).
template <class Emit>
CDT_INLINE float layer_norm(const float* x, const float* norm, int width, Emit emit) {
  return normalise(x, width, [&](auto at, Floats unit) {
    emit(at, unit * at.load(norm) + at.load(norm + width));
  });
}

// Hands each part of x's gradient to emit(at, d_x), which may overwrite that part of d_y.
template <class Emit>
CDT_INLINE void layer_norm_backward(const float* x, const float* d_y, const float* norm,
                                    float* d_norm, int width, Emit emit) {
  const float mean = row_mean(x, width);
  Floats squares{}, pulls{}, moments{};
  across(width, [&](auto at) {
    const Floats centred = at.inside(at.load(x) - mean), pull = at.load(d_y) * at.load(norm);
    squares += centred * centred;
    pulls += pull;
    moments += pull * centred;
  });
  const float scale = 1 / __builtin_sqrtf(sum(squares) / width + kNormEpsilon);
  const float mean_pull = sum(pulls) / width, mean_moment = sum(moments) * scale / width;
  across(width, [&](auto at) {
    const Floats unit = (at.load(x) - mean) * scale, d = at.load(d_y);
    if (d_norm) {
      at.add(d_norm, d * unit);
      at.add(d_norm + width, d);
    }
    emit(at, (d * at.load(norm) - mean_pull - unit * mean_moment) * scale);
  });
}

}  // namespace cdt::CDT_LEVEL
