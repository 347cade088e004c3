// Finishes attend_chunk's rows in place: undoes a quantised cache's rotation if `rotated`, and
// moves column i to column places[i] unless that is null. One block a row; those before
// `*first_row` are attend_rows', and finished already.
#include <common.cuh>

KERNEL(256) place(uint4* x, const int* first_row, const int* places, int width, int rotated) {
  begin_overlap();
  wait_for_input();
  if (blockIdx.x < *first_row) return;
  DYNAMIC_SHARED(uint4, ordered);
  const int pieces = width / 8;
  uint4* row = x + (size_t)blockIdx.x * pieces;
  // Whole warps stay in the loop, since the rotation shuffles.
  for (int piece = threadIdx.x; piece < (pieces + 31) / 32 * 32; piece += blockDim.x) {
    float values[8];
    to_floats(values, row[min(piece, pieces - 1)]);
    if (rotated) hadamard(values);
    if (piece >= pieces) continue;
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const int first = piece * 8 + i;
      const int4 to = places ? *(const int4*)(places + first) : int4{first, first + 1, first + 2, first + 3};
      u16* halves = (u16*)ordered;
      halves[to.x] = to_half(values[i]), halves[to.y] = to_half(values[i + 1]);
      halves[to.z] = to_half(values[i + 2]), halves[to.w] = to_half(values[i + 3]);
    }
  }
  __syncthreads();
  for (int piece = threadIdx.x; piece < pieces; piece += blockDim.x) row[piece] = ordered[piece];
}
