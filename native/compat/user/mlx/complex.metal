// The element type of complex64 arrays.

struct complex64_t {
  complex64_t() = default;
  constexpr complex64_t(float real, float imag = 0) : real(real), imag(imag) {}
  float real;
  float imag;
};

inline complex64_t operator-(complex64_t a) { return {-a.real, -a.imag}; }

inline complex64_t operator+(complex64_t a, complex64_t b) {
  return {a.real + b.real, a.imag + b.imag};
}

inline complex64_t operator-(complex64_t a, complex64_t b) { return a + -b; }

inline complex64_t operator*(complex64_t a, complex64_t b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

inline complex64_t operator/(complex64_t a, complex64_t b) {
  const float norm = b.real * b.real + b.imag * b.imag;
  const complex64_t product = a * complex64_t(b.real, -b.imag);
  return {product.real / norm, product.imag / norm};
}

inline bool operator==(complex64_t a, complex64_t b) {
  return a.real == b.real && a.imag == b.imag;
}

inline bool operator!=(complex64_t a, complex64_t b) { return !(a == b); }
