// Matrix products on one thread. A library does the arithmetic; this lays its operands out.
//
// T is the operands' type, float or Bf16. Results are always floats.
#pragma once

#include "simd.h"

namespace cdt::CDT_LEVEL {

template <class T>
constexpr bool kIsBf16 = sizeof(T) == 2;

// The rows of 32-bit words that hold a right operand's. In bf16 a word has a pair from one column.
template <class T>
CDT_INLINE int word_rows(int rows) {
  return kIsBf16<T> ? (rows + 1) / 2 : rows;
}

// A right operand, in panels of columns that each stay in cache while the left one's rows go by.
constexpr int kPanel = kLanes < 16 ? 32 : 64;
struct Panels {
  Rows<const float> first;
  int64_t step = kPanel;  // to the next; as it is, they lie side by side in one matrix
};

template <class T>
CDT_INLINE int64_t panels_size(int rows, int columns) {
  return int64_t(word_rows<T>(rows)) * ((columns + kPanel - 1) / kPanel * kPanel);
}

template <class T>
CDT_INLINE Panels panels_at(const float* words, int rows) {
  return {{words, kPanel}, int64_t(word_rows<T>(rows)) * kPanel};
}

template <class T, class From, class At>
CDT_INLINE Floats load_words(Rows<From> x, int rows, int word_row, At at) {
  if constexpr (!kIsBf16<T>) return at.load(x[word_row]);
  const int row = 2 * word_row;
  const Words second = row + 1 < rows ? widened(at.halves(x[row + 1])) << 16 : Words{};
  return (Floats)(widened(at.halves(x[row])) | second);
}

// Copies x[rows, columns] into `words`, which has room for panels_size.
template <class T, class From>
inline Panels pack(Rows<From> x, int rows, int columns, float* words) {
  const Panels panels = panels_at<T>(words, rows);
  for (int column = 0; column < columns; column += kPanel, words += panels.step) {
    for (int row = 0; row < word_rows<T>(rows); ++row) {
      across(lesser(kPanel, columns - column), [&](auto at) {
        at.store(words + row * kPanel, load_words<T>(x.from(0, column), rows, row, at));
      });
    }
  }
  return panels;
}

// out[columns, rows] = in[rows, columns].T
void transpose(Rows<const float> in, int rows, int columns, Rows<float> out);

// c[m, n] = a[m, k] @ b, or with `add` c += that.
void multiply(const Library& library, int m, int n, int k, Rows<const float> a, Panels b,
              Rows<float> c, bool add, Scratch scratch);
void multiply(const Library& library, int m, int n, int k, Rows<const Bf16> a, Panels b,
              Rows<float> c, bool add, Scratch scratch);
// The same in fp32, for matrices as they come.
void multiply(const Library& library, int m, int n, int k, Matrix a, Matrix b, Rows<float> c,
              bool add, Scratch scratch);

// These two make the operands of x.T @ y, a sum over rows, as in a weight's gradient.
template <class T>
inline Rows<T> as_left(Rows<T> x, int rows, int columns, Scratch& scratch) {
  const Rows<float> out = scratch.rows(columns, word_rows<T>(rows));
  if constexpr (kIsBf16<T>) {
    const Rows<float> pairs = Scratch(scratch).rows(word_rows<T>(rows), columns);
    for (int row = 0; row < word_rows<T>(rows); ++row) {
      across(columns, [&](auto at) { at.store(pairs[row], load_words<T>(x, rows, row, at)); });
    }
    transpose(pairs, word_rows<T>(rows), columns, out);
    return {reinterpret_cast<T*>(out.data), 2 * out.stride};
  } else {
    transpose(x, rows, columns, out);
    return out;
  }
}

template <class T>
inline Panels as_right(Rows<T> y, int rows, int columns, Scratch& scratch) {
  if constexpr (kIsBf16<T>)
    return pack<T>(y, rows, columns, scratch.take(panels_size<T>(rows, columns)));
  else return {y};
}

template <class From, class To>
inline void copy_rows(Rows<From> from, int rows, int columns, Rows<To> to) {
  for (int row = 0; row < rows; ++row) {
    across(columns, [&](auto at) { at.store(to[row], at.load(from[row])); });
  }
}

inline void add_to_rows(const float* vector, Rows<float> x, int rows, int columns) {
  for (int row = 0; row < rows; ++row) {
    across(columns, [&](auto at) { at.add(x[row], at.load(vector)); });
  }
}

inline void add_up_rows(Rows<const float> x, int rows, int columns, float* total) {
  for (int row = 0; row < rows; ++row) {
    across(columns, [&](auto at) { at.add(total, at.load(x[row])); });
  }
}

}  // namespace cdt::CDT_LEVEL
