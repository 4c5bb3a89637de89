// MLX's Limits<T>. For floats, `max` and `min` are the infinities.

template <typename T>
struct Limits {
  static constexpr constant T finite_max = metal::numeric_limits<T>::max();
  static constexpr constant T finite_min = metal::numeric_limits<T>::lowest();
  static constexpr constant T max =
      metal::numeric_limits<T>::has_infinity ? metal::numeric_limits<T>::infinity() : finite_max;
  static constexpr constant T min = metal::numeric_limits<T>::has_infinity ? T(-max) : finite_min;
};
