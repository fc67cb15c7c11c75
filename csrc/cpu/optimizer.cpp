// Gradient norm, clip and AdamW over a network's flat buffers, and the update of alpha.
#include "simd.h"

namespace cdt::CDT_LEVEL {
namespace {

constexpr double kBeta1 = 0.9, kBeta2 = 0.999;
constexpr float kAdamEpsilon = 1e-8f, kClipEpsilon = 1e-6f;
constexpr int kNormParts = 64;

struct Rates {
  float factor, mean_correction, spread_correction;
};

Rates rates_now(const int64_t* clock, const float* table, int64_t table_rows) {
  const float* row = table + 3 * lesser(clock[1], table_rows - 1);
  return {row[0], row[1], row[2]};
}

// The moments of a weight that gets no gradient would decay into denormals, which are slow.
CDT_INLINE float flushed(float x) { return __builtin_fabsf(x) < 1e-34f ? 0.0f : x; }

CDT_INLINE float adam_direction(float grad, float& mean, float& variance, Rates rates) {
  mean = flushed(mean + float(1 - kBeta1) * (grad - mean));
  variance = flushed(float(kBeta2) * variance + float(1 - kBeta2) * grad * grad);
  return mean * rates.mean_correction /
         (__builtin_sqrtf(variance) * rates.spread_correction + kAdamEpsilon);
}

float total(const float* values, int count) {
  Floats sums{};
  across(count, [&](auto at) { sums += at.load(values); });
  return sum(sums);
}

}  // namespace

void adamw(int shards, int64_t size, int64_t vector_size, float* values, float* grads,
           const float* partial_grads, float* means, float* variances, float learning_rate,
           float weight_decay, float clip, const int64_t* clock, const float* table,
           int64_t table_rows) {
  across(vector_size, [&](auto at) {
    Floats grad{};
    for (int shard = 0; shard < shards; ++shard) grad += at.load(partial_grads + shard * vector_size);
    at.store(grads, grad);
  });

  float squares[kNormParts];
  in_shards(shards, kNormParts, size / kNormParts, [&](int, int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t start = size * part / kNormParts;
      Floats sums{};
      across(size * (part + 1) / kNormParts - start, [&](auto at) {
        sums += at.load(grads + start) * at.load(grads + start);
      });
      squares[part] = sum(sums);
    }
  });
  const float shrink = lesser(1.0f, clip / (__builtin_sqrtf(total(squares, kNormParts)) + kClipEpsilon));

  const Rates rates = rates_now(clock, table, table_rows);
  const float rate = learning_rate * rates.factor, decay = 1 - rate * weight_decay;
  in_shards(shards, size, 1, [=](int, int64_t begin, int64_t end) {
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) {
      const float direction = adam_direction(grads[i] * shrink, means[i], variances[i], rates);
      values[i] = values[i] * decay - rate * direction;
    }
  });
}

void update_alpha(const float* error, int count, float* dual, float threshold, float learning_rate,
                  float log_min, float log_max, const int64_t* clock, const float* table,
                  int64_t table_rows) {
  const Rates rates = rates_now(clock, table, table_rows);
  const float direction = adam_direction(threshold - total(error, count), dual[2], dual[3], rates);
  dual[1] = lesser(log_max, greater(log_min, dual[1] - learning_rate * direction));
  dual[0] = __builtin_expf(dual[1]);
}

void add_up(const float* shares, int count, float* sum) { *sum += total(shares, count); }

void count_step(float* steps, int64_t* clock) {
  *steps += 1;
  clock[1] += 1;
}

}  // namespace cdt::CDT_LEVEL
