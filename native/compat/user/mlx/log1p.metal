// Metal has no log1p, and MLX supplies one. The quotient undoes the rounding of 1 + x.

template <typename T>
inline T log1p(T value) {
  const float x = float(value), sum = 1.0f + x;
  if (sum == 1.0f || sum == INFINITY) return value;
  return T(metal::log(sum) * (x / (sum - 1.0f)));
}
