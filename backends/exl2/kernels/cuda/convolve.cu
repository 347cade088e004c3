// Gated DeltaNet's causal convolution and its activation. Queries and keys then get unit length,
// and each value head gets its beta and its decay. A warp takes one vector of one token.
// Grid: (VECTORS / WARPS, tokens).
#include <delta.cuh>

constexpr int WARPS = 4;

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// `gates` has b for each value head, and then a.
KERNEL(WARPS * 32) convolve(const u16* inputs, const float* gates, const float* taps, int activation,
                            const float* decay_rates, const float* decay_bias, float unit_eps,
                            float* states, const int* sources, const int* depths, const int* targets,
                            float* mixed, Rates* rates) {
  begin_overlap();
  const int row = blockIdx.y, vector = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (vector >= VECTORS) return;
  const int source = sources[row], depth = depths[row], target = targets[row];
  const int channel = vector * DIM + lane * PER_LANE;
  const int head = vector - 2 * KEY_HEADS;  // negative for a query or a key
  const auto history = [&](int state, int place) -> Several<float>& {
    return *(Several<float>*)(states + state * STATE_SIZE + MATRICES + place * CHANNELS + channel);
  };
  Several<float> weights[TAPS], window[TAPS] = {};
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) {
    weights[tap] = *(const Several<float>*)(taps + tap * CHANNELS + channel);
    if (tap + depth < TAPS - 1 && source != NO_STATE) window[tap] = history(source, tap + depth);
  }
  const float decay_rate = decay_rates[max(head, 0)], bias = decay_bias[max(head, 0)];
  wait_for_input();

  const float b = gates[2 * row * VALUE_HEADS + max(head, 0)], a = gates[(2 * row + 1) * VALUE_HEADS + max(head, 0)];
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) {
    const int lag = TAPS - 1 - tap;
    const auto given = *(const Several<u16>*)(inputs + (size_t)(row - min(lag, depth)) * INPUTS + channel);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
      if (lag <= depth) window[tap].each[i] = saturate(to_float(given.each[i]));
  }
  Several<float> values;
  float square = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) sum += window[tap].each[i] * weights[tap].each[i];
    values.each[i] = gated(sum, 1, activation);
    square += values.each[i] * values.each[i];
  }
  float scale = head < 0 ? rsqrtf(warp_sum(square) + unit_eps) : 1;
  if (vector < KEY_HEADS) scale *= rsqrtf(DIM);
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) values.each[i] *= scale;
  *(Several<float>*)(mixed + (size_t)row * CHANNELS + channel) = values;

#pragma unroll
  for (int tap = 1; tap < TAPS; tap++)
    if (target != NO_STATE) history(target, tap - 1) = window[tap];
  if (head >= 0 && !lane) rates[row * VALUE_HEADS + head] = {sigmoid(b), expf(-decay_rate * softplus(a + bias)), target};
}
