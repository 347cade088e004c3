// The last steps of a product, for four neighbouring columns of a token.
#pragma once
#include <common.cuh>

INLINE float4 with_bias(float4 sums, const u16* bias, int column) {
  if (!bias) return sums;
  const uint2 own = __ldg((const uint2*)(bias + column));
  return {sums.x + first_of(own.x), sums.y + second_of(own.x), sums.z + first_of(own.y), sums.w + second_of(own.y)};
}

INLINE void write_quad(void* y, size_t index, float4 v, bool as_floats) {
  if (as_floats) ((float4*)y)[index] = v;
  else ((uint2*)y)[index] = {to_pair(saturate(v.x), saturate(v.y)), to_pair(saturate(v.z), saturate(v.w))};
}
