// Keys and values of HEAD_DIM dimensions and CACHE_BITS bits, laid out as backends/exl2/spec/cache.py
// says. They are read and written in pieces of eight dimensions.
#pragma once
#include <common.cuh>

constexpr bool QUANTISED = CACHE_BITS < 16;
// In a latent cache the keys are the values too: a value is its key's last VALUE_DIM dimensions.
constexpr int VALUE_AT = HEAD_DIM - VALUE_DIM;
constexpr bool LATENT = VALUE_AT > 0;
constexpr int HIGH_AT = HEAD_DIM / 2, SCALES_AT = HEAD_DIM * CACHE_BITS / 8;
constexpr int VECTOR_BYTES = SCALES_AT + (QUANTISED ? HEAD_DIM / 16 : 0);

INLINE size_t vector_offset(int slot, int kv_head) {
  return ((size_t)slot * KV_HEADS + kv_head) * VECTOR_BYTES;
}

// A piece of a vector in FP16. If HEAD_DIM is no multiple of 16, vectors may be aligned to only 8
// bytes, and pieces may reach beyond their end, where they read as zeros.
INLINE uint4 load_halves(const void* vector, int piece) {
  if (HEAD_DIM % 16 == 0) return ((const uint4*)vector)[piece];
  const auto four_at = [&](int i) { return i < HEAD_DIM / 4 ? ((const uint2*)vector)[i] : uint2{}; };
  const uint2 low = four_at(2 * piece), high = four_at(2 * piece + 1);
  return uint4{low.x, low.y, high.x, high.y};
}

// Loading and decoding are separate, so that a kernel can have many loads under way.
INLINE uint4 load_piece(const char* vector, int piece) {
  if (!QUANTISED) return load_halves(vector, piece);
  const u32 high = CACHE_BITS == 8   ? ((const u32*)(vector + HIGH_AT))[piece]
                   : CACHE_BITS == 6 ? ((const u16*)(vector + HIGH_AT))[piece]
                                     : 0;
  return uint4{((const u32*)vector)[piece], high, ((const u16*)(vector + SCALES_AT))[piece / 4]};
}

INLINE uint4 decode_piece(const uint4& piece) {
  if (!QUANTISED) return piece;
  constexpr int HIGH_BITS = QUANTISED ? CACHE_BITS - 4 : 0;
  const u32 high = CACHE_BITS == 6 ? __byte_perm(piece.y, 0, 0x4140) : piece.y;
  u32 pairs[4];
#pragma unroll
  for (int j = 0; j < 4; j++) {
    // As for weights: 1024 + code, less 1024 + 2 ^ (CACHE_BITS - 1).
    u32 placed = and_or(piece.x >> 4 * j, 0xF * BOTH, HALF_1024);
    if (HIGH_BITS) placed = and_or(high >> HIGH_BITS * j << 4, ((1 << HIGH_BITS) - 1 << 4) * BOTH, placed);
    const u32 centred = fma_pair(placed, 0x3C00u * BOTH, (0xE400u | 8 << HIGH_BITS) * BOTH);
    pairs[j] = scale_pair(centred, piece.z, false);
  }
  return uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Four neighbouring lanes hold a group of 32 dimensions. All of a warp's lanes must call it.
INLINE void store_piece(char* vector, int piece, const float (&values)[8], bool wanted) {
  if (!QUANTISED) {
    if (wanted) ((uint4*)vector)[piece] = to_halves(values);
    return;
  }
  constexpr int HIGH_BITS = QUANTISED ? CACHE_BITS - 4 : 0, ZERO = 8 << HIGH_BITS;
  float above = values[0], below = -values[0];
#pragma unroll
  for (int i = 1; i < 8; i++) above = fmaxf(above, values[i]), below = fmaxf(below, -values[i]);
  above = row_max(above), below = row_max(below);
  const u16 scale = to_half((above > below ? above : -below) / -ZERO);
  const float inverse = to_float(scale) ? 1 / to_float(scale) : 0;
  u32 low = 0, high = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const u32 code = min(max((int)rintf(values[i] * inverse) + ZERO, 0), 2 * ZERO - 1);
    const int place = i % 2 * 4 + i / 2;
    low |= (code & 15) << 4 * place, high |= code >> 4 << HIGH_BITS * place;
  }
  if (!wanted) return;
  ((u32*)vector)[piece] = low;
  if (CACHE_BITS == 8) ((u32*)(vector + HIGH_AT))[piece] = high;
  if (CACHE_BITS == 6) ((u16*)(vector + HIGH_AT))[piece] = high;
  if (piece % 4 == 0) ((u16*)(vector + SCALES_AT))[piece / 4] = scale;
}
