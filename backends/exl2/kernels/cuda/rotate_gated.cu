// The middle of an MLP in EXL3: finishes the products with gate and up, and makes down's input from
// activation(gate) * up. See rotation.cuh.
#include <rotation.cuh>

// `scales` is down's, [experts, padded], and `out` [rows, padded].
// With the number of blocks named, the compiler spends registers on loading gate and up together.
KERNEL(256, 4)
rotate_gated(const int* experts, const int* rows, const __grid_constant__ RawProduct product,
             int activation, const uint4* scales, uint4* out) {
  begin_overlap();
  const Row row = own_row(experts, rows);
  const int padded = product.parts[1].start, piece = own_piece(padded);
  const OutputPiece gate(product, product.parts[0], row, piece), up(product, product.parts[1], row, piece);
  const uint4 own_scales = scales[row.expert * padded + piece];
  wait_for_input();
  float gates[8], ups[8];
  gate.read(gates), up.read(ups);
#pragma unroll
  for (int i = 0; i < 8; i++)
    gates[i] = piece < product.parts[0].pieces ? as_if_stored(fused_gated<CLAMPED>(gates[i], ups[i], activation)) : 0;
  write_input(gates, own_scales, out + row.index * padded, piece);
}
