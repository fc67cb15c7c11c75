// Attention as an op of its own.
#include "attention.h"

namespace cdt::CDT_LEVEL {
namespace {

// One head's part of the arrays that have `io`'s layout.
Qkv head_of(const Attention& io, int64_t item, float* q, float* kv) {
  const int64_t sequence = item / io.heads, offset = item % io.heads * io.head_dim;
  const Rows<float> keys = Rows<float>{kv, io.kv_stride}.from(sequence * io.tokens, offset);
  return {Rows<float>{q, io.q_stride}.from(sequence * (io.tokens / io.stride), offset), keys,
          keys.from(0, io.heads * io.head_dim)};
}

Rows<float> mixed_of(const Attention& io, int64_t item, const float* mixed) {
  const Rows<float> all{const_cast<float*>(mixed), io.heads * io.head_dim};
  return all.from(item / io.heads * (io.tokens / io.stride), item % io.heads * io.head_dim);
}

}  // namespace

int lanes() { return kLanes; }

// Adds the biases in place, where the backward pass finds them.
void attention_forward(int shards, Attention io, const float* bias, Dropout dropout, float* mixed) {
  const Mask mask(dropout);
  const int64_t work = int64_t(io.tokens) * io.head_dim * 8;
  in_shards(shards, io.sequences * io.heads, work, [=](int, int64_t begin, int64_t end) {
    if (begin == end) return;
    Scratch scratch;
    Attender h(io.head_dim, io.tokens, io.first, io.stride, scratch);
    for (int64_t item = begin; item < end; ++item) {
      const Qkv in = head_of(io, item, io.q, io.kv);
      const float* q_bias = bias + item % io.heads * io.head_dim;
      add_to_rows(q_bias, in.q, h.queries, h.head_dim);
      add_to_rows(q_bias + io.heads * io.head_dim, in.v, h.tokens, h.head_dim);
      h.forward(in, mask, item, io.softmax + item * h.softmax_size(), mixed_of(io, item, mixed),
                nullptr);
    }
  });
}

void attention_backward(int shards, Attention io, Weight bias, Dropout dropout,
                        const float* d_mixed, float* d_q, float* d_kv) {
  const Mask mask(dropout);
  const int64_t work = int64_t(io.tokens) * io.head_dim * 8;
  const int width = io.heads * io.head_dim;
  in_shards(shards, io.sequences * io.heads, work, [=](int shard, int64_t begin, int64_t end) {
    Scratch scratch;
    Attender h(io.head_dim, io.tokens, io.first, io.stride, scratch);
    float* d_bias = open_grad(bias, shard, 2 * width);
    for (int64_t item = begin; item < end; ++item) {
      const Qkv d = head_of(io, item, d_q, d_kv);
      h.backward(head_of(io, item, io.q, io.kv), mask, item, io.softmax + item * h.softmax_size(),
                 mixed_of(io, item, d_mixed), nullptr, d);
      if (!d_bias) continue;
      float* d_q_bias = d_bias + item % io.heads * io.head_dim;
      add_up_rows(d.q, h.queries, h.head_dim, d_q_bias);
      add_up_rows(d.v, h.tokens, h.head_dim, d_q_bias + width);
    }
  });
}

}  // namespace cdt::CDT_LEVEL
