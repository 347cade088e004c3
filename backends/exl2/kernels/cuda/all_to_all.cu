// Ends an exchange: column places[r, i] of out is column i of rank r's rows, unless that is -1. x is
// this rank's, and as wide as out. Grid: as `post`.
#include <exchange.cuh>

KERNEL(THREADS) all_to_all(const __grid_constant__ Link link, const uint4* x, int rows, int pieces, uint4* out,
                           const int4* places, int widest) {
  DYNAMIC_SHARED(uint4, ordered);
  const u32 turn = link.await_posts();
  for (int row = blockIdx.x; row < rows; row += LANES) {
    for (int at = threadIdx.x; at < RANKS * widest; at += THREADS) {
      const int4 low = places[2 * at], high = places[2 * at + 1];
      const int to[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      if ((to[0] & to[1] & to[2] & to[3] & to[4] & to[5] & to[6] & to[7]) < 0) continue;
      const int rank = at / widest;
      const uint4 part = __ldcv((rank == link.rank ? x + row * pieces : link.row_of(rank, row, turn)) + at % widest);
#pragma unroll
      for (int i = 0; i < 8; i++)
        if (to[i] >= 0) ((u16*)ordered)[to[i]] = word_of(part, i / 2) >> i % 2 * 16;
    }
    __syncthreads();
    for (int piece = threadIdx.x; piece < pieces; piece += THREADS) out[row * pieces + piece] = ordered[piece];
    __syncthreads();
  }
}
