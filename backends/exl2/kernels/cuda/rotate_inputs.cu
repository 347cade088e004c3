// Makes the inputs of MATRICES EXL3 matrices from x: each has scales of its own. In a mixture it
// also does the work of spread.cu. See rotation.cuh.
#include <rotation.cuh>

// `scales` is [experts, MATRICES, padded], and `out` [MATRICES, rows, padded].
KERNEL(256) rotate_inputs(const int* experts, const int* rows, const uint4* x, int pieces,
                          int per_token, const uint4* scales, int padded, uint4* out) {
  experts ? begin_overlap_after_input() : begin_overlap();
  const Row row = own_row(experts, rows);
  const int piece = own_piece(padded);
  uint4 own_scales[MATRICES];
#pragma unroll
  for (int i = 0; i < MATRICES; i++) own_scales[i] = scales[(row.expert * MATRICES + i) * padded + piece];
  wait_for_input();
  const uint4 halves = piece < pieces ? x[(size_t)(blockIdx.x / per_token) * pieces + piece] : uint4{};
#pragma unroll
  for (int i = 0; i < MATRICES; i++) {
    float values[8];
    to_floats(values, halves);
    write_input(values, own_scales[i], out + (i * gridDim.x + row.index) * padded, piece);
  }
}
