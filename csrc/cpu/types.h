// What the CPU kernels' arguments are made of; cdt_fast/ops/interface.py describes the ops.
#pragma once

#include <cstdint>

namespace cdt {

struct Dropout {
  const int64_t* clock;  // (seed, step); null for no dropout
  uint32_t site;
  int32_t threshold;
  float gain;
};

// A vector weight, and its gradient as one partial sum for each shard of the work.
struct Weight {
  const float* value;
  float* grad;  // null if the weight is frozen
  int64_t shard_stride;
};

struct Batch {
  const float* returns;
  const float* observations;
  const float* actions;
  const float* rewards;
  const int32_t* first_steps;
  const int32_t* lengths;
  int windows, steps, observation_dim, action_dim;
};

// A head's last outputs are logits, in groups that each get a softmax.
struct Choice {
  int size;
};
struct Choices {
  const Choice* groups;
  int count;
};

// Where matrix products come from: oneDNN's microkernel if it is given, and else MKL's sgemm.
struct Library {
  using Int = const int*;
  using In = const float*;
  using Microkernel = void (*)(int64_t m, int64_t n, int64_t k, int64_t a_stride, int64_t b_stride,
                               int64_t c_stride, bool add, const void* a, const void* b, float* c,
                               bool b_is_paired);
  Microkernel fp32;
  Microkernel bf16;  // if null, the same numbers come from fp32's products, slowly
  void (*release_tiles)(bool);
  void (*sgemm)(const char*, const char*, Int, Int, Int, In, In, Int, In, Int, In, float*, Int);
  int (*set_threads)(int);  // for the calling thread alone; returns the earlier setting
};

struct Matrix {
  const float* data;
  int64_t stride;  // between rows as they are stored
  bool transposed;
};

struct Attention {
  float* q;  // rows of q_stride
  int64_t q_stride;
  float* kv;  // rows of kv_stride
  int64_t kv_stride;
  float* softmax;  // [sequences, heads, tokens, queries rounded up to whole vectors]
  int sequences, heads, head_dim, tokens, first, stride;
};

struct Block {
  Weight attention_norm, qkv, qv_bias, out, out_bias, mlp_norm, up, up_bias, down, down_bias;
};

enum Use : int { kOnePass, kTraining, kActing };  // what the weights are packed for

struct Trunk {
  Library library;
  bool bf16;
  Use use;
  Weight inputs, time, embed_norm;
  const Block* blocks;
  Weight last_norm;
  int width, heads, layers, features, time_rows;
};

struct Residual {
  Weight up, up_bias, down, down_bias, norm;
};

struct Perceptron {
  Library library;
  bool bf16;
  const Residual* blocks;
  int layers, inputs, width, hidden;  // the width is at least 8
  int pitch;                          // of the saved activations' rows
};

struct Pass {
  Batch batch;
  const float* actions;
  const float* second_actions;  // null with one copy of the batch
  int kinds, first, stride;
  Dropout dropout;
};

// These are in support.cpp, so that all SIMD levels share them.

// Whether the processor has AVX512-BF16, as all with AMX do.
extern const bool kHasBf16;
// The calling thread's buffer of that number, which it keeps for later calls.
void* thread_buffer(int number, int64_t bytes);
// Nothing can be thrown across OpenMP. One keeps the exception in flight, and one throws it later.
void keep_exception(void** kept);
void throw_kept(void* kept);

}  // namespace cdt
