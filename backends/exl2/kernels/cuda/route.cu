// Chooses PER_TOKEN of EXPERT_COUNT experts for each token, and sorts those choices by expert.
// With SHARED, every token also takes one expert beyond those, by the sigmoid of one more logit.
// Choice i is token i / CHOICES', and gets row rows[i] of the experts' input.
// Grid: (tokens / 32). A warp chooses for one token, and the last block to finish sorts.
//
// The shares are a softmax of the logits. With SIGMOID they are the logits' sigmoids, and the experts
// are chosen by those plus `by_expert`. With OWN_SCALES, `by_expert` scales the shares at the last.
// The experts lie in GROUPS, and only those in a token's best GROUPS_PER_TOKEN are chosen.
//
// Atomics order the rows within an expert. No result depends on that: a row's product is the same
// in any place.
#include <common.cuh>

constexpr int CHOICES = PER_TOKEN + SHARED, ALL_EXPERTS = EXPERT_COUNT + SHARED;
constexpr int HELD = (ALL_EXPERTS + 31) / 32;  // experts a lane
constexpr int GROUP_SIZE = EXPERT_COUNT / GROUPS;

// What the experts are chosen by. Even NaN must give real experts.
INLINE float merit_of(const float* logits, const float* by_expert, int expert) {
  return fmaxf(SIGMOID ? sigmoid(logits[expert]) + by_expert[expert] : logits[expert], NO_SCORE);
}

// Gives lane i the place of group i, when all are ordered by the sum of their two best scores.
INLINE int rank_groups(const float* logits, const float* by_expert) {
  const int group = threadIdx.x % 32 % GROUPS;
  float best = NO_SCORE, second = NO_SCORE;
#pragma unroll 8
  for (int i = 0; i < GROUP_SIZE; i++) {
    const float merit = merit_of(logits, by_expert, group * GROUP_SIZE + i);
    second = fmaxf(second, fminf(best, merit)), best = fmaxf(best, merit);
  }
  // The logarithm of a sum of softmax scores, but for a term that all groups share.
  const float sum = SIGMOID ? best + second : best + log1pf(expf(second - best));
  int rank = 0;
#pragma unroll
  for (int other = 0; other < GROUPS; other++) {
    const float its = __shfl_sync(WHOLE_WARP, sum, other);
    rank += its > sum || (its == sum && other < group);
  }
  return rank;
}

// Turns a float's bits into an integer that compares as the float does, and back again.
INLINE int in_order(int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }

INLINE void choose(const float* logits, const float* by_expert, bool renormalised, float scale,
                   int* experts, float* shares) {
  const int lane = threadIdx.x % 32;
  constexpr float TAKEN = 2 * NO_SCORE;
  const int rank = GROUPS > 1 ? rank_groups(logits, by_expert) : 0;
  float own[HELD], top = 0, chosen_sum = 0, share = 0;
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    const int at = min(i * 32 + lane, EXPERT_COUNT - 1);
    const bool is_open = GROUPS == 1 || __shfl_sync(WHOLE_WARP, rank, at / GROUP_SIZE) < GROUPS_PER_TOKEN;
    const float merit = merit_of(logits, by_expert, at);
    own[i] = i * 32 + lane < EXPERT_COUNT && is_open ? merit : TAKEN;
  }
  for (int choice = 0; choice < PER_TOKEN; choice++) {
    float best = TAKEN;
    int expert = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (own[i] > best) best = own[i], expert = i * 32 + lane;
    const int own_best = in_order(__float_as_int(best)), overall = warp_max(own_best);
    expert = -warp_max(own_best == overall ? -expert : -ALL_EXPERTS);  // of equals, the first
    best = __int_as_float(in_order(overall));
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (i * 32 + lane == expert) own[i] = TAKEN;
    if (!choice) top = best;
    const float weight = SIGMOID ? sigmoid(logits[expert]) : expf(best - top);
    chosen_sum += weight;
    if (lane == choice) share = OWN_SCALES ? weight * by_expert[expert] : weight, experts[choice] = expert;
  }
  float total = renormalised ? chosen_sum + 1e-20f : 1;  // every sigmoid may have underflowed
  if (!SIGMOID && !renormalised) {
    total = 0;
    for (int at = lane; at < EXPERT_COUNT; at += 32) total += expf(merit_of(logits, by_expert, at) - top);
    total = warp_sum(total);
  }
  if (lane < PER_TOKEN) shares[lane] = share / total * scale;
  if (SHARED && lane == PER_TOKEN) shares[lane] = sigmoid(logits[EXPERT_COUNT]), experts[lane] = EXPERT_COUNT;
}

// The sum of `value` over the lanes before this one.
INLINE int sum_before(int value) {
  const int lane = threadIdx.x % 32;
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_sync(WHOLE_WARP, sum, lane - distance);
    if (lane >= distance) sum += other;
  }
  return sum - value;
}

// Finds each expert's first row and first tile. One warp does it, with HELD neighbours in a lane.
INLINE void lay_out(const int* counts, int tile_rows, int* first_rows, int* first_tiles) {
  const int first = threadIdx.x * HELD;
  int rows[HELD + 1] = {}, tiles[HELD + 1] = {};  // before each of the lane's experts
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    const u32 count = first + i < ALL_EXPERTS ? counts[first + i] : 0;
    rows[i + 1] = rows[i] + count, tiles[i + 1] = tiles[i] + (count + tile_rows - 1) / tile_rows;
  }
  const int row = sum_before(rows[HELD]), tile = sum_before(tiles[HELD]);
#pragma unroll
  for (int i = 0; i < HELD; i++)
    if (first + i < ALL_EXPERTS) first_rows[first + i] = row + rows[i], first_tiles[first + i] = tile + tiles[i];
}

// `blocks_done` is zero between launches.
KERNEL(1024) route(const float* logits, int logit_stride, const float* by_expert, int tokens, int renormalised,
                   float scale, int* experts, float* shares, int* rows, ExpertTile* tiles,
                   int tile_count, int tile_rows, int* blocks_done) {
  begin_overlap();
  __shared__ int counts[ALL_EXPERTS], first_rows[ALL_EXPERTS], first_tiles[ALL_EXPERTS], done_before;
  for (int i = threadIdx.x; i < ALL_EXPERTS; i += blockDim.x) counts[i] = 0;
  wait_for_input();
  if (const int token = blockIdx.x * 32 + threadIdx.x / 32; token < tokens)
    choose(logits + (size_t)token * logit_stride, by_expert, renormalised, scale, experts + token * CHOICES,
           shares + token * CHOICES);
  if (gridDim.x > 1) __threadfence();
  __syncthreads();
  if (gridDim.x > 1) {
    if (threadIdx.x == 0) done_before = atomicAdd(blocks_done, 1);
    __syncthreads();
    if (done_before < gridDim.x - 1) return;
    if (threadIdx.x == 0) *blocks_done = 0;
    __threadfence();
  }

  const int choices = tokens * CHOICES;
  for (int i = threadIdx.x; i < tile_count; i += blockDim.x) tiles[i] = {};
  for (int i = threadIdx.x; i < choices; i += blockDim.x) atomicAdd(&counts[__ldcg(experts + i)], 1);
  __syncthreads();
  if (threadIdx.x < 32) lay_out(counts, tile_rows, first_rows, first_tiles);
  __syncthreads();
  for (int expert = threadIdx.x; expert < ALL_EXPERTS; expert += blockDim.x) {
    const int end = first_rows[expert] + counts[expert];
    for (int row = first_rows[expert], tile = first_tiles[expert]; row < end; row += tile_rows)
      tiles[tile++] = {expert, row, min(row + tile_rows, end)};
  }
  __syncthreads();
  for (int i = threadIdx.x; i < choices; i += blockDim.x) rows[i] = atomicAdd(&first_rows[__ldcg(experts + i)], 1);
}
