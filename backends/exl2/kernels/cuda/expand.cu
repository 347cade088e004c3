// The second half of LoRA: y += shrunk @ expand.T for a tile of rows that share an adapter.
// Grid: (the widest part's columns / COLUMNS, parts, tiles).
#include <adapters.cuh>

// Mirrored by Target in adapters.py.
struct Target { u16* y; int columns, stride; };
struct Targets { Target parts[3]; };

constexpr int THREADS = 256, STRIPS = 2;  // of 32 columns, for each warp
constexpr int COLUMNS = THREADS * STRIPS;
constexpr int PITCH = MOST_RANK + 16;  // halves; spreads the rows over the banks

KERNEL(THREADS) expand(const float* shrunk, const Tile* tiles, const Factors* table,
                       const __grid_constant__ Targets targets) {
  begin_overlap();
  const int parts = gridDim.y, part = blockIdx.y;
  const Target& target = targets.parts[part];
  const Tile& tile = tiles[blockIdx.z];
  const Factors factors = factors_of(tile, table, parts, part);
  const int ranks = factors.rank, first = blockIdx.x * COLUMNS;
  if (!ranks || first >= target.columns) return leave();
  if (const int column = first + threadIdx.x * 32; threadIdx.x < COLUMNS / 32 && column < target.columns)
    prefetch(factors.expand + (size_t)column * ranks, min(32, target.columns - column) * ranks * 2);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, strip = first + threadIdx.x / 32 * 32 * STRIPS;
  const int own_row = tile.rows[threadIdx.x / 16], rows[2] = {tile.rows[g], tile.rows[g + 8]};
  __shared__ uint2 staged[TILE_ROWS * PITCH / 4];
  wait_for_input();

  uint4* outputs[STRIPS][2];  // a lane has eight columns of two rows in each strip
  uint4 before[STRIPS][2];
#pragma unroll
  for (int i = 0; i < 2 * STRIPS; i++) {
    const int row = rows[i % 2], column = strip + i / 2 * 32 + 8 * t;
    const bool real = row >= 0 && column < target.columns;
    outputs[i / 2][i % 2] = real ? (uint4*)(target.y + (size_t)row * target.stride + column) : nullptr;
    if (real) before[i / 2][i % 2] = *outputs[i / 2][i % 2];
  }
  for (int rank = threadIdx.x % 16; rank < ranks; rank += 16) {
    float sum = 0;
#pragma unroll
    for (int split = 0; split < SPLITS; split++)
      if (own_row >= 0) sum += shrunk[shrunk_at(own_row, parts, part) + split * MOST_RANK + rank];
    ((u16*)staged)[threadIdx.x / 16 * PITCH + rank] = to_half(saturate(sum));
  }
  __syncthreads();

  float sums[STRIPS][4][4] = {};
  for (int rank = 4 * t; rank < ranks; rank += 16) {
    const uint2 upper = staged[(g * PITCH + rank) / 4], lower = staged[((g + 8) * PITCH + rank) / 4];
    uint2 weights[4 * STRIPS];
#pragma unroll
    for (int i = 0; i < 4 * STRIPS; i++) {
      const int column = min(strip + i / 4 * 32 + g / 2 * 8 + i % 4 * 2 + g % 2, target.columns - 1);
      weights[i] = __ldg((const uint2*)(factors.expand + (size_t)column * ranks + rank));
    }
#pragma unroll
    for (int i = 0; i < 4 * STRIPS; i++)
      mma(sums[i / 4][i % 4], {upper.x, lower.x, upper.y, lower.y}, weights[i].x, weights[i].y);
  }
#pragma unroll
  for (int i = 0; i < 2 * STRIPS; i++) {
    if (!outputs[i / 2][i % 2]) continue;
    float values[8];
    to_floats(values, before[i / 2][i % 2]);
#pragma unroll
    for (int j = 0; j < 8; j++) values[j] = saturate(values[j] + sums[i / 2][j / 2][i % 2 * 2 + j % 2]);
    *outputs[i / 2][i % 2] = to_halves(values);
  }
}
