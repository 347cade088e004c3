// residual += update_scale * update, and out = the norm of that, in the order that the next matrix
// wants. With UPDATE_NORM the update gets an RMS norm first, and with CENTRED the sum gets a
// LayerNorm; with IDENTITY it gets none. With SCALED the sum is first multiplied by stream_scale.
// One block of THREADS a token, WIDTH columns.
#include <common.cuh>

constexpr int QUADS = WIDTH / 4, TURNS = (QUADS + THREADS - 1) / THREADS;
typedef float Share[TURNS][4];  // a thread's part of a row, with zeros beyond the row's end

INLINE int quad_at(int turn) { return turn * THREADS + threadIdx.x; }

INLINE void load(Share& share, const float* row) {
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    const float4 v = row && quad_at(turn) < QUADS ? ((const float4*)row)[quad_at(turn)] : float4{};
    share[turn][0] = v.x, share[turn][1] = v.y, share[turn][2] = v.z, share[turn][3] = v.w;
  }
}

template <bool CENTRE>
INLINE void normalise(Share& share, const Share& weights, float eps) {
  float mean = 0, squares = 0;
  if (CENTRE) {
#pragma unroll
    for (int i = 0; i < 4 * TURNS; i++) mean += share[i / 4][i % 4];
    mean = block_sum(mean) / WIDTH;
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 4 * TURNS; i++) {
    float& value = share[i / 4][i % 4];
    if (CENTRE && quad_at(i / 4) < QUADS) value -= mean;
    squares += value * value;
  }
  const float scale = rsqrtf(block_sum(squares) / WIDTH + eps);
#pragma unroll
  for (int i = 0; i < 4 * TURNS; i++) share[i / 4][i % 4] *= scale * weights[i / 4][i % 4];
}

KERNEL(THREADS) add_norm(float* residual, const u16* update, const float* update_weight, float update_eps,
                         float update_scale, float stream_scale, const float* weight, const float* bias,
                         float eps, const int4* places, u16* out) {
  // With several rows, the next product starts only after the wait below: its blocks would slow
  // these by more than an earlier start saves.
  if (gridDim.x == 1) begin_overlap();
  const size_t row = (size_t)blockIdx.x * WIDTH;
  Share weights, update_weights, biases, values, updates;
  load(weights, weight);
  load(update_weights, UPDATE_NORM ? update_weight : nullptr);
  load(biases, CENTRED ? bias : nullptr);
  int4 targets[TURNS];
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    const int i = min(quad_at(turn), QUADS - 1);
    targets[turn] = places ? places[i] : int4{4 * i, 4 * i + 1, 4 * i + 2, 4 * i + 3};
  }
  begin_overlap_after_input();

  load(values, residual + row);
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    const uint2 v = update && quad_at(turn) < QUADS ? ((const uint2*)(update + row))[quad_at(turn)] : uint2{};
    // cuBLAS lets an outlier overflow, where our own product saturates.
#pragma unroll
    for (int i = 0; i < 4; i++) updates[turn][i] = saturate(to_float((i < 2 ? v.x : v.y) >> i % 2 * 16));
  }
  if (UPDATE_NORM) {
    normalise<false>(updates, update_weights, update_eps);
    __syncthreads();
  }
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    float (&v)[4] = values[turn];
#pragma unroll
    for (int i = 0; i < 4; i++) v[i] += update_scale * updates[turn][i];
#pragma unroll
    for (int i = 0; SCALED && i < 4; i++) v[i] *= stream_scale;
    if (update && quad_at(turn) < QUADS)
      ((float4*)(residual + row))[quad_at(turn)] = float4{v[0], v[1], v[2], v[3]};
  }
  if (!IDENTITY) normalise<CENTRED>(values, weights, eps);

  // Scattering happens in shared memory, so that global memory is written in whole lines.
  __shared__ uint4 ordered[WIDTH / 8];
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    const int to[4] = {targets[turn].x, targets[turn].y, targets[turn].z, targets[turn].w};
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (quad_at(turn) < QUADS) ((u16*)ordered)[to[i]] = to_half(values[turn][i] + biases[turn][i]);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < WIDTH / 8; i += THREADS) ((uint4*)(out + row))[i] = ordered[i];
}
