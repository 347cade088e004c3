// The running softmax of FlashAttention, for a warp's tile of 16 rows. A lane has two of them.
#pragma once
#include <common.cuh>

struct Softmax {
  float largest[2] = {NO_SCORE, NO_SCORE}, weight[2] = {}, kept[2];

  // Turns scores into weights. If `masked`, a row sees only `window` keys up to its own position,
  // which `distance_of` gives, counted from the first of these keys.
  template <int TILES, typename Distance>
  INLINE void weigh(float (&scores)[TILES][4], float scale, float cap, bool masked, int window,
                    Distance distance_of) {
    const float to_exponent = CAPPED ? LOG2_E : scale * LOG2_E;
#pragma unroll
    for (int i = 0; CAPPED && i < TILES * 4; i++) scores[i / 4][i % 4] = capped<true>(scores[i / 4][i % 4] * scale, cap);
    if (masked) {
#pragma unroll
      for (int r = 0; r < 2; r++) {
        const int distance = distance_of(r) - 2 * (threadIdx.x % 4);
#pragma unroll
        for (int k = 0; k < 2 * TILES; k++)
          if ((u32)(distance - k / 2 * 8 - k % 2) >= (u32)window)  // later keys wrap around
            scores[k / 2][2 * r + k % 2] = __int_as_float(0xFF800000);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float top = scores[0][2 * r];
#pragma unroll
      for (int k = 1; k < 2 * TILES; k++) top = fmaxf(top, scores[k / 2][2 * r + k % 2]);
      top = fmaxf(row_max(top) * to_exponent, largest[r]);
      kept[r] = fast_exp2(largest[r] - top);
      largest[r] = top, weight[r] *= kept[r];
#pragma unroll
      for (int k = 0; k < 2 * TILES; k++) {
        float& score = scores[k / 2][2 * r + k % 2];
        weight[r] += score = fast_exp2(fmaf(score, to_exponent, -top));
      }
    }
  }

  // Brings the sums so far to the scale of the newest weights.
  template <int PIECES>
  INLINE void rescale(float (&sums)[PIECES][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * PIECES; i++) sums[i / 4][i % 4] *= kept[i % 4 / 2];
  }
};
