// Instructions on integers, bits and predicates.
#pragma once

#include "instruction_set.h"

namespace simulator {

// The suffix of an instruction for T: ".s32" for int32_t, or ".b32" if its sign does not matter.
template <class T>
std::string suffix(char letter = std::is_signed_v<T> ? 's' : 'u') {
  return std::string{'.', letter} + std::to_string(8 * sizeof(T));
}

// Those whose result depends on the sign. A shift past the width leaves only the sign.
template <class T>
void add_ordered(InstructionSet& set) {
  const std::string type = suffix<T>();
  set.add_function("min" + type, [](T a, T b) { return std::min(a, b); });
  set.add_function("max" + type, [](T a, T b) { return std::max(a, b); });
  set.add_function("setp.lt" + type, [](T a, T b) { return a < b; });
  set.add_function("setp.le" + type, [](T a, T b) { return a <= b; });
  set.add_function("setp.gt" + type, [](T a, T b) { return a > b; });
  set.add_function("setp.ge" + type, [](T a, T b) { return a >= b; });
  set.add_function("shr" + type,
                   [](T a, uint32_t n) -> T { return __int128{a} >> std::min(n, 64u); });
  set.add_function("div" + type, [](T a, T b) -> T {
    require(b != 0, "division by zero");
    return __int128{a} / b;
  });
  set.add_function("rem" + type, [](T a, T b) -> T {
    require(b != 0, "division by zero");
    return __int128{a} % b;
  });
  set.add_function("mul.hi" + type, [](T a, T b) -> T {
    using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
    return Wide{a} * b >> 8 * sizeof(T);
  });
}

// Arithmetic is done in 64 bits, of which a reader takes as many as it needs.
template <class Unsigned>
void add_width(InstructionSet& set) {
  using Signed = std::make_signed_t<Unsigned>;
  using Bits = uint64_t;
  const std::string bits = suffix<Unsigned>('b'), number = suffix<Signed>();
  add_ordered<Unsigned>(set);
  add_ordered<Signed>(set);
  set.add_function("add" + number, [](Bits a, Bits b) { return a + b; });
  set.add_function("sub" + number, [](Bits a, Bits b) { return a - b; });
  set.add_function("neg" + number, [](Bits a) { return -a; });
  set.add_function("mul.lo" + number, [](Bits a, Bits b) { return a * b; });
  set.add_function("mad.lo" + number, [](Bits a, Bits b, Bits c) { return a * b + c; });
  set.add_function("shl" + bits, [](Bits a, uint32_t n) { return n < 64 ? a << n : 0; });
  set.add_function("setp.eq" + bits, [](Unsigned a, Unsigned b) { return a == b; });
  set.add_function("setp.ne" + bits, [](Unsigned a, Unsigned b) { return a != b; });
}

template <class T>
void add_widening(InstructionSet& set) {
  set.add_function("mul.wide" + suffix<T>(), [](T a, T b) { return to_register(a) * b; });
  set.add_function("mad.wide" + suffix<T>(),
                   [](T a, T b, uint64_t c) { return to_register(a) * b + c; });
}

template <class From, class... To>
void add_conversions(InstructionSet& set) {
  (set.add_function("cvt" + suffix<To>() + suffix<From>(), [](From a) { return To(a); }), ...);
}

// `length` bits from `first` on. Past the top, and above a signed field, its last bit repeats.
template <class T>
void add_field_extraction(InstructionSet& set) {
  set.add_function("bfe" + suffix<T>(), [](T a, uint8_t first, uint8_t length) -> T {
    constexpr int kWidth = 8 * sizeof(T);
    const int spare = kWidth - std::min<int>(length, kWidth);
    const auto field = static_cast<uint64_t>(__int128{a} >> std::min<int>(first, kWidth));
    return length == 0 ? 0 : static_cast<T>(field << spare) >> spare;
  });
}

// Each nibble of `selector` picks one of eight bytes; or with its top bit, that byte's sign.
inline uint32_t permuted(uint32_t low, uint32_t high, uint32_t selector) {
  const auto bytes = std::bit_cast<std::array<int8_t, 8>>(uint64_t{high} << 32 | low);
  std::array<int8_t, 4> result;
  for (int8_t& byte : result) {
    byte = selector & 8 ? bytes[selector & 7] >> 7 : bytes[selector & 7];
    selector >>= 4;
  }
  return std::bit_cast<uint32_t>(result);
}

template <class Half>
void add_packing(InstructionSet& set, const std::string& whole) {
  constexpr int kShift = 8 * sizeof(Half);
  set.add_function("mov" + whole + ".pack",
                   [](Half low, Half high) { return uint64_t{high} << kShift | low; });
  set.add("mov" + whole + ".unpack", 3, [](const Step& step) {
    step.for_each_lane([&](int lane) {
      const uint64_t both = step[2][lane];
      step[0][lane] = both;
      step[1][lane] = both >> kShift;
    });
  });
}

inline void add_integer_instructions(InstructionSet& set) {
  using Bits = uint64_t;
  for (const std::string type : {".pred", ".b16", ".b32", ".b64"}) {
    set.add_function("and" + type, [](Bits a, Bits b) { return a & b; });
    set.add_function("or" + type, [](Bits a, Bits b) { return a | b; });
    set.add_function("xor" + type, [](Bits a, Bits b) { return a ^ b; });
    set.add_function("not" + type, [](Bits a) { return ~a; });
  }
  for (const std::string type : {".pred", ".b16", ".b32", ".b64", ".u16", ".u32", ".u64"}) {
    set.add_function("mov" + type, [](Bits a) { return a; });
  }
  for (const std::string type : {".b16", ".b32", ".b64", ".f32"}) {
    set.add_function("selp" + type, [](Bits a, Bits b, bool first) { return first ? a : b; });
  }
  add_packing<uint16_t>(set, ".b32");
  add_packing<uint32_t>(set, ".b64");
  add_width<uint16_t>(set);
  add_width<uint32_t>(set);
  add_width<uint64_t>(set);
  add_widening<int16_t>(set);
  add_widening<uint16_t>(set);
  add_widening<int32_t>(set);
  add_widening<uint32_t>(set);
  add_conversions<int8_t, int16_t, int32_t>(set);
  add_conversions<int16_t, int32_t>(set);
  add_conversions<int32_t, int8_t, int64_t>(set);
  add_conversions<uint16_t, uint32_t, uint64_t>(set);
  add_conversions<uint32_t, uint16_t, uint64_t>(set);
  add_conversions<uint64_t, uint16_t, uint32_t>(set);
  add_field_extraction<int32_t>(set);
  add_field_extraction<uint32_t>(set);
  set.add_function("abs.s32", [](int32_t a) { return std::abs(int64_t{a}); });
  set.add_function("min.relu.s32",
                   [](int32_t a, int32_t b) { return std::max(std::min(a, b), 0); });
  set.add_function("max.relu.s32", [](int32_t a, int32_t b) { return std::max({a, b, 0}); });
  set.add_function("popc.b64", [](uint64_t a) { return std::popcount(a); });
  set.add_function("popc.b32", [](uint32_t a) { return std::popcount(a); });
  set.add_function("prmt.b32",
                   [](uint32_t a, uint32_t b, uint32_t c) { return permuted(a, b, c); });
}

}  // namespace simulator
