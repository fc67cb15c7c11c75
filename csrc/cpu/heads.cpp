// The two networks' heads, each with its loss over real steps.
#include "simd.h"

namespace cdt::CDT_LEVEL {
namespace {

float real_steps(const Batch& batch) {
  int64_t count = 0;
  for (int window = 0; window < batch.windows; ++window) count += batch.lengths[window];
  return float(count);
}

CDT_INLINE float dot(const float* a, const float* b, int width) {
  Floats total{};
  across(width, [&](auto at) { total += at.load(a) * at.load(b); });
  return sum(total);
}

// Adds one output's part of a linear head's gradients.
CDT_INLINE void pull_output(float d, const float* x, const float* weight, int width, float* d_x,
                            float* d_weight) {
  across(width, [&](auto at) {
    at.add(d_x, d * at.load(weight));
    if (d_weight) at.add(d_weight, d * at.load(x));
  });
}

}  // namespace

void action_forward(int shards, Batch batch, int width, const float* x, const float* weight,
                    const float* bias, float* actions, float* error) {
  const float count = real_steps(batch);
  const int dim = batch.action_dim, steps = batch.steps;
  in_shards(shards, batch.windows, steps * width, [=](int, int64_t begin, int64_t end) {
    for (int64_t window = begin; window < end; ++window) {
      float* out = actions + window * steps * dim;
      for (int step = 0; step < steps; ++step) {
        const float* row = x + (window * steps + step) * width;
        for (int a = 0; a < dim; ++a) out[step * dim + a] = dot(row, weight + a * width, width) + bias[a];
      }
      across(steps * dim, [&](auto at) {
        const Floats z = at.load(out), decay = exp_of_negative(2 * (z < 0 ? z : -z));
        at.store(out, (z < 0 ? decay - 1 : 1 - decay) / (1 + decay));  // tanh
      });
      Floats squares{};
      across(batch.lengths[window] * dim, [&](auto at) {
        const Floats miss = at.load(out) - at.load(batch.actions + window * steps * dim);
        squares += miss * miss;
      });
      error[window] = sum(squares) / count;
    }
  });
}

void action_backward(int shards, Batch batch, int width, const float* x, Weight weight, Weight bias,
                     const float* actions, const float* d_actions, const float* d_error,
                     int64_t d_error_stride, float* d_x) {
  const float count = real_steps(batch);
  const int dim = batch.action_dim, steps = batch.steps;
  in_shards(shards, batch.windows * steps, width, [=](int shard, int64_t begin, int64_t end) {
    float* d_weight = open_sink(weight, shard, dim * width);
    float* d_bias = open_sink(bias, shard, dim);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t window = row / steps;
      const bool real = row % steps < batch.lengths[window];
      memset(d_x + row * width, 0, 4 * width);
      for (int a = 0; a < dim; ++a) {
        const int64_t i = row * dim + a;
        float d = d_actions ? d_actions[i] : 0;
        if (real) d += 2 * (actions[i] - batch.actions[i]) * d_error[window * d_error_stride] / count;
        d *= 1 - actions[i] * actions[i];
        pull_output(d, x + row * width, weight.value + a * width, width, d_x + row * width,
                    d_weight ? d_weight + a * width : nullptr);
        if (d_bias) d_bias[a] += d;
      }
    }
  });
}

// With `fit`, Eq. 1's squared error and hinge; without, the mean reward of Eq. 2.
void reward_forward(int shards, Batch batch, int copies, bool fit, int width, const float* x,
                    const float* weight, const float* bias, float* rewards, float* shares) {
  const float count = real_steps(batch);
  const int64_t steps = batch.steps, half = batch.windows * steps;
  in_shards(shards, batch.windows, steps * width, [=](int, int64_t begin, int64_t end) {
    for (int64_t window = begin; window < end; ++window) {
      float term = 0, hinge = 0;
      for (int64_t row = window * steps; row < window * steps + batch.lengths[window]; ++row) {
        rewards[row] = dot(x + row * width, weight, width) + *bias;
        const float miss = rewards[row] - batch.rewards[row];
        term += fit ? miss * miss : rewards[row];
        if (copies == 2) {
          rewards[half + row] = dot(x + (half + row) * width, weight, width) + *bias;
          hinge += greater(0.0f, rewards[half + row] - rewards[row]);
        }
      }
      shares[window] = term / count;
      shares[batch.windows + window] = hinge / count;
    }
  });
}

void reward_backward(int shards, Batch batch, int copies, bool fit, int width, const float* x,
                     Weight weight, Weight bias, const float* rewards, const float* d_term,
                     int64_t term_stride, const float* d_hinges, int64_t hinge_stride, float* d_x) {
  const float count = real_steps(batch);
  const int64_t steps = batch.steps, half = batch.windows * steps;
  in_shards(shards, copies * half, width, [=](int shard, int64_t begin, int64_t end) {
    float* d_weight = open_sink(weight, shard, width);
    float* d_bias = open_sink(bias, shard, 1);
    memset(d_x + begin * width, 0, 4 * (end - begin) * width);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t logged = row % half, window = logged / steps;
      if (logged % steps >= batch.lengths[window]) continue;
      float d = d_term[window * term_stride];
      if (fit) d *= 2 * (rewards[logged] - batch.rewards[logged]);
      if (copies == 2) {
        // Strictly above: like ReLU's, the hinge's gradient is 0 at a tie.
        const bool above = rewards[half + logged] > rewards[logged];
        const float d_hinge = above ? d_hinges[window * hinge_stride] : 0;
        d = row == logged ? d - d_hinge : d_hinge;
      }
      pull_output(d / count, x + row * width, weight.value, width, d_x + row * width, d_weight);
      if (d_bias) *d_bias += d / count;
    }
  });
}

}  // namespace cdt::CDT_LEVEL
