// EXL2's scales in the layout of packed.cuh. A strip's header holds the largest scale of each unit.
// A slab ends in 8 uint2: for lane / 4, the 4-bit scale codes of its four columns in each unit.
//
// Where the width falls inside a slab, the narrower units are widened, which loses nothing.
//
// A code is read as the subnormal code * 2 ^ -24, so that one fma both centres and scales it. To
// make up for that, the header's scales are 2 ^ 24 / gain times too large, with the matrix's largest
// just below 2 ^ 15. A weight is then rounded as in FP16, but never finer than 2 ^ -15 of that scale.
#pragma once
#include <packed.cuh>

// A lane's share of a slab.
template <int BITS>
struct Slab {
  Codes<BITS> weights;
  uint2 codes, largest_scales;

  INLINE Slab(const char* strip, u32 offset, u32 slab, u32 lane) : weights(strip + offset, lane) {
    codes = load_cached((const uint2*)(strip + offset + BITS * 512) + lane / 4);
    largest_scales = load_cached((const uint2*)strip + slab);
  }

  // The scales of the lane's two columns in a tile: ((code + 1) / 16) ^ 2 * the unit's largest.
  INLINE u32 scales(int unit, int tile) const {
    const u32 word = unit < 2 ? codes.x : codes.y;
    const u32 placed = and_or(unit % 2 ? word >> 8 : word, 0xF * BOTH << 4 * tile, HALF_1024);
    // (1024 + code) / 16 - 63.9375, or (1024 + 16 * code) / 256 - 3.9375
    const u32 root = tile ? fma_pair(placed, 0x1C00u * BOTH, 0xC3E0u * BOTH)
                          : fma_pair(placed, 0x2C00u * BOTH, 0xD3FEu * BOTH);
    const u32 largest = unit < 2 ? largest_scales.x : largest_scales.y;
    return scale_pair(fma_pair(root, root, 0), largest, unit % 2);
  }

  INLINE void decode(u32 (&a)[4], int unit, int tile, int step, u32 column_scales) const {
#pragma unroll
    for (int r = 0; r < 4; r++) {
      int left;
      const u32 placed = weights.placed(16 * unit + 8 * tile + 4 * step + r, 0, left);
      // The compiler keeps these two for the whole tile.
      const u32 factors = left ? fma_pair(column_scales, power_of_two(-left), 0) : column_scales;
      const u32 offsets = fma_pair(column_scales, (0x8000 | 1 << (BITS - 1)) * BOTH, 0);
      a[r] = fma_pair(placed, twice(factors, r % 2), twice(offsets, r % 2));
    }
  }
};
