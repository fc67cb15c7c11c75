// The calls into the matrix libraries, and a product that all threads share.
#include "product.h"

namespace cdt::CDT_LEVEL {
namespace {

constexpr int kRowsStep = 12, kMostRows = 120;  // multiples of the microkernel's register tile
constexpr int kMostDepth = 256;

// Row-major, through Fortran's column-major interface: c.T = b.T @ a.T.
void with_sgemm(const Library& library, int m, int n, int k, Matrix a, Matrix b, Rows<float> c,
                bool add) {
  const float one = 1, beta = add;
  const int a_stride = a.stride, b_stride = b.stride, c_stride = c.stride;
  const int callers_threads = library.set_threads(1);
  library.sgemm(b.transposed ? "T" : "N", a.transposed ? "T" : "N", &n, &m, &k, &one, b.data,
                &b_stride, a.data, &a_stride, &beta, c.data, &c_stride);
  library.set_threads(callers_threads);
}

// The sanitizer cannot see into a library, so this reads the last of what that will.
template <class T>
CDT_INLINE void show_extent([[maybe_unused]] Rows<T> x, [[maybe_unused]] int rows,
                            [[maybe_unused]] int columns) {
#ifdef __SANITIZE_ADDRESS__
  (void)*static_cast<const volatile T*>(x[rows - 1] + columns - 1);
#endif
}

template <class T, class Kernel>
CDT_INLINE void by_panels(int m, int n, int k, Rows<const T> a, Panels b, Rows<float> c,
                          Kernel kernel) {
  for (int column = 0; column < n; column += kPanel, b.first.data += b.step) {
    const int columns = lesser(kPanel, n - column);
    show_extent(a, m, k), show_extent(b.first, word_rows<T>(k), columns);
    show_extent(c.from(0, column), m, columns);
    kernel(columns, b.first, c.from(0, column));
  }
}

// A block of x by rows: where it lies, or else in `room`.
Rows<const float> upright(Matrix x, int row, int column, int rows, int columns, Rows<float> room) {
  const Rows<const float> stored{x.data, x.stride};
  if (!x.transposed) return stored.from(row, column);
  transpose(stored.from(column, row), columns, rows, room);
  return room;
}

// Transposes kBlockRows rows of four.
#ifdef __AVX2__
constexpr int kBlockRows = 8;
CDT_INLINE void transpose_block(Rows<const float> in, Rows<float> out) {
  const auto row = [&](int i) { return _mm256_loadu2_m128(in[i + 4], in[i]); };
  const auto low = [](__m256 a, __m256 b) { return _mm256_unpacklo_ps(a, b); };
  const auto high = [](__m256 a, __m256 b) { return _mm256_unpackhi_ps(a, b); };
  const auto put = [&](int i, __m256 x) { _mm256_storeu_ps(out[i], x); };
#else
constexpr int kBlockRows = 4;
CDT_INLINE void transpose_block(Rows<const float> in, Rows<float> out) {
  using Four = float __attribute__((vector_size(16), aligned(4)));
  const auto row = [&](int i) { return *reinterpret_cast<const Four*>(in[i]); };
  const auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
  const auto put = [&](int i, Four x) { *reinterpret_cast<Four*>(out[i]) = x; };
#endif
  const auto a = low(row(0), row(2)), b = low(row(1), row(3));
  const auto c = high(row(0), row(2)), d = high(row(1), row(3));
  put(0, low(a, b)), put(1, high(a, b)), put(2, low(c, d)), put(3, high(c, d));
}

}  // namespace

void transpose(Rows<const float> in, int rows, int columns, Rows<float> out) {
  if (rows < kBlockRows || columns < 4) {
    for (int r = 0; r < rows; ++r) {
      for (int c = 0; c < columns; ++c) out[c][r] = in[r][c];
    }
    return;
  }
  // At a ragged edge, the last block overlaps the one before.
  for (int next = 0; next < rows; next += kBlockRows) {
    const int r = lesser(next, rows - kBlockRows);
    for (int c = 0; c < columns - 4; c += 4) transpose_block(in.from(r, c), out.from(c, r));
    transpose_block(in.from(r, columns - 4), out.from(columns - 4, r));
  }
}

void multiply(const Library& library, int m, int n, int k, Rows<const float> a, Panels b,
              Rows<float> c, bool add, Scratch) {
  by_panels(m, n, k, a, b, c, [&](int columns, Rows<const float> panel, Rows<float> out) {
    if (library.fp32) {
      // Each thread compiles and keeps a kernel for each shape, and a window that fills has many.
      for (int row = 0, rows; row < m; row += rows) {
        rows = m - row < 2 * kRowsStep ? m - row
                                       : lesser((m - row) / kRowsStep * kRowsStep, kMostRows);
        const int64_t stride = rows > 1 ? a.stride : k;
        library.fp32(rows, columns, k, stride, panel.stride, c.stride, add, a[row], panel.data,
                     out[row], false);
      }
    } else {
      with_sgemm(library, m, columns, k, {a.data, a.stride, false},
                 {panel.data, panel.stride, false}, out, add);
    }
  });
}

void multiply(const Library& library, int m, int n, int k, Rows<const Bf16> a, Panels b,
              Rows<float> c, bool add, Scratch scratch) {
  k = 2 * word_rows<Bf16>(k);
  if (library.bf16) {
    return by_panels(m, n, k, a, b, c, [&](int columns, Rows<const float> panel, Rows<float> out) {
      library.bf16(m, columns, k, a.stride, panel.stride, c.stride, add, a.data, panel.data,
                   out.data, true);
    });
  }
  const Rows<float> left = scratch.rows(m, k), right = scratch.rows(k, kPanel);
  copy_rows(a, m, k, left);
  by_panels(m, n, k, a, b, c, [&](int columns, Rows<const float> panel, Rows<float> out) {
    for (int row = 0; row < k; row += 2) {
      across(columns, [&](auto at) {
        const Words pairs = (Words)at.load(panel[row / 2]);
        at.store(right[row], (Floats)(pairs << 16));
        at.store(right[row + 1], (Floats)(pairs & 0xFFFF0000u));
      });
    }
    multiply(library, m, columns, k, left, {right}, out, add, scratch);
  });
}

void multiply(const Library& library, int m, int n, int k, Matrix a, Matrix b, Rows<float> c,
              bool add, Scratch scratch) {
  if (!library.fp32) return with_sgemm(library, m, n, k, a, b, c, add);
  // In blocks that stay in cache. Packing b pays once several blocks of rows will read it.
  const int depth = lesser(k, kMostDepth);
  const Rows<float> left = scratch.rows(a.transposed ? lesser(m, kMostRows) : 0, depth);
  const Rows<float> right = scratch.rows(b.transposed ? depth : 0, n);
  float* words = m > 2 * kMostRows ? scratch.take(panels_size<float>(depth, n)) : nullptr;
  for (int start = 0; start < k; start += depth) {
    const int count = lesser(depth, k - start);
    const Rows<const float> part = upright(b, start, 0, count, n, right);
    const Panels panels = words ? pack<float>(part, count, n, words) : Panels{part};
    for (int row = 0; row < m; row += kMostRows) {
      const int rows = lesser(kMostRows, m - row);
      multiply(library, rows, n, count, upright(a, row, start, rows, count, left), panels,
               c.from(row), add || start, scratch);
    }
  }
}

// A library's own threading suits large square products. Here each thread takes the rows that it
// has in the other kernels.
void matmul(int shards, Library library, int m, int n, int k, Matrix a, Matrix b, float* c,
            int64_t c_stride, bool add) {
  in_shards(shards, m, int64_t(n) * k / 16, [=](int, int64_t begin, int64_t end) {
    if (begin == end) return;
    const Matrix own{a.data + begin * (a.transposed ? 1 : a.stride), a.stride, a.transposed};
    multiply(library, end - begin, n, k, own, b, {c + begin * c_stride, c_stride}, add, Scratch{});
  });
}

}  // namespace cdt::CDT_LEVEL
