// How the trunk op sees a block's weights: as squares of [width, width], each with a row of biases.
//
// They are an exact rewriting of the stored weights, made once for each pass:
// - The MLP is four slices, so that all activations have one shape, and stay in cache.
// - A LayerNorm's gain and shift go into the squares that read it. What is left of it is a *unit*:
//   the row less its mean, over its deviation.
// - With one head, the keys' square is *folded* into the queries', and the values' into the
//   output's. The units then serve as both keys and values, and a block has ten squares, not
//   twelve.
#pragma once

#include "product.h"

namespace cdt::CDT_LEVEL {

constexpr int kSlices = 4;
enum Square { kQuery, kOut, kUp, kDown = kUp + kSlices, kKey = kDown + kSlices, kValue, kSquares };

inline bool is_folded(const Trunk& trunk) { return trunk.heads == 1; }
inline int squares_in_use(const Trunk& trunk) { return is_folded(trunk) ? kKey : kSquares; }

// Without dropout, a first block's unit is affine in the token's few inputs, but for its two
// LayerNorms' scales. So is its product with a square, which then needs no sum over the width:
//   unit @ square = scale * (embedding's scale * (inputs @ matrix + time) + shift)
struct Shortcut {
  Rows<float> matrix, time;
  float* shift;
};

// It pays where the tables serve many passes, and are small.
inline bool has_shortcuts(const Trunk& trunk) {
  return trunk.use == kActing && is_folded(trunk) && trunk.layers > 1 &&
         trunk.features <= trunk.width && trunk.time_rows <= 4096;
}

// The squares as right operands. For training they follow again, transposed; for acting, shortcuts.
template <class T>
struct Packed {
  const Trunk& trunk;
  float* data;
  int width = trunk.width, squares = squares_in_use(trunk);

  int64_t square_size() const { return panels_size<T>(width, width) + pitch<float>(width); }
  int64_t forward_size() const { return trunk.layers * squares * square_size(); }
  int64_t shortcut_size() const {
    return (trunk.features + trunk.time_rows + 1) * pitch<float>(width);
  }
  int64_t size() const {
    return forward_size() * (1 + (trunk.use == kTraining)) +
           has_shortcuts(trunk) * 2 * shortcut_size();
  }

  float* bias(int layer, int square) const {
    return data + (layer * squares + square) * square_size();
  }
  float* words(int layer, int square, bool backward) const {
    return bias(layer, square) + backward * forward_size() + pitch<float>(width);
  }
  Panels operator()(int layer, int square, bool backward) const {
    return panels_at<T>(words(layer, square, backward), width);
  }
  // For kQuery and kOut.
  Shortcut shortcut(int square) const {
    const Rows<float> all{data + forward_size() + square * shortcut_size(), pitch<float>(width)};
    return {all, all.from(trunk.features), all[trunk.features + trunk.time_rows]};
  }
};

// One shard's gradients of the squares, [inputs + 1, outputs], and of the embedding's matrix.
// Those of the kDown squares are transposed, like their weights, and have no biases.
struct Sums {
  const Trunk& trunk;
  float* data;

  Sums(const Trunk& trunk, float* all, int shard)
      : trunk(trunk), data(all ? all + shard * size() : nullptr) {}

  int64_t first_row(int layer, int square) const {
    return int64_t(layer * squares_in_use(trunk) + square) * (trunk.width + 1);
  }
  int64_t size() const {
    return (first_row(trunk.layers, 0) + trunk.features) * pitch<float>(trunk.width);
  }
  Rows<float> operator()(int layer, int square) const {
    return Rows<float>{data, pitch<float>(trunk.width)}.from(first_row(layer, square));
  }
  Rows<float> embedding() const { return (*this)(trunk.layers, 0); }
};

}  // namespace cdt::CDT_LEVEL
