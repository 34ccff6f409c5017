// AArch64 NEON forms of the operations in portable.h.
#pragma once

#include <arm_neon.h>

#include "simd/types.h"

namespace fasterattn {
namespace {

#if defined(FASTERATTN_FLOAT64)

FASTERATTN_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f64(c, a, b); }

#else

FASTERATTN_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
FASTERATTN_INLINE Vec larger(Vec a, Vec b) { return vmaxq_f32(a, b); }

FASTERATTN_INLINE LaneBits not_below(Vec a, Vec b) {
  return vaddvq_u32(vbicq_u32(uint32x4_t{1, 2, 4, 8}, vcltq_f32(a, b)));
}

FASTERATTN_INLINE Vec from_float16(Halves halves) {
  return vcvt_f32_f16(bit_cast<float16x4_t>(halves));
}

FASTERATTN_INLINE Halves to_float16(Vec values) { return bit_cast<Halves>(vcvt_f16_f32(values)); }

#endif

}  // namespace
}  // namespace fasterattn
