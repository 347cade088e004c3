// The queries that a block of attend_chunk.cu or attend_hopper.cu serves, and where their results go.
#pragma once
#include <softmax.cuh>
#include <spans.cuh>

// A block's rows are (token, head) pairs of one chunk that share a key-value head. The chunks lie
// between a step's `bounds`, and each takes as many teams of blocks as it needs, its longest work
// first. Spare blocks make the teams larger, and a team's blocks take its splits in turn.
// Grid: (KV_HEADS, at least the teams of all chunks).
template <int ROWS>
struct ChunkRows {
  static constexpr int GROUP = HEADS / KV_HEADS;
  const int* positions;
  int first = 0, end = 0;  // among the step's pairs: the block's first, and the end of its chunk
  int sharing, share;      // the blocks in a team, and this one's number among them

  static INLINE int teams_of(const int* bound) { return ((bound[1] - bound[0]) * GROUP + ROWS - 1) / ROWS; }

  INLINE ChunkRows(const int* bounds, int tokens, const int* positions) : positions(positions) {
    int teams = 0;
    for (const int* bound = bounds; *bound < tokens; bound++) teams += teams_of(bound);
    sharing = SPLITS > 1 ? min((int)gridDim.y / max(teams, 1), SPLITS) : 1, share = blockIdx.y % sharing;
    for (int team = blockIdx.y / sharing; *bounds < tokens; bounds++) {
      if ((team -= teams_of(bounds)) >= 0) continue;
      first = bounds[0] * GROUP + (-1 - team) * ROWS, end = bounds[1] * GROUP;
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

  // Writes what the split of `span` gives a lane's `row`, which is the softmax's row `r`. The whole
  // warp calls it. With several splits, `log_weights` and the sinks are for join_splits.cu.
  template <int PIECES>
  INLINE void write(int row, int span, const Softmax& softmax, int r, const float (&sums)[PIECES][4],
                    const float* sinks, u16* out, float* log_weights) const {
    const float weight = row_sum(softmax.weight[r]), largest = softmax.largest[r];
    if (first + row >= end) return;
    const size_t index = result_of(token(row), span, head(row));
    if (SPLITS > 1) log_weights[index] = largest + log2f(weight);
    const float inverse = 1 / with_sink<SINKS && SPLITS == 1>(weight, sinks, head(row), largest);
    u32* pairs = (u32*)(out + index * VALUE_DIM);
#pragma unroll
    for (int n = 0; n < PIECES; n++)
      if (const int at = n * 4 + threadIdx.x % 4; VALUE_DIM % 16 == 0 || at < VALUE_DIM / 2)
        pairs[at] = to_pair(sums[n][2 * r] * inverse, sums[n][2 * r + 1] * inverse);
  }
};
