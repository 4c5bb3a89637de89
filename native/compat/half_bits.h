// Branch-free conversions between a float and the bits of a half. The including file must define
// as_type.
#pragma once

// Rounds to nearest even. For a subnormal result, adding 0.5 makes the processor do the shift and
// the rounding.
JAXMPS_INLINE ushort half_bits(float value) {
  const uint sign = as_type<uint>(value) >> 16 & 0x8000;
  const int magnitude = as_type<int>(value) & 0x7fffffff;
  const uint subnormal = as_type<uint>(as_type<float>(magnitude) + 0.5f) - 0x3f000000;
  const uint normal = (magnitude - 0x38000000u + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint finite = magnitude < 0x38800000 ? subnormal : normal;
  const uint overflow = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  return ushort(sign | (magnitude >= 0x47800000 ? overflow : finite));
}

JAXMPS_INLINE float half_value(ushort bits) {
  const int magnitude = bits & 0x7fff;
  const uint subnormal = as_type<uint>(float(magnitude) * 0x1p-24f);
  const uint normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
  return as_type<float>(uint(bits & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : normal));
}
