// matrix<T, Cols, Rows>, which is an array of columns, and float2x2 to half4x4.
#pragma once

namespace msl::compat {

template <int... I>
struct Indices {};
template <int N>
using IndicesBelow = conditional_t<N == 2, Indices<0, 1>,
                                   conditional_t<N == 3, Indices<0, 1, 2>, Indices<0, 1, 2, 3>>>;

template <typename T, int Cols, int Rows = Cols>
struct matrix {
  static_assert(is_floating_point_v<T> && 2 <= Cols && Cols <= 4 && 2 <= Rows && Rows <= 4,
                "a matrix holds floats, in 2 to 4 columns and 2 to 4 rows");
  using Column = vec<T, Rows>;
  using Row = vec<T, Cols>;

  // Returns the matrix whose column `c` is `f(c)`.
  template <typename F>
  static constexpr matrix of_columns(F f) {
    return matrix(IndicesBelow<Cols>(), f);
  }

  matrix() = default;

  template <typename S, If<kWidth<S> == 1> = 0>
  constexpr explicit matrix(S diagonal)
      : matrix(of_columns([&](int c) {
          return generate<T, Rows>([&](int r) { return r == c ? T(diagonal) : T(0); });
        })) {}

  template <typename... S, If<sizeof...(S) == Cols * Rows && ((kWidth<S> == 1) && ...)> = 0>
  constexpr matrix(S... elements)
      : matrix(of_columns([&](int c) {
          return generate<T, Rows>(
              [&](int r) { return lane_of_parts<T>(c * Rows + r, elements...); });
        })) {}

  // There is one constructor for each size, because a parameter pack could not take columns in
  // braces.
  template <int N = Cols, If<N == 2> = 0>
  constexpr matrix(Column a, Column b) : columns{a, b} {}
  template <int N = Cols, If<N == 3> = 0>
  constexpr matrix(Column a, Column b, Column c) : columns{a, b, c} {}
  template <int N = Cols, If<N == 4> = 0>
  constexpr matrix(Column a, Column b, Column c, Column d) : columns{a, b, c, d} {}

  template <typename U>
  constexpr explicit matrix(const matrix<U, Cols, Rows>& other)
      : matrix(of_columns([&](int c) { return Column(other[c]); })) {}

  constexpr Column& operator[](int c) { return columns[c]; }
  constexpr const Column& operator[](int c) const { return columns[c]; }

  friend constexpr matrix operator-(const matrix& m) {
    return of_columns([&](int c) { return -m[c]; });
  }
  friend constexpr matrix operator+(const matrix& a, const matrix& b) {
    return of_columns([&](int c) { return a[c] + b[c]; });
  }
  friend constexpr matrix operator-(const matrix& a, const matrix& b) {
    return of_columns([&](int c) { return a[c] - b[c]; });
  }
  template <typename S, If<kWidth<S> == 1> = 0>
  friend constexpr matrix operator*(const matrix& m, S scalar) {
    return of_columns([&](int c) { return m[c] * T(scalar); });
  }
  template <typename S, If<kWidth<S> == 1> = 0>
  friend constexpr matrix operator*(S scalar, const matrix& m) {
    return m * scalar;
  }
  template <typename S, If<kWidth<S> == 1> = 0>
  friend constexpr matrix operator/(const matrix& m, S scalar) {
    return of_columns([&](int c) { return m[c] / T(scalar); });
  }

  friend Row operator*(Column v, const matrix& m) {
    return generate<T, Cols>([&](int c) { return dot(v, m[c]); });
  }
  friend Column operator*(const matrix& m, Row v) {
    return generate<T, Rows>([&](int r) { return dot(m.row(r), v); });
  }
  template <int N>
  matrix<T, N, Rows> operator*(const matrix<T, N, Cols>& other) const {
    return matrix<T, N, Rows>::of_columns([&](int c) { return *this * other[c]; });
  }
  friend Column& operator*=(Column& v, const matrix& m) { return v = v * m; }

#define JAXMPS_MATRIX_UPDATE(op)                 \
  template <typename Other>                      \
  matrix& operator op## = (const Other& other) { \
    return *this = *this op other;               \
  }
  JAXMPS_MATRIX_UPDATE(+);
  JAXMPS_MATRIX_UPDATE(-);
  JAXMPS_MATRIX_UPDATE(*);
  JAXMPS_MATRIX_UPDATE(/);

  constexpr Row row(int r) const {
    return generate<T, Cols>([&](int c) { return lane_of(columns[c], r); });
  }

  Column columns[Cols];

 private:
  template <int... C, typename F>
  constexpr matrix(Indices<C...>, F f) : columns{f(C)...} {}
};

template <typename T, int Cols, int Rows>
constexpr matrix<T, Rows, Cols> transpose(const matrix<T, Cols, Rows>& m) {
  return matrix<T, Rows, Cols>::of_columns([&](int r) { return m.row(r); });
}

template <typename T, int N>
T determinant(const matrix<T, N, N>& narrow) {
  const matrix<Widened<T>, N, N> m(narrow);
  // The 2 by 2 minor of columns `c` and `c + 1`, and rows `r` and `s`.
  const auto part = [&](int c, int r, int s) {
    return m[c][r] * m[c + 1][s] - m[c][s] * m[c + 1][r];
  };
  if constexpr (N == 2) {
    return T(part(0, 0, 1));
  } else if constexpr (N == 3) {
    return T(part(0, 1, 2) * m[2][0] - part(0, 0, 2) * m[2][1] + part(0, 0, 1) * m[2][2]);
  } else {
    return T(part(0, 0, 1) * part(2, 2, 3) - part(0, 0, 2) * part(2, 1, 3) +
             part(0, 0, 3) * part(2, 1, 2) + part(0, 1, 2) * part(2, 0, 3) -
             part(0, 1, 3) * part(2, 0, 2) + part(0, 2, 3) * part(2, 0, 1));
  }
}

}  // namespace msl::compat

namespace jaxmps_optional {

using msl::compat::determinant, msl::compat::matrix, msl::compat::transpose;

#define JAXMPS_MATRIX_NAME(Cols, Rows)                    \
  using float##Cols##x##Rows = matrix<float, Cols, Rows>; \
  using half##Cols##x##Rows = matrix<msl::metal::half, Cols, Rows>;
#define JAXMPS_MATRIX_NAMES(Cols) \
  JAXMPS_MATRIX_NAME(Cols, 2) JAXMPS_MATRIX_NAME(Cols, 3) JAXMPS_MATRIX_NAME(Cols, 4)
JAXMPS_MATRIX_NAMES(2)
JAXMPS_MATRIX_NAMES(3)
JAXMPS_MATRIX_NAMES(4)

}  // namespace jaxmps_optional
