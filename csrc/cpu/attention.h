// Causal attention with dropout, one head of one sequence at a time, within L1 and L2.
//
// Scores are kept transposed, [keys, queries], so a vector holds several queries and softmax needs
// no sum across lanes. The spare lanes come first, beside the queries that see the fewest keys.
// Products skip the tiles that the causal mask would zero.
#pragma once

#include "product.h"

namespace cdt::CDT_LEVEL {

// 10 accumulators fill the FMA pipes and fit 16 registers; 5 divides the presets' token counts.
constexpr int kTileRows = 5;

struct Strided {
  const float* data;
  int64_t row_stride, inner_stride;
};

// The part of a row tile's product that the mask leaves.
struct Extent {
  int first_column, begin, end;
};

template <int kVectors, bool kAdd, class At>
CDT_INLINE void tile(const float* const* a, int64_t a_step, Rows<const float> b, Extent extent,
                     At at, Rows<float> out, int rows) {
  Floats sums[kTileRows][kVectors] = {};
  for (int64_t i = extent.begin; i < extent.end; ++i) {
    Floats right[kVectors];
    for (int v = 0; v < kVectors; ++v) right[v] = at.load(b[i] + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      for (int v = 0; v < kVectors; ++v) sums[r][v] += a[r][i * a_step] * right[v];
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) {
    if (r >= rows) break;
    for (int v = 0; v < kVectors; ++v) {
      float* target = out[r] + v * kLanes;
      kAdd ? at.add(target, sums[r][v]) : at.store(target, sums[r][v]);
    }
  }
}

// out[rows, columns] = a @ b, where extent_of(first row, last row) bounds each row tile's work.
template <bool kAdd, class ExtentOf>
inline void masked_product(int rows, int columns, Strided a, Rows<const float> b, Rows<float> out,
                           ExtentOf extent_of) {
  for (int row = 0; row < rows; row += kTileRows) {
    const int count = lesser(kTileRows, rows - row);
    const float* left[kTileRows];
    for (int r = 0; r < kTileRows; ++r)
      left[r] = a.data + (row + lesser(r, count - 1)) * a.row_stride;
    const Extent extent = extent_of(row, row + count - 1);
    int column = extent.first_column;
    for (; kLanes == 16 && column + 4 * kLanes <= columns; column += 4 * kLanes) {  // 32 registers
      tile<4, kAdd>(left, a.inner_stride, b, extent, Whole{column}, out.from(row), count);
    }
    for (; column + 2 * kLanes <= columns; column += 2 * kLanes) {
      tile<2, kAdd>(left, a.inner_stride, b, extent, Whole{column}, out.from(row), count);
    }
    across(columns - column, [&](auto at) {
      at.column += column;
      tile<1, kAdd>(left, a.inner_stride, b, extent, at, out.from(row), count);
    });
  }
}

// One head's queries, keys and values, or their gradients.
struct Qkv {
  Rows<float> q, k, v;
};

// A thread's view of the problem, with its scratch space. In `weights` and `d_scores`, a band of keys
// from keys_for(column) on is kept at zero, so a product's tiles may overhang the causal mask.
class Attender {
 public:
  const int head_dim, tokens, first, stride;
  const int queries = tokens / stride, padded = whole_vectors(queries), spare = padded - queries;

  Attender(int head_dim, int tokens, int first, int stride, Scratch& scratch)
      : head_dim(head_dim), tokens(tokens), first(first), stride(stride) {
    const auto take = [&](int64_t rows) {
      return Rows<float>{scratch.take(rows * padded), padded};
    };
    columns = take(head_dim), weights = take(tokens), d_scores = take(tokens);
    by_lane = take(1).data;
    memset(by_lane, 0, 4 * spare);
    memset(columns.data, 0, 4 * head_dim * padded);
    for (int column = 0; column < padded; column += kLanes) {
      const int seen = keys_for(column);
      for (int key = seen; key < lesser(seen + kTileRows * stride, tokens); ++key) {
        Whole{column}.store(weights[key], Floats{}), Whole{column}.store(d_scores[key], Floats{});
      }
    }
  }

  int64_t softmax_size() const { return int64_t(tokens) * padded; }

  // `item` numbers the head among all sequences'. `kept` gets each query's sum of weights, if
  // given.
  void forward(Qkv in, const Mask mask, int64_t item, float* saved, Rows<float> mixed,
               float* kept) {
    const Rows<float> softmax{saved, padded}, weights = this->weights;
    const float scale = this->scale;
    pair_up(in.k, in.q, softmax);
    for (Whole at{0}; at.column < padded; at.column += kLanes) {
      const int seen = keys_for(at.column), tokens = this->tokens;
      const Ints position = greater(lane_numbers() + (at.column - spare), Ints{}) * stride + first;
      Floats peak = at.load(softmax[0]), total{}, left{};
      for (int key = 1; key < seen; ++key) {
        peak = position >= key ? greater(at.load(softmax[key]), peak) : peak;
      }
      for (int key = 0; key < seen; ++key) {
        Floats weight = exp_of_negative((at.load(softmax[key]) - peak) * scale);
        weight = position >= key ? weight : Floats{};
        at.store(softmax[key], weight);
        total += weight;
      }
      const Floats share = 1 / total;
      const uint32_t index = (item * queries + at.column - spare) * tokens;
      for (int key = 0; key < seen; ++key) {
        Floats weight = at.load(softmax[key]) * share;
        at.store(softmax[key], weight);
        weight = mask.apply(weight, index + key, tokens);
        at.store(weights[key], weight);
        left += weight;
      }
      if (kept) at.store(by_lane, left);
    }
    if (kept) memcpy(kept, by_lane + spare, 4 * queries);
    to_queries(weights, in.v, mixed);
  }

  // Keys and values may be one and the same. Their gradients then add up.
  void backward(Qkv in, const Mask mask, int64_t item, const float* saved, Rows<float> d_mixed,
                const float* d_kept, Qkv d) {
    const Rows<const float> softmax{saved, padded};
    const Rows<float> weights = this->weights, d_scores = this->d_scores;
    const float scale = this->scale;
    pair_up(in.v, d_mixed, d_scores);
    if (d_kept) memcpy(by_lane + spare, d_kept, 4 * queries);
    for (Whole at{0}; at.column < padded; at.column += kLanes) {
      const int seen = keys_for(at.column), tokens = this->tokens;
      const uint32_t index = (item * queries + at.column - spare) * tokens;
      const Floats shared = d_kept ? at.load(by_lane) : Floats{};
      Floats total{};
      for (int key = 0; key < seen; ++key) {
        const Floats weight = mask.apply(at.load(softmax[key]), index + key, tokens);
        const Floats d_weight = weight * (at.load(d_scores[key]) + shared);
        at.store(weights[key], weight);
        at.store(d_scores[key], d_weight);
        total += d_weight;
      }
      for (int key = 0; key < seen; ++key) {
        at.store(d_scores[key], (at.load(d_scores[key]) - at.load(softmax[key]) * total) * scale);
      }
      // The product's tiles reach a few keys further than these queries see.
      for (int key = seen; key < lesser(seen + kTileRows, tokens); ++key)
        at.store(d_scores[key], Floats{});
    }
    to_keys<false>(weights, d_mixed, d.v);
    d.k.data == d.v.data ? to_keys<true>(d_scores, in.q, d.k) : to_keys<false>(d_scores, in.q, d.k);
    to_queries(d_scores, in.k, d.q);
  }

 private:
  const float scale = 1 / __builtin_sqrtf(head_dim);
  Rows<float> columns;  // [head_dim, padded]
  Rows<float> weights;  // [tokens, padded], after dropout
  Rows<float> d_scores;    // [tokens, padded]
  float* by_lane;       // [padded]

  int position(int query) const { return first + query * stride; }
  int first_query_seeing(int key) const { return greater(key - first + stride - 1, 0) / stride; }
  // How many keys the vector of queries at `column` needs.
  int keys_for(int column) const { return position(column + kLanes - spare - 1) + 1; }

  // out[keys, padded] = by_key @ by_query.T, for the vectors of queries that see each key.
  void pair_up(Rows<float> by_key, Rows<float> by_query, Rows<float> out) const {
    transpose(by_query, queries, head_dim, columns.from(0, spare));
    masked_product<false>(tokens, padded, {by_key.data, by_key.stride, 1}, columns, out,
                          [&](int key, int) {
                            const int lane = spare + first_query_seeing(key);
                            return Extent{lane / kLanes * kLanes, 0, head_dim};
                          });
  }

  // out[queries, head_dim] = pairs.T @ by_key
  void to_queries(Rows<float> pairs, Rows<float> by_key, Rows<float> out) const {
    masked_product<false>(queries, head_dim, {pairs.data + spare, 1, padded}, by_key, out,
                          [&](int, int last) { return Extent{0, 0, position(last) + 1}; });
  }

  // out[keys, head_dim] = pairs @ by_query
  template <bool kAdd>
  void to_keys(Rows<float> pairs, Rows<float> by_query, Rows<float> out) const {
    masked_product<kAdd>(tokens, head_dim, {pairs.data + spare, padded, 1}, by_query, out,
                         [&](int key, int) { return Extent{0, first_query_seeing(key), queries}; });
  }
};

}  // namespace cdt::CDT_LEVEL
