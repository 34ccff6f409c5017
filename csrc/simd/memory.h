// Loads and stores that convert between each stored dtype and Real. Nothing need be aligned.
#pragma once

#include "problem.h"
#include "simd/vector.h"

namespace fasterattn {
namespace {

enum class Float16 : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};
enum class Code : std::int8_t {};  // see Dtype::kCodes; loading one leaves its step out

template <class T>
constexpr bool kIsCode = std::is_same_v<T, Code>;

// A vector's worth of T, as it lies in memory.
template <class T>
using Stored = Lanes<std::conditional_t<sizeof(T) == 2, std::uint16_t,
                                        std::conditional_t<kIsCode<T>, std::int8_t, T>>>;

template <class T>
FASTERATTN_INLINE Vec decode(const Stored<T>& stored) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __builtin_convertvector(from_float16(stored), Vec);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __builtin_convertvector(bit_cast<Lanes<float>>(widen(stored) << 16), Vec);
  } else if constexpr (kIsCode<T>) {
    return __builtin_convertvector(widen_codes(stored), Vec);
  } else {
    return __builtin_convertvector(stored, Vec);
  }
}

// T is Real, or Real is float. Rounds to nearest, ties to even.
template <class T>
FASTERATTN_INLINE Stored<T> encode(Vec values) {
  if constexpr (std::is_same_v<T, Real>) {
    return values;
  } else {
    const auto floats = __builtin_convertvector(values, Lanes<float>);
    if constexpr (std::is_same_v<T, Float16>) return to_float16(floats);
    const auto bits = bit_cast<Words>(floats);
    const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(floats == floats ? rounded : Words{} + 0x7fc0, Halves);
  }
}

// Unlike memcpy, access through this type tells the compiler that it changes nothing but T.
template <class T>
struct Unaligned {
  typedef Lanes<T> type __attribute__((aligned(alignof(T))));
};

template <class T>
FASTERATTN_INLINE Vec load(const T* from) {
  Stored<T> stored;
  std::memcpy(&stored, from, sizeof(stored));
  return decode<T>(stored);
}

FASTERATTN_INLINE Words load_words(const std::uint32_t* from) {
  return *reinterpret_cast<const Unaligned<std::uint32_t>::type*>(from);
}

FASTERATTN_INLINE void store_words(std::uint32_t* to, Words words) {
  *reinterpret_cast<Unaligned<std::uint32_t>::type*>(to) = words;
}

// Writes `first + n` for each set bit n, and may write a vector more. Returns their number.
FASTERATTN_INLINE int store_set_bits(std::uint32_t* to, std::uint64_t bits, std::uint32_t first) {
  int count = 0;
  Words numbers = lane_numbers<std::uint32_t>() + first;
  FASTERATTN_UNROLL
  for (int at = 0; at < 64; at += kLanes, numbers += kLanes) {
    const auto chosen = static_cast<LaneBits>(bits >> at & ((1 << kLanes) - 1));
    store_chosen(to + count, numbers, chosen);
    count += count_bits(chosen);
  }
  return count;
}

// Reads the first `count` lanes, which is at least 1, and zeroes the others.
template <class T>
FASTERATTN_INLINE Vec load(const T* from, Index count) {
  if (count >= kLanes) return load(from);
  Stored<T> stored;
  load_first(stored, from, static_cast<int>(count * sizeof(T)));
  return decode<T>(stored);
}

// A place in a row of codes, which reads like a pointer to the numbers that they stand for.
struct CodedRow {
  const Code* codes;
  float step;

  CodedRow operator+(Index count) const { return {codes + count, step}; }
};

FASTERATTN_INLINE float step_after(const Code* end_of_codes) {
  float step;
  std::memcpy(&step, end_of_codes, sizeof(step));
  return step;
}

FASTERATTN_INLINE Vec load(CodedRow from, Index count = kLanes) {
  return load(from.codes, count) * static_cast<Real>(from.step);
}

template <class T>
FASTERATTN_INLINE void store(T* to, Vec values) {
  if constexpr (std::is_same_v<T, Real>) {
    *reinterpret_cast<Unaligned<Real>::type*>(to) = values;
  } else {
    const Stored<T> stored = encode<T>(values);
    std::memcpy(to, &stored, sizeof(stored));
  }
}

template <class T>
FASTERATTN_INLINE void store(T* to, Vec values, Index count) {
  if (count >= kLanes) return store(to, values);
  store_first(to, encode<T>(values), static_cast<int>(count * sizeof(T)));
}

// Calls `use` with a value of the type of the query, or of keys and values in a backward pass.
template <class Use>
FASTERATTN_INLINE void with_operand_type([[maybe_unused]] Dtype dtype, const Use& use) {
  if constexpr (kPaired) {
    use(BFloat16{});
  } else if constexpr (std::is_same_v<Real, double>) {
    use(double{});
  } else if (dtype == Dtype::kFloat32) {
    use(float{});
  } else if (dtype == Dtype::kBFloat16) {
    use(BFloat16{});
  } else {
    use(Float16{});
  }
}

// The same for keys and values in a forward pass.
template <class Use>
FASTERATTN_INLINE void with_stored_type(Dtype dtype, const Use& use) {
  if constexpr (!kPaired && std::is_same_v<Real, float>) {
    if (dtype == Dtype::kCodes) return use(Code{});
  }
  with_operand_type(dtype, use);
}

// The same for the output, which may be left unrounded.
template <class Use>
FASTERATTN_INLINE void with_result_type(Dtype dtype, const Use& use) {
  if (kPaired && dtype == Dtype::kFloat32) return use(Real{});
  with_operand_type(dtype, use);
}

// The same for a bias, whose dtype is its own.
template <class Use>
FASTERATTN_INLINE void with_floating_type(Dtype dtype, const Use& use) {
  if (dtype == Dtype::kFloat32) {
    use(float{});
  } else if (dtype == Dtype::kFloat64) {
    use(double{});
  } else if (dtype == Dtype::kBFloat16) {
    use(BFloat16{});
  } else {
    use(Float16{});
  }
}

// As `load`, of elements that are `stride` bytes apart.
template <class T>
FASTERATTN_INLINE Vec load_strided(const char* from, Index stride, Index count) {
  if (stride == sizeof(T)) return load(reinterpret_cast<const T*>(from), count);
  using Element = std::conditional_t<sizeof(T) == 2, std::uint16_t, T>;
  const auto element = [&](int lane) {
    return *reinterpret_cast<const Element*>(from + lane * stride);
  };
  if (count >= kLanes) return decode<T>(from_lanes<Stored<T>>(element));
  Stored<T> stored{};
  for (int lane = 0; lane < count; ++lane) stored[lane] = element(lane);
  return decode<T>(stored);
}

}  // namespace
}  // namespace fasterattn
