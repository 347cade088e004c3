// attend_chunk.cu on Hopper's asynchronous tensor cores, for FP16 heads of 128 dimensions.
//
// Each of two warpgroups has 64 rows, with their queries in registers. As in FlashAttention 3 they
// take turns: one multiplies while the other computes its softmax. Both run the same loop, and the
// second only meets the barrier half a turn later in it.
#include <chunk_rows.cuh>

constexpr int THREADS = 256, ROWS = 128, KEYS = 128;
constexpr int RUN = 2 * PANEL;  // halves, for the keys or the values of one run

KERNEL(THREADS, 1)
attend_hopper(const u16* queries, int query_stride, int tokens, const u16* keys, const u16* values,
              const int* bounds, const int* positions, const int* page_starts, const int* all_pages,
              int window, float scale, float cap, const float* sinks, u16* out, float* log_weights) {
  begin_overlap();
  DYNAMIC_SHARED(u16, shared);
  u16* const shared_keys = shared + -shared_address(shared) % 1024 / 2;  // two runs of each
  u16* const shared_values = shared_keys + 2 * RUN;
  const ChunkRows<ROWS> rows(bounds, tokens, positions);
  if (!rows.exist()) return wait_for_input();
  const int* pages = all_pages + page_starts[rows.token(0)];
  const int earliest = rows.position(0), latest = rows.position(ROWS - 1);
  const Spans spans(earliest, latest, window);
  if (spans.first + rows.share > spans.last) return;  // the team's first block always stays, and waits

  // Sixteen threads copy a vector, so a thread takes the same place in every page. Slots beyond
  // the newest token hold anything, NaN included, so they are never read.
  const int key = threadIdx.x / 16, piece = threadIdx.x % 16;
  int slots[KEYS / 16];
  const auto find_slots = [&](int first) {
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) slots[i] = slot_of(pages, min(first + i * 16 + key, latest));
  };
  const auto fetch = [&](u16* run, const u16* cache) {
    run += piece / 8 * PANEL + key * 64 + (piece ^ key) % 8 * 8;
    cache += blockIdx.x * HEAD_DIM + piece * 8;
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) copy_async(run + i * 16 * 64, cache + (size_t)slots[i] * (KV_HEADS * HEAD_DIM));
  };
  // After a barrier: the values of the run that starts at `first`, and the keys of the next. A span
  // has an even number of runs, so the two buffers still alternate where a split skips spans.
  static_assert(SPAN % (2 * KEYS) == 0);
  const auto fetch_for = [&](int first) {
    const int buffer = first / KEYS % 2, next = run_after(first, KEYS);
    if (first <= latest) fetch(shared_values + buffer * RUN, values);
    find_slots(next);
    if (next <= latest) fetch(shared_keys + (buffer ^ 1) * RUN, keys);
  };
  const bool late = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0);
  wait_for_input();

  const int own_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;  // and the eighth after it
  u32 own_queries[HEAD_DIM / 16][4], weights[KEYS / 16][4];
#pragma unroll
  for (int i = 0; i < HEAD_DIM / 4; i++)
    own_queries[i / 4][i % 4] = ((const u32*)rows.vector(queries, query_stride, own_row + i % 2 * 8))[i / 2 * 4 + threadIdx.x % 4];

  for (int span = spans.first + rows.share; span <= spans.last; span += rows.sharing) {
    const int first_run = spans.first_run(span, KEYS);
    __syncthreads();  // the split before has read its keys and values
    find_slots(first_run);
    fetch(shared_keys + first_run / KEYS % 2 * RUN, keys);
    float sums[HEAD_DIM / 8][4] = {}, scores[KEYS / 8][4];
    Softmax softmax;

    const auto add_values_before = [&](int first) {
      const u16* run = shared_values + (first / KEYS + 1) % 2 * RUN;
#pragma unroll
      for (int k = 0; k < KEYS / 16; k++) group_mma<true>(sums, weights[k], run + k * 16 * 64, true);
    };
    const auto take_run = [&](int first, bool follows) {
      if (!late) share_copies(THREADS);
      const u16* run = shared_keys + first / KEYS % 2 * RUN;
      begin_products();
#pragma unroll
      for (int k = 0; k < HEAD_DIM / 16; k++) group_mma<false>(scores, own_queries[k], run + k / 4 * PANEL + k % 4 * 16, k);
      if (follows) add_values_before(first);
      finish_products(scores, sums);
      if (late) share_copies(THREADS);
      fetch_for(late ? run_after(first, KEYS) : first);

      const bool masked = first + KEYS - 1 > earliest || latest - first >= window;
      softmax.weigh(scores, scale, cap, masked, window, [&](int r) { return rows.position(own_row + r * 8) - first; });
      softmax.rescale(sums);
#pragma unroll
      for (int k = 0; k < KEYS / 16; k++) to_operand(weights[k], scores, 2 * k);
    };

    int first = first_run;
    if (late) share_copies(THREADS), fetch_for(first);
    if (late && rows.first + ROWS / 2 >= rows.end) {  // without rows, it only copies
      while (first <= latest) share_copies(THREADS), fetch_for(first = run_after(first, KEYS));
      continue;
    }
    take_run(first, false);
#pragma unroll 1
    while ((first = run_after(first, KEYS)) <= latest) take_run(first, true);
    if (!late) share_copies(THREADS);
    begin_products();
    add_values_before(first);
    finish_products(scores, sums);
#pragma unroll
    for (int r = 0; r < 2; r++) rows.write(own_row + r * 8, span, softmax, r, sums, sinks, out, log_weights);
  }
}
