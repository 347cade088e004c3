// The RMS norm of each value head's result, times the SiLU of its output gate, written in the
// output matrix's row order. One block a token, whose warps take its heads in turn.
#include <delta.cuh>

constexpr int WARPS = 16, TURNS = (VALUE_HEADS + WARPS - 1) / WARPS;

KERNEL(WARPS * 32) gated_norm(const Several<float>* results, const u16* inputs, const Several<float>* weights,
                              float eps, const Several<int>* places, uint4* out) {
  begin_overlap();
  // Warps beyond the last head repeat it.
  const auto piece_at = [](int turn) { return min(turn * WARPS + threadIdx.x / 32, VALUE_HEADS - 1) * 32 + threadIdx.x % 32; };
  const Several<float> own_weights = weights[threadIdx.x % 32];
  Several<int> targets[TURNS] = {};
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++)
    if (places) targets[turn] = places[piece_at(turn)];
  wait_for_input();

  Several<float> values[TURNS];
  Several<u16> gates[TURNS];
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    values[turn] = results[(size_t)blockIdx.x * VALUE_HEADS * 32 + piece_at(turn)];
    gates[turn] = ((const Several<u16>*)(inputs + (size_t)blockIdx.x * INPUTS + CHANNELS))[piece_at(turn)];
  }
  // Scattering happens in shared memory, so that global memory is written in whole lines.
  __shared__ uint4 ordered[WIDTH / 8];
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    float square = 0;
#pragma unroll
    for (const float value : values[turn].each) square += value * value;
    const float scale = rsqrtf(warp_sum(square) / DIM + eps);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
      const float normed = values[turn].each[i] * scale * own_weights.each[i];
      const float value = gated(saturate(to_float(gates[turn].each[i])), normed, SILU);
      ((u16*)ordered)[places ? targets[turn].each[i] : piece_at(turn) * PER_LANE + i] = to_half(saturate(value));
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < WIDTH / 8; i += WARPS * 32) out[(size_t)blockIdx.x * (WIDTH / 8) + i] = ordered[i];
}
