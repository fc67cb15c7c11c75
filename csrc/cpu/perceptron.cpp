// Residual MLPs, each followed by a LayerNorm, on a chunk of rows at a time.
//
// The first product reads the inputs in fp32. The operands of all others are of type T.
#include "layer_norm.h"
#include "product.h"

namespace cdt::CDT_LEVEL {
namespace {

constexpr int kChunkRows = 256;

template <class T>
class Worker {
 public:
  // `saved` has room for all `rows`, or is null.
  Worker(const Perceptron& net, int rows, float* saved)
      : net(net),
        saved_rows(saved ? rows : kChunkRows),
        saved{saved ? saved : scratch.take(net.layers * kChunkRows * net.pitch), net.pitch},
        keeps(saved) {}

  ~Worker() {
    if (kIsBf16<T> && net.library.release_tiles) net.library.release_tiles(true);
  }

  void forward(int begin, int end, const float* x, float* out) {
    const Panels first = packed<float>(net.blocks[0].up, hidden, net.inputs, true);
    Panels *ups = scratch.take<Panels>(net.layers), *downs = scratch.take<Panels>(net.layers);
    for (int layer = 0; layer < net.layers; ++layer) {
      if (layer) ups[layer] = packed<T>(net.blocks[layer].up, hidden, width, true);
      downs[layer] = packed<T>(net.blocks[layer].down, width, hidden, true);
    }
    for (start = begin; start < end; start += kChunkRows) {
      rows = lesser(kChunkRows, end - start);
      for (int layer = 0; layer < net.layers; ++layer) {
        if (layer) product(normed(layer - 1), width, ups[layer], hidden, wide);
        else product(inputs(x), net.inputs, first, hidden, wide);
        activate(layer);
        product(activations(layer), hidden, downs[layer], width, narrow);
        if (layer + 1 < net.layers) add_norm(layer, normed(layer));
        else add_norm(layer, Rows<float>{out, width}.from(start));
      }
    }
  }

  void backward(int begin, int end, const float* x, const float* d_out, float* d_x) {
    const Panels first = d_x ? packed<float>(net.blocks[0].up, hidden, net.inputs, false) : Panels{};
    Panels *ups = scratch.take<Panels>(net.layers), *downs = scratch.take<Panels>(net.layers);
    Rows<float>* d_ups = scratch.take<Rows<float>>(net.layers);  // transposed
    for (int layer = 0; layer < net.layers; ++layer) {
      if (layer) ups[layer] = packed<T>(net.blocks[layer].up, hidden, width, false);
      downs[layer] = packed<T>(net.blocks[layer].down, width, hidden, false);
      d_ups[layer] = scratch.rows(fan_in(layer), hidden);
    }
    const Rows<float> d_stream = scratch.rows(kChunkRows, width);
    const Rows<T> d_branch = scratch.rows<T>(kChunkRows, width);
    const Rows<T> d_hidden = scratch.rows<T>(kChunkRows, hidden);
    for (start = begin; start < end; start += kChunkRows) {
      rows = lesser(kChunkRows, end - start);
      const bool add = start > begin;
      for (int layer = net.layers - 1; layer >= 0; --layer) {
        const Rows<const float> d_normed =
            layer + 1 < net.layers ? narrow : Rows<const float>{d_out, width}.from(start);
        add_norm_backward(layer, d_normed, d_stream, d_branch);
        add_gradient(d_branch, width, activations(layer), {net.blocks[layer].down.grad, hidden}, add);
        product(d_branch, width, downs[layer], hidden, wide);
        if (layer) {
          activate_backward(layer, d_hidden);
          add_gradient(normed(layer - 1), width, d_hidden, d_ups[layer], add);
          product(d_hidden, hidden, ups[layer], width, narrow);
        } else {
          activate_backward(layer, wide);
          add_gradient(inputs(x), net.inputs, wide, d_ups[layer], add);
          if (d_x) product(wide, hidden, first, net.inputs, inputs(d_x));
        }
      }
    }
    for (int layer = 0; trained && layer < net.layers; ++layer) {
      transpose(d_ups[layer], fan_in(layer), hidden, {net.blocks[layer].up.grad, fan_in(layer)});
    }
  }

 private:
  const Perceptron& net;
  const int width = net.width, hidden = net.hidden;
  const bool trained = net.blocks[0].up.grad;
  Scratch scratch;
  const int saved_rows;
  const Rows<float> saved;  // a row has a layer's stream, its LayerNorm's result, and its ReLU's
  const bool keeps;
  const Rows<float> wide = scratch.rows(kChunkRows, hidden), narrow = scratch.rows(kChunkRows, width);
  int start, rows;  // of the chunk in hand

  int fan_in(int layer) const { return layer ? width : net.inputs; }
  Rows<float> inputs(const float* x) const {
    return Rows<float>{const_cast<float*>(x), net.inputs}.from(start);
  }
  Rows<float> stream(int layer) const {
    return saved.from(int64_t(layer) * saved_rows + keeps * start);
  }
  Rows<T> part(int layer, int column) const {
    return {reinterpret_cast<T*>(stream(layer).data + column), saved.stride * 4 / int(sizeof(T))};
  }
  Rows<T> normed(int layer) const { return part(layer, width); }
  Rows<T> activations(int layer) const { return part(layer, 2 * width); }

  // A matrix of [outputs, inputs] as a right operand, for one direction.
  template <class U>
  Panels packed(Weight weight, int outputs, int inputs, bool forward) {
    const Rows<const float> stored{weight.value, inputs};
    if (!forward) return pack<U>(stored, outputs, inputs, scratch.take(panels_size<U>(outputs, inputs)));
    float* words = scratch.take(panels_size<U>(inputs, outputs));
    const Rows<float> turned = Scratch(scratch).rows(inputs, outputs);
    transpose(stored, outputs, inputs, turned);
    return pack<U>(turned, inputs, outputs, words);
  }

  template <class U>
  void product(Rows<U> x, int inputs, Panels matrix, int outputs, Rows<float> out) const {
    multiply(net.library, rows, outputs, inputs, x, matrix, out, false, scratch);
  }

  // out[count, hidden] = x.T @ y
  template <class U>
  void add_gradient(Rows<U> x, int count, Rows<U> y, Rows<float> out, bool add) const {
    if (!trained) return;
    Scratch own = scratch;
    const Rows<U> left = as_left(x, rows, count, own);
    const Panels right = as_right(y, rows, hidden, own);
    multiply(net.library, count, hidden, rows, left, right, out, add, own);
  }

  void activate(int layer) const {
    const float* bias = net.blocks[layer].up_bias.value;
    const Rows<T> out = activations(layer);
    for (int row = 0; row < rows; ++row) {
      across(hidden, [&](auto at) { at.store(out[row], relu(at.load(wide[row]) + at.load(bias))); });
    }
  }

  template <class U>
  void activate_backward(int layer, Rows<U> d_hidden) const {
    float* d_bias = net.blocks[layer].up_bias.grad;
    const Rows<T> active = activations(layer);
    for (int row = 0; row < rows; ++row) {
      across(hidden, [&](auto at) {
        const Floats d = relu_backward(at.load(active[row]), at.load(wide[row]));
        at.store(d_hidden[row], d);
        if (d_bias) at.add(d_bias, d);
      });
    }
  }

  template <class U>
  void add_norm(int layer, Rows<U> out) const {
    const float *bias = net.blocks[layer].down_bias.value, *norm = net.blocks[layer].norm.value;
    const Rows<float> total = stream(layer), earlier = stream(greater(layer - 1, 0));
    for (int row = 0; row < rows; ++row) {
      across(width, [&](auto at) {
        const Floats branch = at.load(narrow[row]) + at.load(bias);
        at.store(total[row], layer ? at.load(earlier[row]) + branch : branch);
      });
    }
    each_unit(total, rows, width, [&](int row, Unit unit) {
      layer_norm(unit, norm, width, [&](auto at, Floats y) { at.store(out[row], y); });
    });
  }

  void add_norm_backward(int layer, Rows<const float> d_normed, Rows<float> d_stream,
                         Rows<T> d_branch) const {
    const Weight norm = net.blocks[layer].norm;
    float* d_bias = net.blocks[layer].down_bias.grad;
    const bool is_last = layer + 1 == net.layers;
    each_unit(stream(layer), rows, width, [&](int row, Unit unit) {
      layer_norm_backward(unit, d_normed[row], norm.value, norm.grad, width, [&](auto at, Floats d) {
        if (!is_last) d += at.load(d_stream[row]);
        at.store(d_stream[row], d), at.store(d_branch[row], d);
        if (d_bias) at.add(d_bias, d);
      });
    });
  }
};

template <class Body>
void share_rows(int shards, const Perceptron& net, int rows, float* saved, Body body) {
  in_shards(shards, rows, net.hidden, [&](int, int64_t begin, int64_t end) {
    if (begin == end) return;
    if (net.bf16) body(Worker<Bf16>(net, rows, saved), begin, end);
    else body(Worker<float>(net, rows, saved), begin, end);
  });
}

}  // namespace

void perceptron_forward(int shards, Perceptron net, int rows, const float* x, float* saved,
                        float* out) {
  share_rows(shards, net, rows, saved,
             [&](auto&& worker, int begin, int end) { worker.forward(begin, end, x, out); });
}

// One thread writes all the weights' gradients: they are too small to pay for adding up parts.
void perceptron_backward(int shards, Perceptron net, int rows, const float* x, float* saved,
                         const float* d_out, float* d_x) {
  for (int layer = 0; layer < net.layers; ++layer) {
    for (int shard = 0; shard < shards; ++shard) {
      open_grad(net.blocks[layer].up_bias, shard, net.hidden);
      open_grad(net.blocks[layer].down_bias, shard, net.width);
      open_grad(net.blocks[layer].norm, shard, 2 * net.width);
    }
  }
  share_rows(net.blocks[0].up.grad ? 1 : shards, net, rows, saved,
             [&](auto&& worker, int begin, int end) { worker.backward(begin, end, x, d_out, d_x); });
}

}  // namespace cdt::CDT_LEVEL
