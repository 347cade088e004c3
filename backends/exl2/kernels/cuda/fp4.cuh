// NVFP4 and MXFP4 in the layout of packed.cuh. The bits of codes and scales lie where a shift and a
// mask make halves of them.
//
// Each half of a word has four codes. Code r has its sign in bit 15 - sign_shift(r), and its three
// other bits from bit 9 - size_shift(r) up. In a half's place, it is 2 ^ 14 times too small.
//
// A slab ends in SETS * 2 uint4: for lane / 4, and with 8 SETS for each half of a unit's rows. They
// have a word for each unit, and in it a byte for each column: bits 7 to 14 of a half that is 128
// times the scale. A strip's header has the part of the matrix's own scale that its gain lacks.
#pragma once
#include <packed.cuh>

__device__ constexpr int sign_shift(int r) { return (4 - r) % 4; }
__device__ constexpr int size_shift(int r) { return 3 * r; }

INLINE int scales_of(int lane) { return lane / 4 + (SETS == 8 ? lane % 4 / 2 * 8 : 0); }

// A lane's share of a slab.
template <int BITS>
struct Slab {
  Codes<4> weights;
  uint4 scale_bytes;
  u16 matrix_scale;

  INLINE Slab(const char* strip, u32 offset, u32, u32 lane) : weights(strip + offset, lane) {
    scale_bytes = load_cached((const uint4*)(strip + offset + 4 * 512) + scales_of(lane));
    matrix_scale = load_cached((const u16*)strip);
  }

  INLINE u32 scales(int unit, int tile) const {
    const u32 word = word_of(scale_bytes, unit);
    return scale_pair((tile ? word >> 1 : word << 7) & 0x7F80 * BOTH, matrix_scale, false);
  }

  INLINE void decode(u32 (&a)[4], int unit, int tile, int step, u32 column_scales) const {
    const u32 word = weights.words[4 * unit + 2 * tile + step];
#pragma unroll
    for (int r = 0; r < 4; r++) {
      const u32 pair = sign_shift(r) == size_shift(r)
                           ? word << size_shift(r) & 0x8E00 * BOTH
                           : and_or(word << sign_shift(r), 0x8000 * BOTH, word << size_shift(r) & 0x0E00 * BOTH);
      a[r] = scale_pair(pair, column_scales, r % 2);
    }
  }
};
