// A chunk: the few sequences that one thread takes through the whole trunk while they are in cache.
#pragma once

#include "attention.h"
#include "trunk.h"

namespace cdt::CDT_LEVEL {

// Enough rows to pay for fetching each weight, and few enough that a step's operands stay in L2.
constexpr int kChunkRows = 240;

// How a pass is cut up. No chunk has windows from both copies of the batch.
struct Plan {
  int shards, windows, copies, tokens, chunks_a_copy, most_sequences;

  Plan(int shards, const Pass& pass)
      : shards(shards),
        windows(pass.batch.windows),
        copies(pass.second_actions ? 2 : 1),
        tokens(pass.kinds * pass.batch.steps) {
    const int in_a_round = shards * greater(kChunkRows / tokens, 1);
    chunks_a_copy = lesser(((windows - 1) / in_a_round + 1) * shards, windows);
    most_sequences = windows ? (windows - 1) / chunks_a_copy + 1 : 1;
  }

  int chunks() const { return copies * chunks_a_copy; }
  int first_sequence(int chunk) const { return int64_t(windows) * chunk / chunks_a_copy; }
  // Among the saved ones. The threads' chunks alternate, so that a later pass of another length
  // finds each place in the cache of the thread that writes it.
  int place(int chunk) const {
    const int each = chunks() / shards;
    return chunks() % shards ? chunk : chunk % each * shards + chunk / each;
  }
};

// What the backward pass needs of one block.
template <class T>
struct Activations {
  Rows<float> units;
  Qkv qkv;
  Rows<T> mixed, mlp_units, hidden[kSlices];
  float *scales, *mlp_scales, *softmax;
  float* kept;  // each query's weights after dropout, summed: its share of a folded values' bias
};

// Where a chunk's activations lie. Without a backward pass, blocks and slices overwrite each other.
template <class T>
class Saved {
 public:
  Rows<float> raw, last;  // what the first and the last LayerNorm read

  Saved(const Trunk& trunk, const Pass& pass, const Plan& plan, bool for_backward)
      : trunk(trunk), plan(plan), stride(pass.stride), for_backward(for_backward) {
    move_to(nullptr);
    start_of_blocks = used;
    carve(1);
    block_size = used - start_of_blocks;
    block(trunk.layers - 1);
    end_of_all = greater(used, start_of_blocks + (trunk.layers > 1) * block_size);
  }

  int64_t size() const { return end_of_all; }

  void move_to(float* memory) {
    data = memory, used = 0;
    raw = rows<float>(plan.tokens), last = rows<float>(plan.tokens / stride);
  }

  Activations<T> block(int layer) {
    used = start_of_blocks + for_backward * layer * block_size;
    return carve(layer == trunk.layers - 1 ? stride : 1);
  }

 private:
  const Trunk& trunk;
  const Plan& plan;
  const int stride;
  const bool for_backward;
  float* data;
  int64_t used, start_of_blocks, block_size, end_of_all;

  float* take(int64_t floats_a_sequence) {
    float* start = data ? data + used : nullptr;
    used += (floats_a_sequence * plan.most_sequences + 15) / 16 * 16;
    return start;
  }

  template <class U>
  Rows<U> rows(int count) {
    const int64_t apart = pitch<U>(trunk.width);
    return {reinterpret_cast<U*>(take(count * apart * sizeof(U) / 4)), apart};
  }

  Activations<T> carve(int read_stride) {
    const int tokens = plan.tokens, queries = tokens / read_stride;
    Activations<T> a;
    a.scales = take(tokens), a.mlp_scales = take(queries), a.kept = take(queries);
    a.units = a.qkv.k = a.qkv.v = rows<float>(tokens);
    a.qkv.q = rows<float>(queries);
    if (!is_folded(trunk)) a.qkv.k = rows<float>(tokens), a.qkv.v = rows<float>(tokens);
    const int64_t a_softmax = int64_t(tokens) * whole_vectors(queries);
    a.softmax = take(for_backward ? trunk.heads * a_softmax : a_softmax / plan.most_sequences + 1);
    a.mixed = rows<T>(queries), a.mlp_units = rows<T>(queries);
    for (int slice = 0; slice < kSlices; ++slice) {
      a.hidden[slice] = slice && !for_backward ? a.hidden[0] : rows<T>(queries);
    }
    return a;
  }
};

// What the forward and the backward pass both know of the chunk in hand.
template <class T>
class Chunk {
 public:
  Chunk(const Trunk& trunk, const Pass& pass, const Plan& plan, float* packed, float* all_saved)
      : trunk(trunk),
        pass(pass),
        plan(plan),
        packed{trunk, packed},
        all_saved(all_saved),
        saved(trunk, pass, plan, all_saved) {
    if (!all_saved) saved.move_to(scratch.take(saved.size()));
  }

  ~Chunk() {
    if (kIsBf16<T> && trunk.library.release_tiles) trunk.library.release_tiles(true);
  }

 protected:
  const Trunk& trunk;
  const Pass& pass;
  const Plan& plan;
  const Packed<T> packed;
  float* const all_saved;
  Saved<T> saved;
  Scratch scratch;
  const int width = trunk.width, head_dim = width / trunk.heads, tokens = plan.tokens;
  Attender every{head_dim, tokens, 0, 1, scratch},
      read{head_dim, tokens, pass.first, pass.stride, scratch};
  int64_t first_sequence, first_step;  // the step counts within its copy of the batch
  int sequences;

  void take_up(int chunk) {
    first_sequence = plan.first_sequence(chunk);
    first_step = first_sequence % plan.windows * pass.batch.steps;
    sequences = plan.first_sequence(chunk + 1) - first_sequence;
    if (all_saved) saved.move_to(all_saved + plan.place(chunk) * saved.size());
  }

  template <class U = float>
  Rows<U> room() {
    return scratch.rows<U>(plan.most_sequences * tokens, width);
  }

  // Past the last block's keys and values, only the tokens that the head reads matter.
  Attender& attender(int layer) { return layer == trunk.layers - 1 ? read : every; }

  Mask mask(int layer, int site) const { return Mask(pass.dropout, 3 * layer + site); }

  void apply(int layer, int square, bool backward, Rows<T> x, int rows, Rows<float> out,
             bool add = false) {
    multiply(trunk.library, rows, width, width, x, packed(layer, square, backward), out, add,
             scratch);
  }

  // x as a product's operand, which in bf16 is a copy in `spare`.
  Rows<T> operand(Rows<float> x, int rows, Rows<T> spare) const {
    if constexpr (kIsBf16<T>) return copy_rows(x, rows, width, spare), spare;
    else return x;
  }

  Qkv head_of(Qkv all, const Attender& h, int sequence, int head) const {
    const int column = head * head_dim;
    return {all.q.from(sequence * h.queries, column), all.k.from(sequence * tokens, column),
            all.v.from(sequence * tokens, column)};
  }

  // One kind of token: its inputs for this chunk's steps, and their first row in the embedding.
  struct Source {
    Rows<const float> inputs;
    int count, row;
  };

  Source source(int kind) const {
    const Batch& batch = pass.batch;
    const int returns = pass.kinds - 2, seen = batch.observation_dim, done = batch.action_dim;
    if (kind < returns) return {{batch.returns + first_step, 1}, 1, 0};
    if (kind == returns) return {{batch.observations + first_step * seen, seen}, seen, returns};
    const float* actions = first_sequence < plan.windows ? pass.actions : pass.second_actions;
    return {{actions + first_step * done, done}, done, returns + seen};
  }
};

}  // namespace cdt::CDT_LEVEL
