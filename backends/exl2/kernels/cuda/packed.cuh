// The layout in which weights live on the card: the order in which tensor cores use them.
//
// A matrix is a run of strips, each 32 columns wide. A strip holds a header, and then its slabs.
// A slab is four units (of 32 rows) of one width:
//
//   bits x 32 uint4   a lane's 128 weights, as 64 pairs packed into the halves of 4 * bits words
//   SCALE_BYTES       as exl2.cuh, grouped.cuh or fp4.cuh describes them, with the header
//
// With g = lane / 4 and t = lane % 4, pair 16 * unit + 8 * tile + 4 * step + r is register r of an
// mma's A operand: column 16 * tile + 8 * (r % 2) + g, rows 8 * t + 4 * step + 2 * (r / 2) + {0, 1}.
//
// A unit's 16 pairs fill `bits` words. Each half holds as many whole codes as fit, and the bits left
// over, word after word, make the last pairs. FP4 orders the bits in each half otherwise.
//
// If the rows are no multiple of 128, the last slab reaches back, and scales the repeated units by
// zero.
//
// CODE_BITS is 0 for EXL2, whose widths vary. Otherwise SETS and LEVELS apply: see grouped.cuh.
// PAIR_BITS is 0 but for EXL3, whose slabs are those of exl3.cuh, and all count as 8 bits wide.
#pragma once
#include <common.cuh>

enum Levels { INTEGERS, FP8, TABLE, FP4 };  // as in backends/exl2/formats/grouped.py

constexpr int SLAB_ROWS = 128;
constexpr int SET_BYTES = LEVELS == INTEGERS ? 96 : LEVELS == FP4 ? 32 : 64;
constexpr int SCALE_BYTES = CODE_BITS ? SETS * SET_BYTES : 64;

// Mirrored by Packed in packing.py.
struct Packed {
  char* data;
  int strip_bytes;
  int header_bytes;
  int strips;
  int rows;
  int ends[6];  // the slabs at which widths 8, 6, 5, 4, 3 and 2 end
  float gain;   // a power of two: the weights are this times what `Slab::decode` gives
};

__device__ constexpr int width_of(int segment) { return segment ? 7 - segment : 8; }
__device__ constexpr int slab_bytes(int bits) { return PAIR_BITS ? PAIR_BITS * 256 : bits * 512 + SCALE_BYTES; }
__device__ constexpr bool occurs(int bits) { return !CODE_BITS || bits == CODE_BITS; }

INLINE int first_row(int slab, int rows) { return min(slab * SLAB_ROWS, rows - SLAB_ROWS); }

// The column of its strip that a lane has in row g + 8 * (quarter % 2) of tile quarter / 2.
INLINE int column_of(int quarter, int g) {
  return PAIR_BITS ? g / 4 * 16 + quarter % 2 * 8 + g % 4 * 2 + quarter / 2 : quarter * 8 + g;
}

// The width of a slab, and where in its strip it starts.
INLINE int find_slab(const Packed& matrix, int slab, int& offset) {
  int begin = 0, bits = 0;
  offset = matrix.header_bytes;
#pragma unroll
  for (int segment = 0; segment < 6; segment++) {
    const int end = matrix.ends[segment];
    offset += max(min(slab, end) - begin, 0) * slab_bytes(width_of(segment));
    if (slab >= begin) bits = width_of(segment);
    begin = end;
  }
  return bits;
}

// Writes a lane's share of a unit. `code` takes a row of the unit and a quarter of the strip.
template <typename Code>
INLINE void write_unit(char* slab, int bits, int unit, int lane, Code code) {
  const int per_word = 16 / bits, whole = per_word * bits, spare = 16 - whole;
  u32 packed[8] = {};
  for (int i = 0; i < 32; i++) {
    const int pair = i / 2, tile = pair / 8, step = pair / 4 % 2, r = pair % 4;
    const u32 value = code(lane % 4 * 8 + step * 4 + r / 2 * 2 + i % 2, tile * 2 + r % 2);
    if (pair < whole) packed[pair / per_word] |= value << (pair % per_word * bits + i % 2 * 16);
    for (int bit = 0; pair >= whole && bit < bits; bit++) {
      const int at = (pair - whole) * bits + bit;
      packed[at / spare] |= (value >> bit & 1) << (whole + at % spare + i % 2 * 16);
    }
  }
  for (int i = 0; i < bits; i++) {
    const int word = unit * bits + i;
    ((u32*)slab)[(word / 4 * 32 + lane) * 4 + word % 4] = packed[i];
  }
}

// A kernel that defines STAGED has copied its strips' headers and slabs to shared memory.
#ifdef STAGED
INLINE uint4 load_codes(const uint4* address) { return *address; }
template <typename T> INLINE T load_cached(const T* address) { return *address; }
#else
INLINE uint4 load_codes(const uint4* address) { return load_once(address); }
template <typename T> INLINE T load_cached(const T* address) { return __ldg(address); }
#endif

// A lane's share of a slab's weights.
template <int BITS>
struct Codes {
  u32 words[4 * BITS];

  INLINE Codes(const char* slab, u32 lane) {
#pragma unroll
    for (int i = 0; i < BITS; i++) {
      const uint4 v = load_codes((const uint4*)slab + i * 32 + lane);
      words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
    }
  }

  // Pair j, times 2 ^ left, in the mantissas of `base`. There its bits need no conversion.
  INLINE u32 placed(int j, u32 base, int& left) const {
    constexpr int PER_WORD = 16 / BITS, WHOLE = PER_WORD * BITS, SPARE = 16 - WHOLE;
    constexpr int SPAN = BITS == 2 ? 8 : 10 / BITS * BITS;  // the bits that share a shift
    const u32* unit = words + j / 16 * BITS;
    j %= 16;
    if (j < WHOLE) {
      const int at = j % PER_WORD * BITS;
      left = at % SPAN;
      return and_or(unit[j / PER_WORD] >> (at - left), ((1u << BITS) - 1 << left) * BOTH, base);
    }
    left = 0;
#pragma unroll
    for (int word = 0; word < BITS; word++) {
      const int start = word * SPARE - (j - WHOLE) * BITS;  // where in the code its spare bits land
      const int low = max(start, 0), high = min(start + SPARE, BITS);
      if (low < high) base = and_or(unit[word] >> (WHOLE - start), ((1u << high) - (1u << low)) * BOTH, base);
    }
    return base;
  }
};

__device__ constexpr u32 power_of_two(int exponent) { return ((15 + exponent) << 10) * BOTH; }
