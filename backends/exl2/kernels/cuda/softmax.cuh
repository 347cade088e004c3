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

  // The whole warp calls it. A lane with a null `vector` writes nothing.
  template <int PIECES>
  INLINE void write(const float (&sums)[PIECES][4], int r, const float* sinks, int head, u16* vector) const {
    const float inverse = 1 / with_sink<SINKS>(row_sum(weight[r]), sinks, head, largest[r]);
    if (!vector) return;
#pragma unroll
    for (int n = 0; n < PIECES; n++)
      if (VALUE_DIM % 16 == 0 || n * 4 + threadIdx.x % 4 < VALUE_DIM / 2)
        ((u32*)vector)[n * 4 + threadIdx.x % 4] = to_pair(sums[n][2 * r] * inverse, sums[n][2 * r + 1] * inverse);
  }
};

// A block's rows are (token, head) pairs of one chunk that share a key-value head. The chunks lie
// between a step's `bounds`, and each takes as many blocks as it needs, its longest work first.
// Grid: (KV_HEADS, at least the blocks of all chunks).
template <int ROWS>
struct ChunkRows {
  static constexpr int GROUP = HEADS / KV_HEADS;
  const int* positions;
  int first, end;  // among the step's pairs: the block's first, and the end of its chunk

  INLINE ChunkRows(const int* bounds, int tokens, const int* positions) : positions(positions), first(0), end(0) {
    for (int block = blockIdx.y; *bounds < tokens; bounds++) {
      block -= ((bounds[1] - bounds[0]) * GROUP + ROWS - 1) / ROWS;
      if (block >= 0) continue;
      first = bounds[0] * GROUP + (-1 - block) * ROWS, end = bounds[1] * GROUP;
      break;
    }
  }

  INLINE bool exist() const { return first < end; }

  // Rows count from the block's first. Those beyond the chunk repeat its last.
  INLINE int pair(int row) const { return min(first + row, end - 1); }

  INLINE int token(int row) const { return pair(row) / GROUP; }

  INLINE int position(int row) const { return positions[token(row)]; }

  INLINE int head(int row) const { return blockIdx.x * GROUP + pair(row) % GROUP; }

  INLINE const u16* vector(const u16* all, int stride, int row) const {
    return all + (size_t)token(row) * stride + head(row) * HEAD_DIM;
  }

  INLINE u16* result(u16* out, int row) const {
    return first + row < end ? out + ((size_t)token(row) * HEADS + head(row)) * VALUE_DIM : nullptr;
  }
};
