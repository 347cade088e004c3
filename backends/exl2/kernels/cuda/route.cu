// Chooses PER_TOKEN of EXPERT_COUNT experts for each token, and sorts those choices by expert.
// One block. Choice i is token i / PER_TOKEN's, and gets row rows[i] of the experts' input.
//
// Atomics order the rows within an expert. No result depends on that: a row's product is the same
// in any place.
#include <common.cuh>

constexpr int HELD = (EXPERT_COUNT + 31) / 32;  // experts a lane

INLINE void choose(const float* logits, bool renormalised, int* experts, float* shares) {
  const int lane = threadIdx.x % 32;
  constexpr float TAKEN = 2 * NO_SCORE;
  float own[HELD], top = 0, chosen_sum = 0, share = 0;
#pragma unroll
  for (int i = 0; i < HELD; i++)  // even NaN logits must give real experts
    own[i] = i * 32 + lane < EXPERT_COUNT ? fmaxf(logits[i * 32 + lane], NO_SCORE) : TAKEN;
  for (int choice = 0; choice < PER_TOKEN; choice++) {
    float best = TAKEN;
    int expert = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (own[i] > best) best = own[i], expert = i * 32 + lane;
#pragma unroll
    for (int distance = 16; distance; distance /= 2) {
      const float other = __shfl_xor_sync(WHOLE_WARP, best, distance);
      const int its = __shfl_xor_sync(WHOLE_WARP, expert, distance);
      if (other > best || (other == best && its < expert)) best = other, expert = its;
    }
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (i * 32 + lane == expert) own[i] = TAKEN;
    if (!choice) top = best;
    chosen_sum += expf(best - top);
    if (lane == choice) share = expf(best - top), experts[choice] = expert;
  }
  float rest = 0;
#pragma unroll
  for (int i = 0; i < HELD; i++) rest += renormalised ? 0 : expf(own[i] - top);
  rest = warp_sum(rest);
  if (lane < PER_TOKEN) shares[lane] = share / (chosen_sum + rest);
}

KERNEL(1024) route(const float* logits, int logit_stride, int tokens, int renormalised, int* experts,
                   float* shares, int* rows, ExpertTile* tiles, int tile_count, int tile_rows) {
  begin_overlap();
  __shared__ int counts[EXPERT_COUNT], starts[EXPERT_COUNT];
  for (int i = threadIdx.x; i < EXPERT_COUNT; i += blockDim.x) counts[i] = 0;
  wait_for_input();
  for (int i = threadIdx.x; i < tile_count; i += blockDim.x) tiles[i] = {};
  for (int token = threadIdx.x / 32; token < tokens; token += blockDim.x / 32)
    choose(logits + (size_t)token * logit_stride, renormalised, experts + token * PER_TOKEN,
           shares + token * PER_TOKEN);
  __syncthreads();
  for (int i = threadIdx.x; i < tokens * PER_TOKEN; i += blockDim.x) rows[i] = atomicAdd(&counts[experts[i]], 1);
  __syncthreads();
  for (int expert = threadIdx.x; expert < EXPERT_COUNT; expert += blockDim.x) {
    int start = 0, tile = 0;
    for (int before = 0; before < expert; before++)
      start += counts[before], tile += (counts[before] + tile_rows - 1) / tile_rows;
    starts[expert] = start;
    const int end = start + counts[expert];
    for (; start < end; start += tile_rows) tiles[tile++] = {expert, start, min(start + tile_rows, end)};
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tokens * PER_TOKEN; i += blockDim.x) rows[i] += starts[experts[i]];
}
