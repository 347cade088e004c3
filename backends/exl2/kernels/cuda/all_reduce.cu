// Ends an exchange: out = the sum of every rank's rows, of which x is this one's. Grid: as `post`.
#include <exchange.cuh>

KERNEL(THREADS) all_reduce(const __grid_constant__ Link link, const uint4* x, int rows, int pieces, uint4* out) {
  const u32 turn = link.await_posts();
  for (int row = blockIdx.x; row < rows; row += LANES)
    for (int piece = threadIdx.x; piece < pieces; piece += THREADS) {
      uint4 parts[RANKS];
#pragma unroll
      for (int rank = 0; rank < RANKS; rank++)
        parts[rank] = __ldcv((rank == link.rank ? x + row * pieces : link.row_of(rank, row, turn)) + piece);
      float sums[8] = {}, values[8];
#pragma unroll
      for (int rank = 0; rank < RANKS; rank++) {
        to_floats(values, parts[rank]);
#pragma unroll
        for (int i = 0; i < 8; i++) sums[i] += saturate(values[i]);  // cuBLAS lets an outlier overflow
      }
#pragma unroll
      for (int i = 0; i < 8; i++) sums[i] = saturate(sums[i]);
      out[row * pieces + piece] = to_halves(sums);
    }
}
