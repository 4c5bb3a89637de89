// simdgroup_matrix: 8 by 8 elements, of which each lane of a SIMD group holds two.
#pragma once

namespace msl::compat {

// Apple does not specify this layout, but kernels that use thread_elements() rely on it. Each lane
// holds two adjacent columns of one row.
constexpr uint row_of_lane(uint lane) { return (lane >> 2 & 4) | (lane >> 1 & 3); }
constexpr uint column_of_lane(uint lane) { return (lane >> 1 & 4) | (lane & 1) << 1; }
constexpr uint lane_holding(uint row, uint column) {
  return (row & 4) << 2 | (column & 4) << 1 | (row & 3) << 1 | (column >> 1 & 1);
}

// Apple's type has room for 64 elements, so an index beyond a lane's two is harmless there.
template <typename T>
struct ThreadElements : vec<T, 2> {
  constexpr explicit ThreadElements(vec<T, 2> values) : vec<T, 2>(values) {}
  ThreadElements& operator=(vec<T, 2> values) { return *this = ThreadElements(values); }

  T& operator[](int i) { return checked(i) == 0 ? this->x : this->y; }
  const T& operator[](int i) const { return checked(i) == 0 ? this->x : this->y; }

 private:
  static int checked(int i) {
    if (uint(i) > 1) fail("indexes thread_elements() beyond the two that a lane holds", nullptr, 0);
    return i;
  }
};
template <typename T>
struct Shape<ThreadElements<T>> : Shape<vec<T, 2>> {};

inline void require_all_lanes(uint active, const char* file, int line) {
  if (active == ~0u) return;
  fail(
      "uses a SIMD matrix without all 32 lanes: its SIMD group is partial, or some lanes have "
      "returned or taken another path",
      file, line);
}

// Where a matrix lies in memory.
template <typename T>
struct Tile {
  Tile(T* memory, ulong elements_per_row, ulong2 origin, bool transposed)
      : first(memory + (origin.y * elements_per_row + origin.x)),
        row_step(transposed ? 1 : elements_per_row),
        column_step(transposed ? elements_per_row : 1) {}

  T& at(uint lane, uint i) const {
    return first[row_of_lane(lane) * row_step + (column_of_lane(lane) + i) * column_step];
  }

  T* first;
  ulong row_step, column_step;
};

// `transfer` calls `move(tile, lane, elements)` for each lane. The lanes of an Apple GPU run in
// lockstep, so the transfer must come after everything that any lane did before the call, and
// before everything that any does next. `Factors` gives a lane the other lanes' elements for a
// matmul.
#ifdef __CUDACC_RTC__

template <typename T, typename Elements, typename Move>
void transfer(Tile<T> tile, Elements& own, const char* file, int line, Move move) {
  require_all_lanes(active_lanes(), file, line);
  order_memory(kWarp);
  move(tile, own_lane(), own);
  order_memory(kWarp);
}

template <typename A, typename B>
struct Factors {
  Factors(vec<A, 2> a, vec<B, 2> b, const char* file, int line) : a(a), b(b), lane(own_lane()) {
    require_all_lanes(active_lanes(), file, line);
  }
  float2 left(uint source) const { return float2(shuffle(kWarp, a, source)); }
  float2 right(uint source) const { return float2(shuffle(kWarp, b, source)); }

  vec<A, 2> a;
  vec<B, 2> b;
  uint lane;
};

#else

// The first lane to continue does the transfer for all of them, which saves a second wait.
template <typename T, typename Elements, typename Move>
void transfer(Tile<T> tile, Elements& own, const char* file, int line, Move move) {
  struct Request {
    Tile<T> tile;
    Elements** waiting;
  };
  Elements* waiting = &own;
  const Lanes<Request> lanes({tile, &waiting}, file, line);
  require_all_lanes(lanes.active, file, line);
  if (!waiting) return;
  for (uint lane = 0; lane < 32; ++lane) {
    const Request other = lanes.at(lane);
    if (other.tile.first != tile.first || other.tile.row_step != tile.row_step ||
        other.tile.column_step != tile.column_step) {
      fail("loads or stores a SIMD matrix with arguments that differ between lanes", file, line);
    }
    move(tile, lane, **other.waiting);
    *other.waiting = nullptr;
  }
}

template <typename A, typename B>
struct Factors : Lanes<float4> {
  Factors(vec<A, 2> a, vec<B, 2> b, const char* file, int line)
      : Lanes(float4(float2(a), float2(b)), file, line) {
    require_all_lanes(active, file, line);
  }
  float2 left(uint source) const { return {at(source).x, at(source).y}; }
  float2 right(uint source) const { return {at(source).z, at(source).w}; }
};

#endif

template <typename T, int Cols, int Rows = Cols>
struct simdgroup_matrix {
  static_assert((is_same_v<T, float> || kIsNarrow<T>) && Cols == 8 && Rows == 8,
                "a simdgroup_matrix is 8 by 8, of float, half or bfloat");

  constexpr simdgroup_matrix() : elements_(vec<T, 2>(0)) {}

  template <typename S, If<kWidth<S> == 1> = 0>
  explicit simdgroup_matrix(S diagonal) : simdgroup_matrix() {
    const uint lane = own_lane(), row = row_of_lane(lane), column = column_of_lane(lane);
    elements_.x = row == column ? T(diagonal) : T(0);
    elements_.y = row == column + 1 ? T(diagonal) : T(0);
  }

  constexpr ThreadElements<T>& thread_elements() { return elements_; }
  constexpr const ThreadElements<T>& thread_elements() const { return elements_; }

 private:
  ThreadElements<T> elements_;
};

template <typename T, int Cols, int Rows = Cols, typename S>
simdgroup_matrix<T, Cols, Rows> make_filled_simdgroup_matrix(S value) {
  simdgroup_matrix<T, Cols, Rows> filled;
  filled.thread_elements() = T(value);
  return filled;
}

template <typename T>
void simdgroup_load(simdgroup_matrix<T, 8>& to, const T* from, ulong elements_per_row = 8,
                    ulong2 origin = 0, bool transposed = false, JAXMPS_SITE) {
  transfer(Tile<const T>(from, elements_per_row, origin, transposed), to.thread_elements(), file,
           line, [](Tile<const T> tile, uint lane, ThreadElements<T>& elements) {
             elements.x = tile.at(lane, 0);
             elements.y = tile.at(lane, 1);
           });
}

template <typename T>
void simdgroup_store(const simdgroup_matrix<T, 8>& from, T* to, ulong elements_per_row = 8,
                     ulong2 origin = 0, bool transposed = false, JAXMPS_SITE) {
  transfer(Tile<T>(to, elements_per_row, origin, transposed), from.thread_elements(), file, line,
           [](Tile<T> tile, uint lane, const ThreadElements<T>& elements) {
             tile.at(lane, 0) = elements.x;
             tile.at(lane, 1) = elements.y;
           });
}

// Accumulates in float, in the same order on every backend, and then rounds. `d` may alias any
// operand.
template <typename D, typename A, typename B, typename C>
void simdgroup_multiply_accumulate(simdgroup_matrix<D, 8>& d, const simdgroup_matrix<A, 8>& a,
                                   const simdgroup_matrix<B, 8>& b, const simdgroup_matrix<C, 8>& c,
                                   JAXMPS_SITE) {
  const Factors<A, B> factors(a.thread_elements(), b.thread_elements(), file, line);
  const uint row = row_of_lane(factors.lane), column = column_of_lane(factors.lane);
  float x = c.thread_elements().x, y = c.thread_elements().y;
  JAXMPS_UNROLL
  for (uint k = 0; k < 8; k += 2) {
    const float2 left = factors.left(lane_holding(row, k));
    const float2 upper = factors.right(lane_holding(k, column));
    const float2 lower = factors.right(lane_holding(k + 1, column));
    x = JAXMPS_LIBM(fmaf)(left.y, lower.x, JAXMPS_LIBM(fmaf)(left.x, upper.x, x));
    y = JAXMPS_LIBM(fmaf)(left.y, lower.y, JAXMPS_LIBM(fmaf)(left.x, upper.y, y));
  }
  d.thread_elements().x = D(x);
  d.thread_elements().y = D(y);
}

template <typename D, typename A, typename B>
void simdgroup_multiply(simdgroup_matrix<D, 8>& d, const simdgroup_matrix<A, 8>& a,
                        const simdgroup_matrix<B, 8>& b, JAXMPS_SITE) {
  compat::simdgroup_multiply_accumulate(d, a, b, simdgroup_matrix<float, 8>(), file, line);
}

// The translator cannot see this call and adds no join for it, so it waits by itself for lanes that
// are at any other join.
template <typename T>
simdgroup_matrix<T, 8> operator*(simdgroup_matrix<T, 8> a, const simdgroup_matrix<T, 8>& b) {
  join(~0u);
  compat::simdgroup_multiply(a, a, b, nullptr, 0);
  return a;
}

}  // namespace msl::compat

namespace jaxmps_optional {

using msl::compat::make_filled_simdgroup_matrix, msl::compat::simdgroup_matrix;
using msl::compat::simdgroup_load, msl::compat::simdgroup_store;
using msl::compat::simdgroup_multiply, msl::compat::simdgroup_multiply_accumulate;

using simdgroup_float8x8 = simdgroup_matrix<float, 8>;
using simdgroup_half8x8 = simdgroup_matrix<msl::metal::half, 8>;
using simdgroup_bfloat8x8 = simdgroup_matrix<msl::metal::bfloat, 8>;

}  // namespace jaxmps_optional
