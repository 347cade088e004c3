// Gated DeltaNet's causal convolution and its activation. Queries and keys then get unit length,
// and each value head gets its beta and its decay. A warp takes one vector of TOKENS tokens.
// Grid: (VECTORS / WARPS, tokens / TOKENS).
#include <delta.cuh>

constexpr int WARPS = 4;
constexpr float LEAST_LOG_DECAY = -60;  // as good as none, and sums of such keep their small terms

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

INLINE Several<float> widened(const Several<u16>& halves) {
  Several<float> floats;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) floats.each[i] = saturate(to_float(halves.each[i]));
  return floats;
}

INLINE Several<float> convolved(const Several<float> (&window)[TAPS], const Several<float> (&weights)[TAPS],
                                int activation, int vector, float unit_eps) {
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
  float scale = vector < 2 * KEY_HEADS ? rsqrtf(warp_sum(square) + unit_eps) : 1;
  if (vector < KEY_HEADS) scale *= rsqrtf(DIM);
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) values.each[i] *= scale;
  return values;
}

// `gates` has b for each value head, and then a. Without `by_pages`, no row goes by pages.
KERNEL(WARPS * 32) convolve(const u16* inputs, const float* gates, const float* taps, int activation,
                            const float* decay_rates, const float* decay_bias, float unit_eps,
                            float* states, const int* sources, const int* depths, const int* targets,
                            const int* by_pages, int tokens, float* mixed, Rates* rates) {
  begin_overlap();
  const int first = blockIdx.y * TOKENS, vector = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (vector >= VECTORS) return;
  // Each lane looks up one of the tokens.
  const int own_row = min(first + lane % TOKENS, tokens - 1), head = max(vector - 2 * KEY_HEADS, 0);
  const int source = sources[own_row], depth = depths[own_row], target = targets[own_row];
  const int is_paged = by_pages && by_pages[own_row], channel = vector * DIM + lane * PER_LANE;
  const auto of_token = [](int own, int token) { return TOKENS > 1 ? __shfl_sync(WHOLE_WARP, own, token) : own; };
  const auto history = [&](int state, int place) -> Several<float>& {
    return *(Several<float>*)(states + state * STATE_SIZE + MATRICES + place * CHANNELS + channel);
  };
  Several<float> weights[TAPS], window[TAPS] = {};
  const auto recall = [&](int state, int passed) {
#pragma unroll
    for (int tap = 0; tap < TAPS - 1; tap++)
      window[tap] = tap + passed < TAPS - 1 && state != NO_STATE ? history(state, tap + passed) : Several<float>{};
  };
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) weights[tap] = *(const Several<float>*)(taps + tap * CHANNELS + channel);
  const int first_depth = of_token(depth, 0);
  recall(of_token(source, 0), first_depth);
  const float decay_rate = decay_rates[head], bias = decay_bias[head];
  wait_for_input();

  const float b = gates[2 * own_row * VALUE_HEADS + head], a = gates[(2 * own_row + 1) * VALUE_HEADS + head];
  Several<u16> given[TAPS - 1 + TOKENS];
#pragma unroll
  for (int i = 0; i < TAPS - 1 + TOKENS; i++)
    given[i] = *(const Several<u16>*)(inputs + (size_t)min(max(first + i + 1 - TAPS, 0), tokens - 1) * INPUTS + channel);
#pragma unroll
  for (int tap = 0; tap < TAPS - 1; tap++)
    if (tap + first_depth >= TAPS - 1) window[tap] = widened(given[tap]);

#pragma unroll
  for (int token = 0; token < TOKENS; token++) {
    if (first + token >= tokens) break;
    if (token && !of_token(depth, token)) recall(of_token(source, token), 0);
    window[TAPS - 1] = widened(given[TAPS - 1 + token]);
    const Several<float> values = convolved(window, weights, activation, vector, unit_eps);
    Several<u16> halves;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) halves.each[i] = to_half(saturate(values.each[i]));
    if (of_token(is_paged, token)) *(Several<u16>*)(halves_of(mixed, first + token) + channel) = halves;
    else *(Several<float>*)(mixed + (size_t)(first + token) * CHANNELS + channel) = values;

    const int its_target = of_token(target, token);
#pragma unroll
    for (int tap = 0; tap < TAPS - 1; tap++) {
      window[tap] = window[tap + 1];
      if (its_target != NO_STATE) history(its_target, tap) = window[tap];
    }
  }
  if (vector < 2 * KEY_HEADS || lane >= TOKENS) return;
  const float exponent = -decay_rate * softplus(a + bias);
  rates[own_row * VALUE_HEADS + head] = {sigmoid(b), expf(exponent), fmaxf(LOG2_E * exponent, LEAST_LOG_DECAY), target};
}
