// Joins the results that the splits of spans.cuh have given each head. Rows before `*first_row` are
// attend_rows', and have none. A thread takes four dimensions.
// Grid: (tokens, HEADS * VALUE_DIM / 1024).
#include <spans.cuh>

constexpr int QUADS = VALUE_DIM / 4;

// `log_weights` has the logarithm, to base 2, of each result's sum of weights.
KERNEL(256) join_splits(const uint2* results, const float* log_weights, const int* first_row, const int* positions,
                        int window, const float* sinks, uint2* out) {
  begin_overlap();
  const int token = blockIdx.x, quad = blockIdx.y * blockDim.x + threadIdx.x, head = quad / QUADS;
  const Spans spans(positions[token], positions[token], window);
  const bool is_wanted = token >= *first_row && head < HEADS;
  wait_for_input();
  if (!is_wanted) return;

  uint2 own[SPLITS] = {};
  float logs[SPLITS], largest = NO_SCORE;
#pragma unroll
  for (int i = 0; i < SPLITS; i++) {
    const size_t index = result_of(token, spans.first + i, head);
    logs[i] = 2 * NO_SCORE;
    if (spans.first + i <= spans.last) logs[i] = log_weights[index], own[i] = results[index * QUADS + quad % QUADS];
    largest = fmaxf(largest, logs[i]);
  }
  float weight = 0, sums[4] = {};
#pragma unroll
  for (int i = 0; i < SPLITS; i++) {
    const float factor = fast_exp2(logs[i] - largest);
    weight += factor;
#pragma unroll
    for (int j = 0; j < 4; j++) sums[j] += factor * to_float((j < 2 ? own[i].x : own[i].y) >> j % 2 * 16);
  }
  const float inverse = 1 / with_sink<SINKS>(weight, sinks, head, largest);
  out[(size_t)token * HEADS * QUADS + quad] = {to_pair(sums[0] * inverse, sums[1] * inverse),
                                               to_pair(sums[2] * inverse, sums[3] * inverse)};
}
