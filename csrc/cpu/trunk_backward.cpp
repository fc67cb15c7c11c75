// Back through the whole trunk, a chunk at a time. Each shard adds up its own weights' gradients.
#include "chunk.h"
#include "layer_norm.h"

namespace cdt::CDT_LEVEL {
namespace {

template <class T>
class Backward : Chunk<T> {
  using Base = Chunk<T>;
  using Base::trunk, Base::pass, Base::packed, Base::saved, Base::tokens, Base::sequences;
  using Base::first_sequence, Base::apply;

 public:
  Backward(const Trunk& trunk, const Pass& pass, const Plan& plan, float* packed, float* saved,
           Sums sums, int shard)
      : Base(trunk, pass, plan, packed, saved), sums(sums), shard(shard) {}

  void run(int chunk, const float* d_out, float* d_steps, float* d_actions) {
    this->take_up(chunk);
    const int width = this->width, queries = this->read.queries;
    const Rows<const float> d_y = Rows<const float>{d_out, width}.from(first_sequence * queries);
    float* d_norm = grad(trunk.last_norm);
    each_unit(saved.last, sequences * queries, width, [&](int row, Unit unit) {
      layer_norm_backward(unit, d_y[row], trunk.last_norm.value, d_norm, width,
                          [out = d_stream[row]](auto at, Floats d) { at.store(out, d); });
    });
    for (int layer = trunk.layers - 1; layer >= 0; --layer) {
      const Activations<T> a = saved.block(layer);
      mlp(layer, a);
      attend(layer, a);
    }
    embed(d_steps, d_actions);
  }

 private:
  const Sums sums;
  const int shard;
  const bool trained = sums.data;
  const Rows<float> d_stream = this->room(), d_units = this->room(), d_inner = this->room();
  const Rows<T> d_branch = this->template room<T>(), spare = this->template room<T>();
  const Qkv d_qkv{this->room(), room_unless_folded(), room_unless_folded()};
  float* const d_kept = this->scratch.take(tokens);

  Rows<float> room_unless_folded() { return is_folded(trunk) ? d_units : this->room(); }

  float* grad(Weight weight) const {
    return trained ? weight.grad + shard * weight.shard_stride : nullptr;
  }

  // Gives back, as it goes out of scope, the scratch space that was taken since.
  struct Loan {
    Scratch& scratch;
    const Scratch before = scratch;
    ~Loan() { scratch = before; }
  };

  Rows<T> left(Rows<T> x, int rows) {
    return trained ? as_left(x, rows, this->width, this->scratch) : x;
  }

  void add_gradient(int layer, int square, Rows<T> left, Rows<T> y, int rows) {
    if (!trained) return;
    Scratch scratch = this->scratch;
    const Panels right = as_right(y, rows, this->width, scratch);
    multiply(trunk.library, this->width, this->width, rows, left, right, sums(layer, square), true,
             scratch);
  }

  void split_off_branch(const Attender& h, Weight bias, const Mask mask) const {
    const int width = this->width;
    float* d_bias = grad(bias);
    for (int row = 0; row < sequences * h.queries; ++row) {
      const uint32_t index = (first_sequence * h.queries + row) * width;
      across(width, [&](auto at) {
        const Floats d = mask.apply(at.load(d_stream[row]), index + at.column);
        at.store(d_branch[row], d);
        if (d_bias) at.add(d_bias, d);
      });
    }
  }

  void mlp(int layer, const Activations<T>& a) {
    const Attender& h = this->attender(layer);
    const int width = this->width, rows = sequences * h.queries;
    split_off_branch(h, trunk.blocks[layer].down_bias, this->mask(layer, 3));
    const Loan loan{this->scratch};
    const Rows<T> by_branch = left(d_branch, rows), by_units = left(a.mlp_units, rows);
    Rows<T> d_hidden = spare;
    if constexpr (!kIsBf16<T>) d_hidden = d_inner;
    for (int slice = 0; slice < kSlices; ++slice) {
      const Rows<T> hidden = a.hidden[slice];
      float* d_bias = trained ? sums(layer, kUp + slice)[width] : nullptr;
      add_gradient(layer, kDown + slice, by_branch, hidden, rows);
      apply(layer, kDown + slice, true, d_branch, rows, d_inner);
      for (int row = 0; row < rows; ++row) {
        across(width, [&](auto at) {
          const Floats d = relu_backward(at.load(hidden[row]), at.load(d_inner[row]));
          at.store(d_hidden[row], d);
          if (d_bias) at.add(d_bias, d);
        });
      }
      add_gradient(layer, kUp + slice, by_units, d_hidden, rows);
      apply(layer, kUp + slice, true, d_hidden, rows, d_units, slice > 0);
    }
    add_through_norm(a.mlp_units, a.mlp_scales, rows);
  }

  // Adds what `d_units` gives the stream.
  template <class U>
  void add_through_norm(Rows<U> units, const float* scales, int rows) const {
    const int width = this->width;
    for (int row = 0; row < rows; ++row) {
      const auto parts = [](auto* x) { return [x](auto at) { return at.load(x); }; };
      normalise_backward(parts(units[row]), scales[row], parts(d_units[row]), width,
                         [out = d_stream[row]](auto at, Floats d) { at.add(out, d); });
    }
  }

  // Back through the queries', keys' or values' square, from its result's gradient.
  void project(int layer, int square, Rows<T> by_units, Rows<float> d, int rows, Rows<float> out,
               bool add) {
    const Rows<T> d_y = this->operand(d, rows, spare);
    if (trained && square != kKey) add_up_rows(d, rows, this->width, sums(layer, square)[this->width]);
    add_gradient(layer, square, by_units, d_y, rows);
    apply(layer, square, true, d_y, rows, out, add);
  }

  void attend(int layer, const Activations<T>& a) {
    Attender& h = this->attender(layer);
    const int width = this->width, all = sequences * tokens, rows = sequences * h.queries;
    split_off_branch(h, trunk.blocks[layer].out_bias, this->mask(layer, 2));
    apply(layer, kOut, true, d_branch, rows, d_inner);
    {
      const Loan loan{this->scratch};
      add_gradient(layer, kOut, left(a.mixed, rows), d_branch, rows);
    }

    const Mask mask = this->mask(layer, 1);
    const float* values_bias = packed.bias(layer, kOut);
    float* d_values_bias = trained ? sums(layer, kOut)[width] : nullptr;
    for (int item = 0; item < sequences * trunk.heads; ++item) {
      const int sequence = item / trunk.heads, head = item % trunk.heads,
                row = sequence * h.queries;
      for (int query = 0; is_folded(trunk) && query < h.queries; ++query) {
        const float kept = a.kept[row + query];
        Floats total{};
        across(width, [&](auto at) {
          const Floats d = at.load(d_branch[row + query]);
          total += d * at.load(values_bias);
          if (d_values_bias) at.add(d_values_bias, kept * d);
        });
        d_kept[query] = sum(total);
      }
      h.backward(this->head_of(a.qkv, h, sequence, head), mask, first_sequence * trunk.heads + item,
                 a.softmax + item * h.softmax_size(), d_inner.from(row, head * h.head_dim),
                 is_folded(trunk) ? d_kept : nullptr, this->head_of(d_qkv, h, sequence, head));
    }

    const Loan loan{this->scratch};
    const Rows<T> units = trained ? this->operand(a.units, all, d_branch) : d_branch;
    Rows<T> by_units{};
    if (!is_folded(trunk)) {
      by_units = left(units, all);
      project(layer, kKey, by_units, d_qkv.k, all, d_units, false);
      project(layer, kValue, by_units, d_qkv.v, all, d_units, true);
    }
    if (is_folded(trunk) || h.stride > 1) by_units = left(units.every(h.stride, h.first), rows);
    project(layer, kQuery, by_units, d_qkv.q, rows, d_units.every(h.stride, h.first), true);

    // From the end, since the rows of the tokens that were read spread out to their places.
    for (int query = rows - 1, row = all - 1; h.stride > 1 && query >= 0; --query) {
      for (int place = h.stride - 1; place >= 0; --place, --row) {
        across(width, [&](auto at) {
          at.store(d_stream[row], place == h.first ? at.load(d_stream[query]) : Floats{});
        });
      }
    }
    add_through_norm(a.units, a.scales, all);
  }

  void embed(float* d_steps, float* d_actions) {
    const int width = this->width, kinds = pass.kinds, steps = sequences * pass.batch.steps;
    const Mask mask = this->mask(0, 0);
    float* d_norm = grad(trunk.embed_norm);
    // Frozen weights leave only the actions' tokens to go back through.
    const int first = trained ? 0 : kinds - 1, every = trained ? 1 : kinds;
    each_unit(saved.raw.every(every, first), steps * kinds / every, width, [&](int i, Unit unit) {
      const int row = first + i * every;
      const uint32_t index = (first_sequence * tokens + row) * width;
      float* d = d_stream[row];
      if (mask.active)
        across(width, [&](auto at) { at.store(d, mask.apply(at.load(d), index + at.column)); });
      layer_norm_backward(unit, d, trunk.embed_norm.value, d_norm, width,
                          [&](auto at, Floats x) { at.store(d, x); });
    });
    if (d_actions) {
      const auto [inputs, count, row] = this->source(kinds - 1);
      const Rows<float> d = d_stream.every(kinds, kinds - 1);
      multiply(trunk.library, steps, count, width, {d.data, d.stride, false},
               {trunk.inputs.value + int64_t(row) * width, width, true},
               {d_actions + this->first_step * count, count}, false, this->scratch);
    }
    if (!trained) return;
    const Rows<float> by_step = Rows<float>{d_steps, width}.from(first_sequence * pass.batch.steps);
    for (int step = 0; step < steps; ++step) {
      across(width, [&](auto at) {
        Floats total{};
        for (int kind = 0; kind < kinds; ++kind) total += at.load(d_stream[step * kinds + kind]);
        at.store(by_step[step], total);
      });
    }
    for (int kind = 0; kind < kinds; ++kind) {
      const auto [inputs, count, row] = this->source(kind);
      const Rows<float> d = d_stream.every(kinds, kind);
      multiply(trunk.library, count, width, steps, {inputs.data, inputs.stride, true},
               {d.data, d.stride, false}, sums.embedding().from(row), true, this->scratch);
      add_up_rows(d, steps, width, sums.embedding()[trunk.features - kinds + kind]);
    }
  }
};

// Zeroes all that a shard adds to.
void open_sums(const Trunk& trunk, Sums sums, int shard) {
  memset(sums.data, 0, 4 * sums.size());
  open_grad(trunk.embed_norm, shard, 2 * trunk.width);
  open_grad(trunk.last_norm, shard, 2 * trunk.width);
  for (int layer = 0; layer < trunk.layers; ++layer) {
    open_grad(trunk.blocks[layer].out_bias, shard, trunk.width);
    open_grad(trunk.blocks[layer].down_bias, shard, trunk.width);
  }
}

}  // namespace

void trunk_backward(int shards, Trunk trunk, Pass pass, float* packed, float* saved,
                    const float* d_out, float* all_sums, float* d_steps, float* d_actions) {
  const Plan plan(shards, pass);
  const int64_t work = int64_t(plan.tokens) * trunk.width * trunk.width;
  in_shards(shards, plan.chunks(), work, [&](int shard, int64_t begin, int64_t end) {
    const Sums sums(trunk, all_sums, shard);
    if (all_sums) open_sums(trunk, sums, shard);
    if (begin == end) return;
    const auto run = [&](auto&& worker) {
      // The chunk that went forward last is the likeliest to be in cache.
      for (int chunk = end - 1; chunk >= begin; --chunk)
        worker.run(chunk, d_out, d_steps, d_actions);
    };
    if (trunk.bf16) run(Backward<Bf16>(trunk, pass, plan, packed, saved, sums, shard));
    else run(Backward<float>(trunk, pass, plan, packed, saved, sums, shard));
  });
}

}  // namespace cdt::CDT_LEVEL
