// Token embedding, its LayerNorm and dropout, and the first block's LayerNorm.
#include "layer_norm.h"

namespace cdt::CDT_LEVEL {

void embed_forward(int shards, Batch batch, const float* actions, const float* second_actions,
                   int kinds, int width, const float* matrix, const float* time, int time_rows,
                   const float* inner, const float* norm, Dropout dropout, float* features,
                   float* raw, float* stream, float* normed) {
  const Mask mask(dropout);
  const int batch_steps = batch.windows * batch.steps, returns_dim = kinds - 2;
  const int inputs = returns_dim + batch.observation_dim + batch.action_dim;
  const int all_steps = second_actions ? 2 * batch_steps : batch_steps;
  in_shards(shards, all_steps, 4 * kinds * width, [=](int, int64_t begin, int64_t end) {
    for (int64_t own_step = begin; own_step < end; ++own_step) {
      const int64_t step = own_step % batch_steps;
      const int64_t when = batch.first_steps[step / batch.steps] + step % batch.steps;
      const float* time_row = time + lesser<int64_t>(when, time_rows - 1) * width;
      const float* sources[] = {
          batch.returns + step, batch.observations + step * batch.observation_dim,
          (own_step < batch_steps ? actions : second_actions) + step * batch.action_dim};
      const int dims[] = {1, batch.observation_dim, batch.action_dim};

      for (int kind = 0, column = 0; kind < kinds; ++kind) {
        const float* source = sources[kind + 1 - returns_dim];
        const int dim = dims[kind + 1 - returns_dim];
        const int64_t row = own_step * kinds + kind, start = row * width;
        float* feature_row = features + row * (inputs + kinds);
        memset(feature_row, 0, 4 * (inputs + kinds));
        memcpy(feature_row + column, source, 4 * dim);
        feature_row[inputs + kind] = 1;

        const float* weights = matrix + column * width;
        across(width, [&](auto at) {
          Floats x = at.load(time_row) + at.load(matrix + (inputs + kind) * width);
          for (int i = 0; i < dim; ++i) x += source[i] * at.load(weights + i * width);
          at.store(raw + start, x);
        });
        column += dim;
      }
    }
    const int64_t first = begin * kinds * width, rows = (end - begin) * kinds;
    each_unit({raw + first, width}, rows, width, [&](int64_t row, Unit unit) {
      const int64_t start = first + row * width;
      layer_norm(unit, inner, width, [&](auto at, Floats y) {
        at.store(stream + start, mask.apply(y, start + at.column));
      });
    });
    each_unit({stream + first, width}, rows, width, [&](int64_t row, Unit unit) {
      float* out = normed + first + row * width;
      layer_norm(unit, norm, width, [&](auto at, Floats y) { at.store(out, y); });
    });
  });
}

void embed_backward(int shards, int rows, int width, const float* raw, const float* stream,
                    Weight inner, Weight norm, Dropout dropout, const float* d_stream,
                    const float* d_normed, float* d_raw) {
  const Mask mask(dropout);
  in_shards(shards, rows, 4 * width, [=](int shard, int64_t begin, int64_t end) {
    float* d_inner = open_grad(inner, shard, 2 * width);
    float* d_norm = open_grad(norm, shard, 2 * width);
    each_unit({stream + begin * width, width}, end - begin, width, [&](int row, Unit unit) {
      const int64_t start = (begin + row) * width;
      layer_norm_backward(unit, d_normed + start, norm.value, d_norm, width, [&](auto at, Floats d) {
        at.store(d_raw + start, mask.apply(d + at.load(d_stream + start), start + at.column));
      });
    });
    each_unit({raw + begin * width, width}, end - begin, width, [&](int row, Unit unit) {
      float* out = d_raw + (begin + row) * width;
      layer_norm_backward(unit, out, inner.value, d_inner, width,
                          [&](auto at, Floats d) { at.store(out, d); });
    });
  });
}

// Each shard owns a range of the table's rows, so no two threads add to one.
void time_backward(int shards, Batch batch, int sequences, int kinds, int width,
                   const float* d_raw, float* d_time, int time_rows) {
  in_shards(shards, time_rows, width, [=](int, int64_t begin, int64_t end) {
    memset(d_time + begin * width, 0, 4 * (end - begin) * width);
    for (int64_t sequence = 0; sequence < sequences; ++sequence) {
      const int64_t first = batch.first_steps[sequence % batch.windows];
      for (int step = 0; step < batch.steps; ++step) {
        const int64_t row = lesser<int64_t>(first + step, time_rows - 1);
        if (row < begin || row >= end) continue;
        const float* tokens = d_raw + (sequence * batch.steps + step) * kinds * width;
        across(width, [&](auto at) {
          Floats total = at.load(tokens);
          for (int kind = 1; kind < kinds; ++kind) total += at.load(tokens + kind * width);
          at.add(d_time + row * width, total);
        });
      }
    }
  });
}

}  // namespace cdt::CDT_LEVEL
