// EXL3's rotated matrix Q in the layout of packed.cuh. formats/exl3.py describes the format, and
// rotation.cuh what goes on either side of a product.
//
// A slab is 8 by 2 tiles, with PAIR_BITS bits for two weights. A lane has a quarter of the ring of
// two tiles: each 64 weights in PAIR_BITS words, and all 16 rows of four columns. With g = lane / 4
// and t = lane % 4, its arc i is quarter g % 4 of tile [4 * i + t, g / 4]. So the bits are those of
// the file, and only an arc's first states need a word from another lane. In return, a slab has its
// own order of rows (`place_of`) and a strip its own order of columns (`column_of`).
#pragma once
#include <packed.cuh>

enum Codebook { THREE_INST, MCG, MUL1 };  // as in backends/exl2/formats/exl3.py

// A lane's words lie in uint4s, and at a half rate the last two in a uint2.
constexpr int QUADS = PAIR_BITS / 2;

INLINE int word_place(int word, int lane) {
  return word < 4 * QUADS ? (word / 4 * 32 + lane) * 4 + word % 4 : 128 * QUADS + 2 * lane + word % 2;
}

// The values of two states, as a pair.
INLINE u32 values_of(u32 first, u32 second) {
  if (CODEBOOK == MUL1) {  // added to the bits of 1024, a small integer is added to its value
    const auto byte_sum = [](u32 state) { return __dp4a(state * 0x83DCD12Du, 0x01010101u, 0x6400u); };
    return fma_pair(__byte_perm(byte_sum(first), byte_sum(second), 0x5410), 0x1EEE * BOTH, 0xC931 * BOTH);
  }
  const auto half_sum = [](u32 state) {
    const u32 hash = CODEBOOK == MCG ? state * 0xCBAC1FEDu : state * 89226354u + 64248484u;
    const u32 halves = and_xor(hash, 0x8FFF * BOTH, 0x3B60 * BOTH);
    return fma_pair(twice(halves, false), power_of_two(0), twice(halves, true));
  };
  return __byte_perm(half_sum(first), half_sum(second), 0x5410);
}

// A lane's share of a slab.
template <int>
struct Slab {
  u32 words[2 * PAIR_BITS];

  INLINE Slab(const char* strip, u32 offset, u32, u32 lane) {
    const uint4* slab = (const uint4*)(strip + offset);
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
      const uint4 v = load_codes(slab + i * 32 + lane);
      words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
    }
    if constexpr (PAIR_BITS % 2) {
      const uint2 v = load_cached((const uint2*)(slab + QUADS * 32) + lane);
      words[4 * QUADS] = v.x, words[4 * QUADS + 1] = v.y;
    }
  }

  // Q has no scales. What `decode` needs in their place is the word before the unit's arc.
  INLINE u32 scales(int unit, int tile) const {
    const int lane = threadIdx.x % 32, before = (lane & ~12) | (lane - 4 & 12);
    return tile ? 0 : __shfl_sync(WHOLE_WARP, words[(unit / 2 + 1) * PAIR_BITS - 1], before);
  }

  INLINE u32 state(int arc, int weight, u32 before) const {
    const auto word = [&](int i) { return !i ? before : i <= PAIR_BITS ? words[arc * PAIR_BITS + i - 1] : 0; };
    const int start = 16 + (weight + 1) * PAIR_BITS / 2;  // counted from the top of `before`
    // States that are 16 bits apart share this shift.
    const u32 window = __funnelshift_l(word(start / 32 + 1), word(start / 32), start % 16);
    return start % 32 < 16 ? window >> 16 : window & 0xFFFF;
  }

  INLINE void decode(u32 (&a)[4], int unit, int tile, int step, u32 before) const {
#pragma unroll
    for (int r = 0; r < 4; r++) {
      const int weight = 32 * tile + 16 * step + r / 2 * 8 + r % 2 * 4 + unit % 2 * 2;
      a[r] = values_of(state(unit / 2, weight, before), state(unit / 2, weight + 1, before));
    }
  }
};
