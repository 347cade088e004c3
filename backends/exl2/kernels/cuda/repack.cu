// Rewrites a matrix from EXL2's stored layout into that of exl2.cuh.
// Grid: (slabs, strips). Each of a block's four warps writes one unit.
#include <packed.cuh>

struct SourceUnit { int first_word, bits, group; };

KERNEL(128) repack(const __grid_constant__ Packed matrix, const u32* words, const u32* codes,
                   const u16* largest_scales, const SourceUnit* units,
                   const int* column_sources) {  // null keeps the columns in order
  // No begin_overlap: the next kernel may read these weights before it waits.
  wait_for_input();
  const int slab = blockIdx.x, unit = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int columns = matrix.strips * 32;
  char* strip = matrix.data + (size_t)blockIdx.y * matrix.strip_bytes;
  int offset;
  const int bits = find_slab(matrix, slab, offset);
  const int first_unit = first_row(slab, matrix.rows) / 32;
  const auto source_column = [&](int quarter) {
    const int column = blockIdx.y * 32 + quarter * 8 + lane / 4;
    return column_sources ? column_sources[column] : column;
  };

  const bool repeated = first_unit + unit < slab * 4;
  const SourceUnit source = units[first_unit + unit];
  write_unit(strip + offset, bits, unit, lane, [&](int row, int quarter) -> u32 {
    if (repeated) return 0;
    const int bit = row * source.bits;
    const u32* word = words + (size_t)(source.first_word + bit / 32) * columns + source_column(quarter);
    u32 value = *word >> bit % 32;
    if (bit % 32 + source.bits > 32) value |= word[columns] << (32 - bit % 32);
    return (value & ((1 << source.bits) - 1)) + (1 << (bits - 1)) - (1 << (source.bits - 1));
  });

  if (lane == 0) ((u16*)strip)[slab * 4 + unit] =
      repeated ? 0 : to_half(to_float(largest_scales[source.group]) * (1 << 24) / matrix.gain);
  if (lane % 4 < 2) {  // a byte: this unit's codes in both tiles, for one half of a pair
    const int half = lane % 4;
    u32 byte = 0;
    for (int tile = 0; tile < 2; tile++) {
      const int column = source_column(tile * 2 + half);
      byte |= (codes[(size_t)source.group * (columns / 8) + column / 8] >> column % 8 * 4 & 15)
              << tile * 4;
    }
    strip[offset + bits * 512 + lane / 4 * 8 + unit / 2 * 4 + half * 2 + unit % 2] = byte;
  }
}
