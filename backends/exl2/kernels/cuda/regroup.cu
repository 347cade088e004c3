// Writes a matrix of codes, scales and zeros in the layout of grouped.cuh.
// Grid: (slabs, strips). Each of a block's four warps writes one unit.
#include <packed.cuh>

// `codes` is [rows, columns], and the other two are [groups, columns].
KERNEL(128) regroup(const __grid_constant__ Packed matrix, const unsigned char* codes,
                    const u16* scales, const unsigned char* zeros, const u16* table,
                    const int* set_groups,  // for each slab's sets; -1 where its units are repeated
                    const int* row_sources, const int* column_sources) {  // null keeps the order
  // No begin_overlap: the next kernel may read these weights before it waits.
  wait_for_input();
  const int slab = blockIdx.x, unit = threadIdx.x / 32, lane = threadIdx.x % 32;
  const size_t columns = matrix.strips * 32;
  char* strip = matrix.data + (size_t)blockIdx.y * matrix.strip_bytes;
  char* out = strip + matrix.header_bytes + slab * slab_bytes(CODE_BITS);
  const auto source_column = [&](int quarter) {
    const int column = blockIdx.y * 32 + quarter * 8 + lane / 4;
    return column_sources ? column_sources[column] : column;
  };
  write_unit(out, CODE_BITS, unit, lane, [&](int row, int quarter) -> u32 {
    row += first_row(slab, matrix.rows) + unit * 32;
    return codes[(row_sources ? row_sources[row] : row) * columns + source_column(quarter)];
  });

  if (LEVELS == TABLE && !slab && threadIdx.x < 16) ((u16*)strip)[lane] = table[lane];
  if (unit >= SETS) return;
  char* set = out + CODE_BITS * 512 + unit * SET_BYTES;
  const int group = set_groups[slab * SETS + unit];
  const size_t source = max(group, 0) * columns + source_column(lane % 4);
  ((u16*)set)[lane] = group < 0 ? 0 : scales[source];
  if (LEVELS == INTEGERS) set[64 + lane] = zeros[source];
}
