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
CDT_INLINE void output_backward(float d, const float* x, const float* weight, int width, float* d_x,
                            float* d_weight) {
  across(width, [&](auto at) {
    at.add(d_x, d * at.load(weight));
    if (d_weight) at.add(d_weight, d * at.load(x));
  });
}

int amounts_of(int dim, Choices choices) {
  for (int group = 0; group < choices.count; ++group) dim -= choices.groups[group].size;
  return dim;
}

// Turns logits into probabilities, and returns their cross-entropy against `targets`.
float softmax(float* z, const float* targets, int size) {
  float peak = z[0], loss = 0, weight = 0;
  for (int i = 1; i < size; ++i) peak = greater(z[i], peak);
  for (int i = 0; i < size; ++i) loss += targets[i] * (peak - z[i]), weight += targets[i];
  Floats terms{};
  across(size, [&](auto at) { terms += at.inside(exp_of_negative(at.load(z) - peak)); });
  const float total = sum(terms);
  across(size, [&](auto at) { at.store(z, exp_of_negative(at.load(z) - peak) / total); });
  return loss + weight * __builtin_logf(total);
}

}  // namespace

void action_forward(int shards, Batch batch, int width, const float* x, const float* weight,
                    const float* bias, Choices choices, float* actions, float* error) {
  const float count = real_steps(batch);
  const int dim = batch.action_dim, steps = batch.steps, amounts = amounts_of(dim, choices);
  in_shards(shards, batch.windows, steps * width, [=](int, int64_t begin, int64_t end) {
    for (int64_t window = begin; window < end; ++window) {
      float* out = actions + window * steps * dim;
      for (int step = 0; step < steps; ++step) {
        const float* row = x + (window * steps + step) * width;
        for (int a = 0; a < dim; ++a) out[step * dim + a] = dot(row, weight + a * width, width) + bias[a];
      }
      // With no choices, a window's amounts are one unbroken run.
      const int run = choices.count ? amounts : steps * dim, real = batch.lengths[window] * dim;
      const float* logged = batch.actions + window * steps * dim;
      Floats squares{};
      float surprise = 0;
      for (int start = 0; start < steps * dim; start += greater(run, dim)) {
        across(run, [&](auto at) {
          const Floats z = at.load(out + start), decay = exp_of_negative(2 * (z < 0 ? z : -z));
          at.store(out + start, (z < 0 ? decay - 1 : 1 - decay) / (1 + decay));  // tanh
        });
        across(lesser(run, greater(real - start, 0)), [&](auto at) {
          const Floats miss = at.load(out + start) - at.load(logged + start);
          squares += miss * miss;
        });
        for (int group = 0, i = start + amounts; group < choices.count; ++group) {
          const float loss = softmax(out + i, logged + i, choices.groups[group].size);
          surprise += start < real ? loss : 0, i += choices.groups[group].size;
        }
      }
      error[window] = (sum(squares) + surprise) / count;
    }
  });
}

void action_backward(int shards, Batch batch, int width, const float* x, Weight weight, Weight bias,
                     Choices choices, const float* actions, const float* d_actions,
                     const float* d_error, int64_t d_error_stride, float* d_x) {
  const float count = real_steps(batch);
  const int dim = batch.action_dim, steps = batch.steps, amounts = amounts_of(dim, choices);
  in_shards(shards, batch.windows * steps, width, [=](int shard, int64_t begin, int64_t end) {
    float* d_weight = open_grad(weight, shard, dim * width);
    float* d_bias = open_grad(bias, shard, dim);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t window = row / steps;
      const bool real = row % steps < batch.lengths[window];
      memset(d_x + row * width, 0, 4 * width);
      const float *y = actions + row * dim, *logged = batch.actions + row * dim;
      const float share = real ? d_error[window * d_error_stride] / count : 0;
      const auto d_y = [&](int a) { return d_actions ? d_actions[row * dim + a] : 0; };
      const auto add_output = [&](int a, float d) {
        output_backward(d, x + row * width, weight.value + a * width, width, d_x + row * width,
                    d_weight ? d_weight + a * width : nullptr);
        if (d_bias) d_bias[a] += d;
      };
      for (int a = 0; a < amounts; ++a) {
        add_output(a, (d_y(a) + (real ? 2 * (y[a] - logged[a]) * share : 0)) * (1 - y[a] * y[a]));
      }
      for (int group = 0, first = amounts; group < choices.count; ++group) {
        const int end = first + choices.groups[group].size;
        float mean = 0, total = 0;
        for (int a = first; a < end; ++a) mean += y[a] * d_y(a), total += logged[a];
        for (; first < end; ++first) {
          const float of_error = real ? (total * y[first] - logged[first]) * share : 0;
          add_output(first, y[first] * (d_y(first) - mean) + of_error);
        }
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
    float* d_weight = open_grad(weight, shard, width);
    float* d_bias = open_grad(bias, shard, 1);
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
      output_backward(d / count, x + row * width, weight.value, width, d_x + row * width, d_weight);
      if (d_bias) *d_bias += d / count;
    }
  });
}

}  // namespace cdt::CDT_LEVEL
