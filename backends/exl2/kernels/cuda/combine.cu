// Adds up each token's results from its experts, by their shares. Grid: (tokens, width / 512).
#include <common.cuh>

KERNEL(256) combine(const u32* results, int width, int per_token, const float* shares,
                    const int* rows, u32* out) {
  begin_overlap();
  const int token = blockIdx.x, pairs = width / 2;
  const int pair = min(blockIdx.y * blockDim.x + threadIdx.x, pairs - 1);  // spare threads repeat the last
  // Each lane looks up one of a token's choices, of at most 32. The routes are there
  // already: see `begin_overlap_after_input`.
  const int choice = token * per_token + min(threadIdx.x % 32, per_token - 1), own_row = __ldcg(rows + choice);
  const float own_share = __ldcg(shares + choice);
  wait_for_input();
  float first = 0, second = 0;
#pragma unroll 8
  for (int i = 0; i < per_token; i++) {
    const u32 result = results[(size_t)__shfl_sync(WHOLE_WARP, own_row, i) * pairs + pair];
    const float share = __shfl_sync(WHOLE_WARP, own_share, i);
    first += share * first_of(result), second += share * second_of(result);
  }
  out[(size_t)token * pairs + pair] = to_pair(first, second);
}
