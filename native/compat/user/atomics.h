// Metal's atomics. Their only memory order is relaxed.
#pragma once

namespace metal {

enum memory_order { memory_order_relaxed };

template <typename T>
struct atomic {
  static_assert(is_arithmetic_v<T> && sizeof(T) >= 4, "atomics hold 32-bit or 64-bit numbers");
  using value_type = T;
  using word_type = conditional_t<sizeof(T) == 4, uint, ulong>;
  word_type bits_;
};

using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;
using atomic_ulong = atomic<ulong>;
using atomic_float = atomic<float>;

template <typename T>
T atomic_load_explicit(const volatile atomic<T>* object, memory_order) {
  return as_type<T>(object->bits_);
}

template <typename T>
void atomic_store_explicit(volatile atomic<T>* object, typename atomic<T>::value_type value,
                           memory_order) {
  object->bits_ = as_type<typename atomic<T>::word_type>(value);
}

template <typename T>
bool atomic_compare_exchange_weak_explicit(volatile atomic<T>* object, T* expected,
                                           typename atomic<T>::value_type desired, memory_order,
                                           memory_order) {
  using Word = typename atomic<T>::word_type;
  const Word guess = as_type<Word>(*expected);
  const Word held =
      compat::compare_and_swap(const_cast<Word*>(&object->bits_), guess, as_type<Word>(desired));
  *expected = as_type<T>(held);
  return held == guess;
}

// `update` is the new value. `on_gpu` is a statement that returns early where a GPU has one
// instruction for the operation.
#define JAXMPS_ATOMIC(name, update, on_gpu)                                                      \
  template <typename T>                                                                          \
  T name(volatile atomic<T>* object, typename atomic<T>::value_type value, memory_order order) { \
    on_gpu;                                                                                      \
    T old = atomic_load_explicit(object, order);                                                 \
    while (!atomic_compare_exchange_weak_explicit(object, &old, update, order, order)) {         \
    }                                                                                            \
    return old;                                                                                  \
  }

#ifdef __CUDACC_RTC__
#define JAXMPS_ON_GPU(condition, function, operand) \
  if constexpr (sizeof(T) == 4 && condition) return function((T*)object, T(operand))
#else
#define JAXMPS_ON_GPU(condition, function, operand)
#endif

JAXMPS_ATOMIC(atomic_exchange_explicit, value, JAXMPS_ON_GPU(true, atomicExch, value))
JAXMPS_ATOMIC(atomic_fetch_add_explicit, old + value, JAXMPS_ON_GPU(true, atomicAdd, value))
JAXMPS_ATOMIC(atomic_fetch_sub_explicit, old - value, JAXMPS_ON_GPU(true, atomicAdd, 0 - value))
JAXMPS_ATOMIC(atomic_fetch_and_explicit, old& value, JAXMPS_ON_GPU(true, atomicAnd, value))
JAXMPS_ATOMIC(atomic_fetch_or_explicit, old | value, JAXMPS_ON_GPU(true, atomicOr, value))
JAXMPS_ATOMIC(atomic_fetch_xor_explicit, old ^ value, JAXMPS_ON_GPU(true, atomicXor, value))
JAXMPS_ATOMIC(atomic_fetch_min_explicit, min(old, value),
              JAXMPS_ON_GPU(is_integral_v<T>, atomicMin, value))
JAXMPS_ATOMIC(atomic_fetch_max_explicit, max(old, value),
              JAXMPS_ON_GPU(is_integral_v<T>, atomicMax, value))

}  // namespace metal
