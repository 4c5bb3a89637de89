// The indexing helpers that kernels written for MLX assume.

template <typename T, typename U>
inline T ceildiv(T count, U size) {
  return (count + size - 1) / size;
}

// Converts a row-major element number to an offset in an array with these strides.
template <typename Index = int64_t>
inline Index elem_to_loc(Index element, constant const int* shape, constant const int64_t* strides,
                         int ndim) {
  Index offset = 0;
  for (int axis = ndim - 1; axis >= 0 && element > 0; --axis) {
    offset += element % Index(shape[axis]) * Index(strides[axis]);
    element /= Index(shape[axis]);
  }
  return offset;
}

// x and y are positions along the last two axes, and z counts through the rest.
template <typename Index = int64_t>
inline Index elem_to_loc(uint3 position, constant const int* shape, constant const int64_t* strides,
                         int ndim) {
  const Index inner = position.x * Index(strides[ndim - 1]) + position.y * Index(strides[ndim - 2]);
  return inner + elem_to_loc<Index>(Index(position.z), shape, strides, ndim - 2);
}
