// The race that backends/engine/sampling/draw.py defines, run in heats of neighbouring tokens.
#pragma once
#include <vocabulary.cuh>

constexpr int PER_LANE = 16, HEAT_TOKENS = 32 * PER_LANE;  // as in sampling.py

struct Settings { float temperature, cut_temperature, top_p, min_p; u32 key; };

// Its size is mirrored in sampling.py. The winner's merit and the mass are relative to the top.
struct Heat {
  Leader top;     // by logit; NaN counts as infinity
  Leader winner;  // by weight over time
  float mass;     // at the temperature of the cuts
};

// The weight of a token whose logit is `gap` above another's.
INLINE float weight_of(float gap, float temperature) { return fast_exp2(gap * __fdividef(LOG2_E, temperature)); }

INLINE float arrival_time(int id, u32 key) {
  u32 bits = id * 0x9E3779B1u + key;
  bits = (bits ^ bits >> 16) * 0x7FEB352Du;
  bits = (bits ^ bits >> 15) * 0x846CA68Bu;
  return -log1pf(-fminf(((float)(bits ^ bits >> 16) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f));
}

// A whole warp runs heats[index], among its tokens whose logits are above `cut`.
INLINE void run_heat(Heat* heats, int index, const float* row, int count, const Settings& settings, float cut) {
  const int first = index * HEAT_TOKENS + threadIdx.x % 32;
  float logits[PER_LANE], mass = 0;
  Leader top{-infinity(), 0}, winner{};
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) logits[i] = first + 32 * i < count ? row[first + 32 * i] : -infinity();
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) top = better(top, {logits[i] == logits[i] ? logits[i] : infinity(), first + 32 * i});
  top = warp_leader(top);
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    if (settings.temperature == 0 || logits[i] <= cut) continue;
    const float gap = logits[i] - top.merit, time = arrival_time(first + 32 * i, settings.key);
    mass += weight_of(gap, settings.cut_temperature);
    winner = better(winner, {__fdividef(weight_of(gap, settings.temperature), time), first + 32 * i});
  }
  const Heat heat{top, warp_leader(winner), warp_sum(mass)};
  if (threadIdx.x % 32 == 0) heats[index] = heat;
}
