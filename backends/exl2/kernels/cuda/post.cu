// Begins an exchange: writes this rank's rows to the board. Grid: up to LANES.
#include <exchange.cuh>

KERNEL(THREADS) post(const __grid_constant__ Link link, const uint4* x, int rows, int pieces) {
  begin_overlap();
  wait_for_input();
  const u32 turn = link.turns[blockIdx.x];
  for (int row = blockIdx.x; row < rows; row += LANES)
    for (int piece = threadIdx.x; piece < pieces; piece += THREADS)
      link.row_of(link.rank, row, turn)[piece] = x[row * pieces + piece];
  __syncthreads();
  if (threadIdx.x == 0) store_release(link.flag_of(link.rank), turn + 1);
}
