// The loads, stores and arithmetic of a step on one channel, or on eight channels of bfloat16 rows.
#pragma once

#include "core/numerics.h"
#include "grouped_mlp/grouped_mlp.h"

namespace meshattn::grouped_mlp {

// Returns the nearest bfloat16, ties to even, in the upper 16 bits.
MESHATTN_INLINE uint32_t round_to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u : 0x7fc00000u;
}

template <class T>
struct OneLane {
  using V = T;
  static MESHATTN_INLINE V load(const T* source) { return *source; }
  static MESHATTN_INLINE V load(const BFloat16Bits* source) {
    return bit_cast<float>(uint32_t(*source) << 16);
  }
  static MESHATTN_INLINE void store(T* destination, V value) { *destination = value; }
  static MESHATTN_INLINE void store(BFloat16Bits* destination, V value) {
    *destination = BFloat16Bits(round_to_bfloat16(float(value)) >> 16);
  }
  static MESHATTN_INLINE V splat(T value) { return value; }
  static MESHATTN_INLINE V if_at_most(V a, V b, V then, V otherwise) { return a <= b ? then : otherwise; }
};

// Every address must be aligned to 16 bytes.
struct alignas(16) EightLanes {
  using V = EightLanes;
  static constexpr int kCount = 8;
  float values[kCount];

  struct alignas(16) Packed {
    uint32_t pairs[kCount / 2];
  };

  template <class Function>
  static MESHATTN_INLINE V generate(Function function) {
    V result;
    MESHATTN_UNROLL
    for (int i = 0; i < kCount; ++i) result.values[i] = function(i);
    return result;
  }

  static MESHATTN_INLINE V load(const float* source) { return *reinterpret_cast<const V*>(source); }
  static MESHATTN_INLINE V load(const BFloat16Bits* source) {
    const Packed packed = *reinterpret_cast<const Packed*>(source);
    return generate([&](int i) {
      return bit_cast<float>(i % 2 ? packed.pairs[i / 2] & 0xffff0000u : packed.pairs[i / 2] << 16);
    });
  }
  static MESHATTN_INLINE void store(float* destination, const V& value) {
    *reinterpret_cast<V*>(destination) = value;
  }
  static MESHATTN_INLINE void store(BFloat16Bits* destination, const V& value) {
    Packed packed;
    MESHATTN_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      packed.pairs[i / 2] = round_to_bfloat16(value.values[i]) >> 16 | round_to_bfloat16(value.values[i + 1]);
    }
    *reinterpret_cast<Packed*>(destination) = packed;
  }
  static MESHATTN_INLINE V splat(float value) {
    return generate([&](int) { return value; });
  }
  static MESHATTN_INLINE V if_at_most(const V& a, const V& b, const V& then, const V& otherwise) {
    return generate([&](int i) { return a.values[i] <= b.values[i] ? then.values[i] : otherwise.values[i]; });
  }
  friend MESHATTN_INLINE V operator+(const V& a, const V& b) {
    return generate([&](int i) { return a.values[i] + b.values[i]; });
  }
  friend MESHATTN_INLINE V operator-(const V& a, const V& b) {
    return generate([&](int i) { return a.values[i] - b.values[i]; });
  }
  friend MESHATTN_INLINE V operator*(const V& a, const V& b) {
    return generate([&](int i) { return a.values[i] * b.values[i]; });
  }
  friend MESHATTN_INLINE V multiply_add(const V& a, const V& b, const V& c) {
    return generate([&](int i) { return meshattn::multiply_add(a.values[i], b.values[i], c.values[i]); });
  }
};

}  // namespace meshattn::grouped_mlp
