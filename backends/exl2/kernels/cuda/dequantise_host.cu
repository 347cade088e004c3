// Decodes a matrix in the layout of cpu/layout.py to FP16 [rows, columns], with its bias as one more
// row. The rows come in the order of the inputs. A trellis stays rotated, and without its scales.
// Grid: (columns / 128, units). A thread decodes one column of one unit, which has ROWS rows.
#include <common.cuh>

// Both as in layout.py.
enum Kind { CENTRED, OFFSET, TABLE, FP8, HALF, BFLOAT, TRELLIS };
struct Header { int units, strip_bytes, columns, unit_table, order, gains, bias, input_scales, strips; };

constexpr int STRIP_COLUMNS = 16, LINE = 64;
typedef unsigned char u8;

INLINE int integer_at(const u8* codes, int width, int row, int lane) {
  int code = 0, lowest = 0;
#pragma unroll
  for (int size = 8; size; size /= 2) {
    if (!(width & size)) continue;
    const int bit = row / 4 * size;
    code |= (codes[bit / 8 * LINE + lane * 4 + row % 4] >> bit % 8 & (1 << size) - 1) << lowest;
    codes += ROWS * size * STRIP_COLUMNS / 8, lowest += size;
  }
  return code;
}

// The 16 bits of the tile's ring that end with this weight's own.
INLINE int state_at(const u16* tile, int half_bits, int row, int lane) {
  const int weight = lane % 8 * 32 + row % 8 / 2 * 8 + lane / 8 * 4 + row / 8 * 2 + row % 2;
  const int end = (weight + 1) * half_bits / 2, pieces = 8 * half_bits;
  const auto piece = [&](int i) { return (u32)tile[i % half_bits * 8 + i % pieces / half_bits]; };
  return (piece(end / 16 + pieces - 1) << 16 | piece(end / 16)) >> 16 - end % 16 & 0xFFFF;
}

// `values` are the entries of a table, or those of a trellis's states.
INLINE float weight_at(const u8* codes, int width, int row, int lane, int zero, const u16* values) {
  const int at = row * STRIP_COLUMNS + lane;
  if (KIND == TRELLIS) return to_float(values[state_at((const u16*)codes, width, row, lane)]);
  if (KIND == HALF) return to_float(((const u16*)codes)[at]);
  if (KIND == BFLOAT) return __int_as_float((u32)((const u16*)codes)[at] << 16);
  if (KIND == FP8) return to_float((signed char)codes[at] * 128 & 0xBF80);  // as in cpu/units.py
  const int code = integer_at(codes, width, row, lane);
  return KIND == TABLE ? to_float(values[code]) : code - zero;
}

KERNEL(128) dequantise_host(const u8* matrix, const u16* values, int columns, u16* out) {
  begin_overlap();
  wait_for_input();
  const int column = blockIdx.x * blockDim.x + threadIdx.x, lane = column % STRIP_COLUMNS;
  if (column >= columns) return;
  const Header header = *(const Header*)matrix;
  const int unit = blockIdx.y, *order = (const int*)(matrix + header.order);
  const int *fields = (const int*)(matrix + header.unit_table) + 3 * unit, width = fields[0];
  const u8* strip = matrix + header.strips + (size_t)(column / STRIP_COLUMNS) * header.strip_bytes;
  const u16* group = (const u16*)(strip + fields[1]);
  const int zero = KIND == CENTRED ? 1 << width - 1 : KIND == OFFSET ? (short)group[STRIP_COLUMNS + lane] : 0;
  const float gain = ((const float*)(matrix + header.gains))[column];
  const float scale = KIND <= FP8 ? to_float(group[lane]) * gain : 1;
  out += column;
  if (unit == 0) out[(size_t)header.units * ROWS * columns] = to_half(((const float*)(matrix + header.bias))[column]);
  for (int row = 0; row < ROWS; row++) {
    const int input = KIND == TRELLIS ? unit * ROWS + row : order[unit * ROWS + row];
    if (input >= 0) out[(size_t)input * columns] = to_half(weight_at(strip + fields[2], width, row, lane, zero, values) * scale);
  }
}
