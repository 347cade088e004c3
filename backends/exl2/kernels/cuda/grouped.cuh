// The other formats' scales in the layout of packed.cuh: weight = (level - zero) * scale.
//
// A slab ends in SETS sets, each for 4 / SETS of its units. For each lane / 4 and its four columns,
// a set holds 8 uint2 of FP16 scales and then, for INTEGERS, 8 words with a byte for each zero.
// For FP8 the scales are 256 times too large. For a TABLE the header holds its 16 halves.
#pragma once
#include <packed.cuh>

// A lane's share of a slab.
template <int BITS>
struct Slab {
  Codes<BITS> weights;
  uint2 all_scales[SETS];
  u32 zeros[SETS], entry;

  INLINE Slab(const char* strip, u32 offset, u32, u32 lane) : weights(strip + offset, lane) {
#pragma unroll
    for (int i = 0; i < SETS; i++) {
      const char* set = strip + offset + BITS * 512 + i * SET_BYTES;
      all_scales[i] = load_cached((const uint2*)set + lane / 4);
      if (LEVELS == INTEGERS) zeros[i] = load_cached((const u32*)(set + 64) + lane / 4);
    }
    if (LEVELS == TABLE) entry = load_cached((const u16*)strip + lane % 16);
  }

  INLINE u32 scales(int unit, int tile) const {
    return tile ? all_scales[unit * SETS / 4].y : all_scales[unit * SETS / 4].x;
  }

  INLINE u32 levels(int j, int unit, int quarter) const {
    const u32 word = weights.words[j * BITS / 16];
    const int at = j * BITS % 16;
    if (LEVELS == FP8) {  // its exponent in FP16's place, which divides it by 256
      const u32 high = word << (8 - at % 16);
      return and_or(high >> 1, 0x3F80 * BOTH, high & 0x8000 * BOTH);
    }
    if (LEVELS == TABLE)  // a shuffle ignores all but five bits, and lanes 16 apart are alike
      return __byte_perm(__shfl_sync(WHOLE_WARP, entry, word >> at),
                         __shfl_sync(WHOLE_WARP, entry, word >> (at + 16)), 0x5410);
    int left;
    const u32 placed = weights.placed(j, HALF_1024, left);
    // From 1024 + zero to -(1024 / 2 ^ left + zero). The compiler keeps these for the whole set.
    const u32 zero = __byte_perm(zeros[unit * SETS / 4], 0x64, 0x4040 + quarter * 0x101);
    const u32 rest = left ? (0x6400 - (2048 >> left)) * BOTH : 0;
    return fma_pair(placed, power_of_two(-left), fma_pair(zero, 0xBC00u * BOTH, rest));
  }

  INLINE void decode(u32 (&a)[4], int unit, int tile, int step, u32 column_scales) const {
#pragma unroll
    for (int r = 0; r < 4; r++) {
      const u32 pair = levels(16 * unit + 8 * tile + 4 * step + r, unit, 2 * tile + r % 2);
      a[r] = scale_pair(pair, column_scales, r % 2);
    }
  }
};
