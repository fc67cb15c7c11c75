// From the stored weights to the squares of trunk.h, and from the squares' gradients back.
#include "trunk.h"

namespace cdt::CDT_LEVEL {
namespace {

Matrix plain(Rows<float> x) { return {x.data, x.stride, false}; }
Matrix transposed(Rows<float> x) { return {x.data, x.stride, true}; }

// A part of a weight, with the same part of its grad.
Weight part(Weight weight, int64_t start) {
  return {weight.value + start, weight.grad ? weight.grad + start : nullptr, weight.shard_stride};
}

// The stored weights behind a square that reads a LayerNorm.
struct Reader {
  Weight matrix;  // [outputs, inputs]
  Weight bias;    // null for the keys: softmax would cancel it
  Weight norm;
};

// One thread's work on one block.
struct Rewriter {
  const Trunk& trunk;
  const int layer;
  Scratch scratch;
  const Block& block = trunk.blocks[layer];
  const int width = trunk.width;

  Reader reader(int square) const {
    const int64_t area = int64_t(width) * width, slice = square - kUp;
    if (square == kQuery) return {block.qkv, block.qv_bias, block.attention_norm};
    if (square == kKey) return {part(block.qkv, area), {}, block.attention_norm};
    if (square == kValue)
      return {part(block.qkv, 2 * area), part(block.qv_bias, width), block.attention_norm};
    return {part(block.up, slice * area), part(block.up_bias, slice * width), block.mlp_norm};
  }

  // [inputs + 1, outputs], before any folding.
  Rows<float> unfolded(int square) {
    const Rows<float> out = scratch.rows(width + 1, width);
    float* biases = static_cast<float*>(memset(out[width], 0, 4 * width));
    if (square == kOut) {
      transpose({block.out.value, width}, width, width, out);
    } else if (square >= kDown && square < kKey) {
      transpose({block.down.value + (square - kDown) * width, kSlices * width}, width, width, out);
    } else {
      const Reader from = reader(square);
      transpose({from.matrix.value, width}, width, width, out);
      if (from.bias.value) memcpy(biases, from.bias.value, 4 * width);
      for (int input = 0; input < width; ++input) {
        const float gain = from.norm.value[input],
                    shift = from.bias.value ? from.norm.value[width + input] : 0;
        across(width, [&](auto at) {
          at.add(biases, at.load(out[input]) * shift);
          at.store(out[input], at.load(out[input]) * gain);
        });
      }
    }
    return out;
  }

  Rows<float> product(int m, int k, Matrix a, Matrix b) {
    const Rows<float> out = scratch.rows(m, width);
    multiply(trunk.library, m, width, k, a, b, out, false, scratch);
    return out;
  }

  Rows<float> in_use(int square) {
    if (!is_folded(trunk) || square > kOut) return unfolded(square);
    const Rows<float> inner = unfolded(square == kQuery ? kQuery : kValue);
    const Matrix outer = square == kQuery ? transposed(unfolded(kKey)) : plain(unfolded(kOut));
    return product(width + 1, width, plain(inner), outer);
  }

  // Makes x @ square what (x less its mean) @ square was.
  void centre(Rows<float> square) {
    float* sums = static_cast<float*>(memset(scratch.take(width), 0, 4 * width));
    add_up_rows(square, width, width, sums);
    across(width, [&](auto at) { at.store(sums, at.load(sums) / float(-width)); });
    add_to_rows(sums, square, width, width);
  }

  // It overwrites `square`.
  void write_shortcut(Rows<float> square, Shortcut to) {
    const auto through = [&](const float* rows, int count, Rows<float> out) {
      multiply(trunk.library, count, width, width, {rows, width, false}, plain(square), out, false,
               scratch);
    };
    const float* gain = trunk.embed_norm.value;
    centre(square);
    through(gain + width, 1, {to.shift, width});
    for (int input = 0; input < width; ++input) {
      across(width,
             [&](auto at) { at.store(square[input], at.load(square[input]) * gain[input]); });
    }
    centre(square);
    through(trunk.inputs.value, trunk.features, to.matrix);
    through(trunk.time.value, trunk.time_rows, to.time);
  }

  // Back through `unfolded`, for a square that reads a LayerNorm.
  void write_reader(int square, Rows<float> d) {
    const Reader to = reader(square);
    const Rows<float> d_matrix{to.matrix.grad, width};
    const float *gain = to.norm.value, *shift = gain + width;
    transpose(d, width, width, d_matrix);
    for (int output = 0; output < width; ++output) {
      const float d_bias = to.bias.value ? d[width][output] : 0;
      if (to.bias.value) to.bias.grad[output] = d_bias;
      across(width, [&](auto at) {
        const Floats weight = at.load(to.matrix.value + int64_t(output) * width),
                     d_weight = at.load(d_matrix[output]);
        at.add(to.norm.grad, d_weight * weight);
        at.add(to.norm.grad + width, d_bias * weight);
        at.store(d_matrix[output], d_weight * at.load(gain) + d_bias * at.load(shift));
      });
    }
  }

  void write_attention(const Sums& sums) {
    Rows<float> d_query = sums(layer, kQuery), d_out = sums(layer, kOut), d_key, d_value;
    if (is_folded(trunk)) {
      d_key = product(width, width + 1, transposed(d_query), plain(unfolded(kQuery)));
      d_query = product(width + 1, width, plain(d_query), plain(unfolded(kKey)));
      d_value = product(width + 1, width, plain(d_out), {block.out.value, width, false});
      d_out = product(width, width + 1, transposed(unfolded(kValue)), plain(d_out));
    } else {
      d_key = sums(layer, kKey), d_value = sums(layer, kValue);
    }
    write_reader(kQuery, d_query), write_reader(kKey, d_key), write_reader(kValue, d_value);
    transpose(d_out, width, width, {block.out.grad, width});
  }

  void write_mlp(const Sums& sums) {
    for (int slice = 0; slice < kSlices; ++slice) {
      write_reader(kUp + slice, sums(layer, kUp + slice));
      copy_rows(sums(layer, kDown + slice), width, width,
                Rows<float>{block.down.grad + slice * width, kSlices * width});
    }
  }
};

template <class T>
void pack_squares(int shards, const Trunk& trunk, float* data) {
  const Packed<T> packed{trunk, data};
  const int width = trunk.width, count = trunk.layers * packed.squares;
  // In turns, which spreads out the folded ones.
  in_shards(shards, shards, packed.forward_size() / shards, [&](int shard, int64_t, int64_t) {
    for (int item = shard; item < count; item += shards) {
      const int layer = item / packed.squares, square = item % packed.squares;
      Rewriter rewriter{trunk, layer, {}};
      const Rows<float> weights = rewriter.in_use(square);
      pack<T>(weights, width, width, packed.words(layer, square, false));
      memcpy(packed.bias(layer, square), weights[width], 4 * width);
      if (has_shortcuts(trunk) && layer == 0 && square <= kOut) {
        rewriter.write_shortcut(weights, packed.shortcut(square));
      }
      if (trunk.use != kTraining) continue;
      const Rows<float> back = rewriter.scratch.rows(width, width);
      transpose(weights, width, width, back);
      pack<T>(back, width, width, packed.words(layer, square, true));
    }
  });
}

}  // namespace

int64_t packed_size(Trunk trunk) {
  return trunk.bf16 ? Packed<Bf16>{trunk, nullptr}.size() : Packed<float>{trunk, nullptr}.size();
}

int64_t sums_size(Trunk trunk) { return Sums(trunk, nullptr, 0).size(); }

void pack_trunk(int shards, Trunk trunk, float* packed) {
  (trunk.bf16 ? pack_squares<Bf16> : pack_squares<float>)(shards, trunk, packed);
}

void unpack_gradients(int shards, Trunk trunk, float* all) {
  const Sums sums(trunk, all, 0);
  const int64_t size = sums.size();
  const int width = trunk.width;
  in_shards(shards, size, 1, [=](int, int64_t begin, int64_t end) {
    for (int other = 1; other < shards; ++other) {
      across(end - begin,
             [&](auto at) { at.add(all + begin, at.load(all + other * size + begin)); });
    }
  });
  copy_rows(sums.embedding(), trunk.features, width, Rows<float>{trunk.inputs.grad, width});
  in_shards(shards, 2 * trunk.layers, size / trunk.layers, [&](int, int64_t begin, int64_t end) {
    for (int half = begin; half < end; ++half) {
      Rewriter rewriter{trunk, half / 2, {}};
      const Block& block = rewriter.block;
      const bool is_mlp = half % 2;
      for (int shard = 0; shard < shards; ++shard) {  // the first gets the whole of these gradients
        open_grad(is_mlp ? block.mlp_norm : block.attention_norm, shard, 2 * width);
        open_grad(is_mlp ? block.up_bias : block.qv_bias, shard, (is_mlp ? kSlices : 2) * width);
      }
      is_mlp ? rewriter.write_mlp(sums) : rewriter.write_attention(sums);
    }
  });
}

}  // namespace cdt::CDT_LEVEL
