// Bias, dropout, residual add and LayerNorm.
#include "layer_norm.h"

namespace cdt::CDT_LEVEL {

void add_norm_forward(int shards, int rows, int width, const float* stream, int64_t stream_stride,
                      const float* branch, const float* bias, const float* norm, Dropout dropout,
                      float* total, float* normed) {
  const Mask mask(dropout);
  in_shards(shards, rows, 4 * width, [=](int, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t start = row * width;
      across(width, [&](auto at) {
        const Floats kept = mask.apply(at.load(branch + start) + at.load(bias), start + at.column);
        at.store(total + start, at.load(stream + row * stream_stride) + kept);
      });
    }
    each_unit({total + begin * width, width}, end - begin, width, [&](int row, Unit unit) {
      float* out = normed + (begin + row) * width;
      layer_norm(unit, norm, width, [&](auto at, Floats y) { at.store(out, y); });
    });
  });
}

void add_norm_backward(int shards, int rows, int width, const float* total, Weight bias,
                       Weight norm, int first, int stride, Dropout dropout, const float* d_total,
                       const float* d_normed, float* d_stream, float* d_branch) {
  const Mask mask(dropout);
  in_shards(shards, rows, 4 * width, [=](int shard, int64_t begin, int64_t end) {
    float* d_bias = open_grad(bias, shard, width);
    float* d_norm = open_grad(norm, shard, 2 * width);
    each_unit({total + begin * width, width}, end - begin, width, [&](int row, Unit unit) {
      const int64_t start = (begin + row) * width;
      float* d_tokens = d_stream + start * stride;
      if (stride > 1) memset(d_tokens, 0, 4 * stride * width);
      layer_norm_backward(unit, d_normed + start, norm.value, d_norm, width, [&](auto at, Floats d) {
        if (d_total) d += at.load(d_total + start);
        at.store(d_tokens + first * width, d);
        d = mask.apply(d, start + at.column);
        if (d_branch) at.store(d_branch + start, d);
        if (d_bias) at.add(d_bias, d);
      });
    });
  });
}

}  // namespace cdt::CDT_LEVEL
