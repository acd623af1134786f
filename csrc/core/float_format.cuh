// Reads and writes arrays whose FloatFormat is known only at run time.
#pragma once

#include "core/float16.cuh"
#include "core/float_format.h"

namespace meshattn::cuda {

__device__ __forceinline__ float decode_half(uint16_t bits, FloatFormat format) {
  return format == FloatFormat::float16 ? decode_float16(bits) : bit_cast<float>(uint32_t(bits) << 16);
}

// Rounds to nearest, with ties to even.
__device__ __forceinline__ uint16_t encode_half(float value, FloatFormat format) {
  if (format == FloatFormat::float16) return encode_float16(value);
  const uint32_t bits = bit_cast<uint32_t>(value);
  return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__device__ __forceinline__ float load_element(const void* data, int64_t index, FloatFormat format) {
  if (format == FloatFormat::full_precision) return static_cast<const float*>(data)[index];
  return decode_half(static_cast<const uint16_t*>(data)[index], format);
}

__device__ __forceinline__ void store_element(void* data, int64_t index, FloatFormat format, float value) {
  if (format == FloatFormat::full_precision) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = encode_half(value, format);
  }
}

// Stores four elements with one instruction. `index` must be a multiple of 4.
__device__ __forceinline__ void store_four_elements(void* data, int64_t index, FloatFormat format,
                                                    const float* values) {
  if (format == FloatFormat::full_precision) {
    // nvcc splits a plain assignment into four stores.
    __stwb(reinterpret_cast<float4*>(static_cast<float*>(data) + index),
           float4{values[0], values[1], values[2], values[3]});
    return;
  }
  uint64_t bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) bits |= uint64_t(encode_half(values[i], format)) << 16 * i;
  *reinterpret_cast<uint64_t*>(static_cast<uint16_t*>(data) + index) = bits;
}

}  // namespace meshattn::cuda
