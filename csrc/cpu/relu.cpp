// Bias and ReLU, in place.
#include "simd.h"

namespace cdt::CDT_LEVEL {

void relu_forward(int shards, int rows, int width, float* hidden, const float* bias) {
  in_shards(shards, rows, width / 4, [=](int, int64_t begin, int64_t end) {
    for (float* row = hidden + begin * width; row < hidden + end * width; row += width) {
      across(width, [&](auto at) { at.store(row, relu(at.load(row) + at.load(bias))); });
    }
  });
}

void relu_backward(int shards, int rows, int width, const float* hidden, Weight bias,
                   float* d_hidden) {
  in_shards(shards, rows, width, [=](int shard, int64_t begin, int64_t end) {
    float* d_bias = open_grad(bias, shard, width);
    for (int64_t start = begin * width; start < end * width; start += width) {
      across(width, [&](auto at) {
        const Floats d = relu_backward(at.load(hidden + start), at.load(d_hidden + start));
        at.store(d_hidden + start, d);
        if (d_bias) at.add(d_bias, d);
      });
    }
  });
}

}  // namespace cdt::CDT_LEVEL
