// The first half of LoRA: x @ shrink.T for a tile of rows that share an adapter, as SPLITS partial
// sums over the inputs. Grid: (SPLITS, 2 * parts, tiles); two blocks take the ranks in turn.
#include <adapters.cuh>

constexpr int WARPS = 8, AT_ONCE = 4;

KERNEL(32 * WARPS) shrink(const uint4* x, int pieces, const Tile* tiles, const Factors* table, float* shrunk) {
  begin_overlap();
  const int parts = gridDim.y / 2, part = blockIdx.y / 2, first_rank = blockIdx.y % 2 * 16;
  const Tile& tile = tiles[blockIdx.z];
  const Factors factors = factors_of(tile, table, parts, part);
  // A row has `pieces` pieces of eight inputs, and a warp takes four at a time.
  const int share = (pieces + 4 * SPLITS - 1) / (4 * SPLITS) * 4;
  const int begin = blockIdx.x * share, end = min(begin + share, pieces);
  if (first_rank >= factors.rank) return leave();
  const uint4* weights = (const uint4*)factors.shrink;
  if (threadIdx.x < 16 && begin < end)
    prefetch(weights + (size_t)(first_rank + threadIdx.x) * pieces + begin, (end - begin) * 16);

  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const uint4* inputs[2];
#pragma unroll
  for (int i = 0; i < 2; i++) inputs[i] = x + (size_t)max(tile.rows[g + 8 * i], 0) * pieces;
  const int own_row = tile.rows[threadIdx.x / 16];
  __shared__ float partial[WARPS][TILE_ROWS * 16];
  wait_for_input();

  for (int rank = first_rank; rank < factors.rank; rank += 32) {
    float sums[2][4] = {};
    for (int first = begin + warp * 4; first < end; first += AT_ONCE * WARPS * 4) {
      uint4 a[AT_ONCE][2] = {}, b[AT_ONCE][2] = {};
#pragma unroll
      for (int i = 0; i < 2 * AT_ONCE; i++)
        if (const int piece = first + i / 2 * WARPS * 4 + t; piece < end) {
          a[i / 2][i % 2] = inputs[i % 2][piece];
          b[i / 2][i % 2] = __ldg(weights + (size_t)(rank + i % 2 * 8 + g) * pieces + piece);
        }
#pragma unroll
      for (int i = 0; i < 2 * AT_ONCE; i++) {
        const uint4 &upper = a[i / 2][0], &lower = a[i / 2][1], &w = b[i / 2][i % 2];
        mma(sums[i % 2], {upper.x, lower.x, upper.y, lower.y}, w.x, w.y);
        mma(sums[i % 2], {upper.z, lower.z, upper.w, lower.w}, w.z, w.w);
      }
    }
    if (rank > first_rank) __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; i++) partial[warp][(i / 2 % 2 * 8 + g) * 16 + i / 4 * 8 + 2 * t + i % 2] = sums[i / 4][i % 4];
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) sum += partial[w][threadIdx.x];
    if (own_row >= 0) shrunk[shrunk_at(own_row, parts, part) + blockIdx.x * MOST_RANK + rank + threadIdx.x % 16] = sum;
  }
}
