// y = x @ W + bias in float32, for a router's few FP16 columns. cuBLAS orders its sums by the batch,
// so others' traffic could change a token's experts. Here a token always gets the same bits.
//
// A block takes 32 tokens and 16 columns. Its warps take units of 32 rows in turn.
// Grid: (tokens / 32, columns / 16).
#include <common.cuh>

constexpr int WARPS = 16, TOKEN_TILES = 4;
constexpr int AT_ONCE = 6;  // of a warp's units. The first so many arrive while it waits for its input

// `weights` is [columns, rows], and `pieces` is rows / 8.
KERNEL(WARPS * 32) multiply_dense(const uint4* x, const uint4* weights, const float* bias, float* y,
                                  int tokens, int pieces, int columns) {
  begin_overlap();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_token = blockIdx.x * TOKEN_TILES * 8, first_column = blockIdx.y * 16;
  const auto column = [&](int i) { return weights + (size_t)min(first_column + i, columns - 1) * pieces; };
  if (blockIdx.x == 0) warp_prefetch(column(warp), pieces * 16);

  float sums[TOKEN_TILES][4] = {};
  for (int first = 0; first < pieces; first += AT_ONCE * WARPS * 4) {
    const auto piece_at = [&](int i) { return first + (i * WARPS + warp) * 4 + lane % 4; };
    uint4 upper[AT_ONCE], lower[AT_ONCE], b[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      upper[i] = piece_at(i) < pieces ? load_once(column(lane / 4) + piece_at(i)) : uint4{};
      lower[i] = piece_at(i) < pieces ? load_once(column(lane / 4 + 8) + piece_at(i)) : uint4{};
    }
    wait_for_input();
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++) {
      if (first_token + t * 8 >= tokens) break;
      const uint4* own = x + (size_t)min(first_token + t * 8 + lane / 4, tokens - 1) * pieces;
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) b[i] = piece_at(i) < pieces ? own[piece_at(i)] : uint4{};
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        mma(sums[t], {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, b[i].x, b[i].y);
        mma(sums[t], {upper[i].z, lower[i].z, upper[i].w, lower[i].w}, b[i].z, b[i].w);
      }
    }
  }

  __shared__ float partial[WARPS][TOKEN_TILES * 8][16];
#pragma unroll
  for (int i = 0; i < 4 * TOKEN_TILES; i++)
    partial[warp][i / 4 * 8 + lane % 4 * 2 + i % 2][i / 2 % 2 * 8 + lane / 4] = sums[i / 4][i % 4];
  __syncthreads();
  const int token = threadIdx.x / 16, own = threadIdx.x % 16;
  if (first_token + token >= tokens || first_column + own >= columns) return;
  float sum = bias ? bias[first_column + own] : 0.f;
#pragma unroll
  for (int w = 0; w < WARPS; w++) sum += partial[w][token][own];
  y[(size_t)(first_token + token) * columns + first_column + own] = sum;
}
