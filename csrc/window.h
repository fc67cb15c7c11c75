// Choosing and copying a window. The CPU and CUDA samplers are both loops around this.
#pragma once

#include "stream.h"

namespace cdt {

// One array of the store, and its place in the batch.
struct Field {
  const float* source;  // [steps, width]
  float* batch;         // [windows, context, dim]
  const float* shift;   // [context, dim]: repeated for each step, so the copy is one flat loop
  const float* scale;   // [context, dim]
  int dim;
  float limit;  // scaled values are clipped to ±limit
  // Only where `terms` > 0 are there choices. The first `amounts` numbers of a step then come from
  // their columns. Each later one is an option: 1 if all of its columns have its values, else 0.
  int width, amounts, terms;
  const int64_t* columns;  // [dim, terms]
  const float* values;     // [dim, terms]
};

constexpr int kFields = 4;

// An episode, or a stretch of one.
struct Episode {
  int64_t row;         // where it begins in the store
  int64_t first_step;  // the time there
  int64_t steps;
  int64_t weight;  // of each of its steps, in the draw of a window's start
};

struct Sampler {
  Field fields[kFields];
  const int64_t* cumulative;  // [episodes + 1], ending with the sum of all steps' weights
  const Episode* table;          // [episodes]
  int64_t episodes;
  int32_t* first_steps;  // [windows]
  int32_t* lengths;      // [windows]
  int windows;
  int context;
};

struct Window {
  int64_t row;
  int32_t first_step;
  int32_t length;
};

// Starts at a step that is drawn by its weight, and stops at its episode's end.
CDT_SHARED Window choose_window(const Sampler& s, int64_t seed, int64_t step, int index) {
  const uint32_t key = stream_key(seed, step, 0);
  const uint64_t bits = uint64_t(random_bits(key, 2 * index)) << 32 | random_bits(key, 2 * index + 1);
  const int64_t draw = int64_t(bits % uint64_t(s.cumulative[s.episodes]));

  const int64_t* start = s.cumulative;
  for (int64_t left = s.episodes; left > 1; left -= left / 2) {
    start += start[left / 2] <= draw ? left / 2 : 0;
  }
  const Episode episode = s.table[start - s.cumulative];
  const int64_t into = (draw - *start) / episode.weight, remaining = episode.steps - into;
  return {episode.row + into, int32_t(episode.first_step + into),
          int32_t(remaining < s.context ? remaining : s.context)};
}

// Subtracting before scaling leaves nothing for a compiler to contract into an FMA, so all
// processors round alike.
CDT_SHARED float scaled(const Field& field, float x, int i) {
  const float y = (x - field.shift[i]) * field.scale[i];
  const float capped = y < field.limit ? y : field.limit;
  return capped > -field.limit ? capped : -field.limit;
}

CDT_SHARED float encoded(const Field& field, const float* row, int i) {
  if (i < field.amounts) return scaled(field, row[field.columns[i * field.terms]], i);
  bool is_on = true;
  for (int term = i * field.terms; term < (i + 1) * field.terms; ++term) {
    is_on &= row[field.columns[term]] == field.values[term];
  }
  return is_on;
}

// `lanes` callers share the work.
CDT_SHARED void copy_window(const Sampler& s, int index, Window window, int lane, int lanes) {
  for (int f = 0; f < kFields; ++f) {
    const Field field = s.fields[f];
    const float* __restrict source = field.source + window.row * field.width;
    float* __restrict out = field.batch + int64_t(index) * s.context * field.dim;
    const int real = window.length * field.dim, padded = s.context * field.dim;
    if (field.terms) {
      for (int step = 0; step < window.length; ++step) {
        for (int i = lane; i < field.dim; i += lanes) {
          out[step * field.dim + i] = encoded(field, source + step * field.width, i);
        }
      }
    } else {
      for (int i = lane; i < real; i += lanes) out[i] = scaled(field, source[i], i);
    }
    for (int i = real + lane; i < padded; i += lanes) out[i] = 0.0f;
  }
  if (lane == 0) {
    s.first_steps[index] = window.first_step;
    s.lengths[index] = window.length;
  }
}

void sample_on_host(const Sampler& sampler, int64_t seed, int64_t step);

// All pointers are the device's. The kernel reads (seed, step) from `clock` when it runs, so a
// replayed graph draws new windows. Throws std::runtime_error if the launch fails.
void sample_on_device(const Sampler& sampler, const int64_t* clock, int device, void* stream);

}  // namespace cdt
