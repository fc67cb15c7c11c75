// The embedding, all blocks and the last LayerNorm, a chunk at a time.
#include "chunk.h"
#include "layer_norm.h"

namespace cdt::CDT_LEVEL {
namespace {

// Threads share a lone sequence, as in acting for one episode, if that pays for waking them.
constexpr int kWidthForHelpers = 96, kRowsForAHelper = 16;

template <class T>
class Forward : Chunk<T> {
  using Base = Chunk<T>;
  using Base::trunk, Base::pass, Base::packed, Base::saved, Base::tokens, Base::sequences;
  using Base::first_sequence, Base::apply;

 public:
  using Base::Base;
  int helpers = 1;  // the threads that share each MLP's rows

  void run(int chunk, float* out) {
    this->take_up(chunk);
    embed();
    for (int layer = 0; layer < trunk.layers; ++layer) {
      const Activations<T> a = saved.block(layer);
      attend(layer, a);
      mlp(layer, a);
    }
    const int width = this->width, queries = this->read.queries;
    const Rows<float> result = Rows<float>{out, width}.from(first_sequence * queries);
    if (this->all_saved) copy_rows(stream, sequences * queries, width, saved.last);
    const float* norm = trunk.last_norm.value;
    each_unit(stream, sequences * queries, width, [&](int row, Unit unit) {
      layer_norm(unit, norm, width, [&](auto at, Floats y) { at.store(result[row], y); });
    });
  }

 private:
  const Rows<float> stream = this->room(), branch = this->room();
  const Rows<float> wide = this->room();  // a shortcut's values, or a bf16 product before rounding
  const Rows<T> spare = this->template room<T>();
  float* const embedding_scales = this->scratch.take(this->plan.most_sequences * tokens);

  Rows<float> before_rounding(Rows<T> result) const {
    if constexpr (kIsBf16<T>) return wide;
    else return result;
  }

  // Hands each part of each token's inputs @ matrix + time to emit(row, at, x). It uses `room`.
  template <class Emit>
  void look_up(Rows<const float> matrix, Rows<const float> time, Rows<float> room, Emit emit) {
    const int width = this->width, kinds = pass.kinds, steps = pass.batch.steps;
    const Rows<const float> biases = matrix.from(trunk.features - kinds);
    for (int kind = 0; kind < kinds; ++kind) {
      const auto [inputs, count, row] = this->source(kind);
      multiply(trunk.library, sequences * steps, width, count, inputs, {matrix.from(row)},
               room.every(kinds, kind), false, this->scratch);
    }
    for (int sequence = 0, row = 0; sequence < sequences; ++sequence) {
      const int64_t start = pass.batch.first_steps[this->first_step / steps + sequence];
      for (int step = 0; step < steps; ++step) {
        const float* when = time[lesser<int64_t>(start + step, trunk.time_rows - 1)];
        for (int kind = 0; kind < kinds; ++kind, ++row) {
          across(width, [&](auto at) {
            emit(row, at, at.load(room[row]) + at.load(biases[kind]) + at.load(when));
          });
        }
      }
    }
  }

  void embed() {
    const int width = this->width;
    const Rows<float> raw = saved.raw;
    look_up({trunk.inputs.value, width}, {trunk.time.value, width}, stream,
            [&](int row, auto at, Floats x) { at.store(raw[row], x); });
    const Mask mask = this->mask(0, 0);
    const float* norm = trunk.embed_norm.value;
    each_unit(raw, sequences * tokens, width, [&](int row, Unit unit) {
      const uint32_t index = (first_sequence * tokens + row) * width;
      embedding_scales[row] = unit.scale;
      layer_norm(unit, norm, width, [&, out = stream[row]](auto at, Floats y) {
        at.store(out, mask.apply(y, index + at.column));
      });
    });
  }

  // The first block's units @ square.
  void take_shortcut(int square, const float* scales, Rows<float> out) {
    const Shortcut by = packed.shortcut(square);
    look_up(by.matrix, by.time, out, [&](int row, auto at, Floats x) {
      at.store(out[row], (x * embedding_scales[row] + at.load(by.shift)) * scales[row]);
    });
  }

  template <class U>
  void normalise_stream(int rows, Rows<U> units, float* scales) const {
    const int width = this->width;
    each_unit(stream, rows, width, [&](int row, Unit unit) {
      scales[row] = unit.scale;
      across(width, [&](auto at) { at.store(units[row], unit(at)); });
    });
  }

  // stream = stream[first::stride] + dropout(branch + bias)
  void add_branch(const Attender& h, Rows<float> earlier, const float* bias,
                  const Mask mask) const {
    const int width = this->width;
    for (int row = 0; row < sequences * h.queries; ++row) {
      const uint32_t index = (first_sequence * h.queries + row) * width;
      across(width, [&](auto at) {
        const Floats kept = mask.apply(at.load(branch[row]) + at.load(bias), index + at.column);
        at.store(stream[row], at.load(earlier[row]) + kept);
      });
    }
  }

  void attend(int layer, const Activations<T>& a) {
    Attender& h = this->attender(layer);
    const int width = this->width, all = sequences * tokens, rows = sequences * h.queries;
    normalise_stream(all, a.units, a.scales);
    const Rows<T> units = this->operand(a.units, all, spare);
    const bool is_short = layer == 0 && has_shortcuts(trunk);
    Qkv qkv = a.qkv;
    Rows<float> mixed = before_rounding(a.mixed);
    if (is_short) {  // the output's square then comes before the mixing
      qkv.v = wide, mixed = branch;
      take_shortcut(kQuery, a.scales, qkv.q), take_shortcut(kOut, a.scales, qkv.v);
    } else {
      apply(layer, kQuery, false, units.every(h.stride, h.first), rows, qkv.q);
    }
    add_to_rows(packed.bias(layer, kQuery), qkv.q, rows, width);
    if (!is_folded(trunk)) {
      apply(layer, kKey, false, units, all, qkv.k);
      apply(layer, kValue, false, units, all, qkv.v);
      add_to_rows(packed.bias(layer, kValue), qkv.v, all, width);
    }

    const Mask mask = this->mask(layer, 1);
    for (int item = 0; item < sequences * trunk.heads; ++item) {
      const int sequence = item / trunk.heads, head = item % trunk.heads,
                row = sequence * h.queries;
      float* softmax = a.softmax + (this->all_saved ? item * h.softmax_size() : 0);
      h.forward(this->head_of(qkv, h, sequence, head), mask, first_sequence * trunk.heads + item,
                softmax, mixed.from(row, head * h.head_dim),
                is_folded(trunk) ? a.kept + row : nullptr);
    }

    if (!is_short) apply(layer, kOut, false, this->operand(mixed, rows, a.mixed), rows, branch);
    const float* values_bias = packed.bias(layer, kOut);
    for (int row = 0; is_folded(trunk) && row < rows; ++row) {
      const float kept = a.kept[row];
      across(width, [&](auto at) { at.add(branch[row], kept * at.load(values_bias)); });
    }
    add_branch(h, stream.every(h.stride, h.first), trunk.blocks[layer].out_bias.value,
               this->mask(layer, 2));
  }

  void mlp(int layer, const Activations<T>& a) {
    const Attender& h = this->attender(layer);
    const int rows = sequences * h.queries;
    normalise_stream(rows, a.mlp_units, a.mlp_scales);
    if (const int shards = lesser(helpers, rows / kRowsForAHelper); shards > 1) {
      in_shards(shards, rows, this->width * this->width,
                [&](int, int64_t begin, int64_t end) { slices(layer, a, begin, end - begin); });
    } else {
      slices(layer, a, 0, rows);
    }
    add_branch(h, stream, trunk.blocks[layer].down_bias.value, this->mask(layer, 3));
  }

  void slices(int layer, const Activations<T>& a, int first, int rows) {
    const int width = this->width;
    for (int slice = 0; slice < kSlices; ++slice) {
      const Rows<T> hidden = a.hidden[slice].from(first);
      const Rows<float> up = before_rounding(hidden);
      const float* bias = packed.bias(layer, kUp + slice);
      apply(layer, kUp + slice, false, a.mlp_units.from(first), rows, up);
      for (int row = 0; row < rows; ++row) {
        across(width, [&](auto at) { at.store(hidden[row], relu(at.load(up[row]) + at.load(bias))); });
      }
      apply(layer, kDown + slice, false, hidden, rows, branch.from(first), slice > 0);
    }
  }
};

template <class T>
void forward(int shards, const Trunk& trunk, const Pass& pass, float* packed, float* saved,
             float* out) {
  const Plan plan(shards, pass);
  if (plan.chunks() == 1) {
    Forward<T> worker(trunk, pass, plan, packed, saved);
    if (!kIsBf16<T> && trunk.width >= kWidthForHelpers) worker.helpers = shards;
    return worker.run(0, out);
  }
  const int64_t work = int64_t(plan.tokens) * trunk.width * trunk.width;
  in_shards(shards, plan.chunks(), work, [&](int, int64_t begin, int64_t end) {
    if (begin == end) return;
    Forward<T> worker(trunk, pass, plan, packed, saved);
    for (int chunk = begin; chunk < end; ++chunk) worker.run(chunk, out);
  });
}

template <class T>
void gather_hidden(const Trunk& trunk, const Pass& pass, const Plan& plan, float* all, int layer,
                   float* out) {
  Saved<T> saved(trunk, pass, plan, true);
  const int width = trunk.width,
            queries = plan.tokens / (layer == trunk.layers - 1 ? pass.stride : 1);
  for (int chunk = 0; chunk < plan.chunks(); ++chunk) {
    saved.move_to(all + plan.place(chunk) * saved.size());
    const int first = plan.first_sequence(chunk) * queries,
              rows = plan.first_sequence(chunk + 1) * queries - first;
    for (int slice = 0; slice < kSlices; ++slice) {
      const Rows<float> whole{out, kSlices * width};
      copy_rows(saved.block(layer).hidden[slice], rows, width, whole.from(first, slice * width));
    }
  }
}

}  // namespace

int64_t saved_size(int shards, Trunk trunk, Pass pass) {
  const Plan plan(shards, pass);
  return plan.chunks() * (trunk.bf16 ? Saved<Bf16>(trunk, pass, plan, true).size()
                                     : Saved<float>(trunk, pass, plan, true).size());
}

void trunk_forward(int shards, Trunk trunk, Pass pass, float* packed, float* saved, float* out) {
  (trunk.bf16 ? forward<Bf16> : forward<float>)(shards, trunk, pass, packed, saved, out);
}

void saved_hidden(int shards, Trunk trunk, Pass pass, float* saved, int layer, float* hidden) {
  (trunk.bf16 ? gather_hidden<Bf16> : gather_hidden<float>)(trunk, pass, Plan(shards, pass), saved,
                                                            layer, hidden);
}

}  // namespace cdt::CDT_LEVEL
