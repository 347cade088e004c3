// Does what `store` does, for heads whose size or whose turned part is no multiple of 16, such as
// OpenLLaMA's 100. A thread takes two dimensions, so it needs no alignment. It has no norms, and
// its cache is FP16.
// Grid: (tokens, pairs in a row of qkv / THREADS).
#include <common.cuh>

constexpr int THREADS = 256, PAIRS = HEAD_DIM / 2, VECTORS = HEADS + 2 * KV_HEADS;

KERNEL(THREADS) store_pairs(u16* qkv, u16* keys, u16* values, float limit, const float* frequencies,
                            float gain, const int* positions,
                            const int* rope_positions,  // M-RoPE's [tokens][ROTARY / 2], or null
                            const int* page_starts, const int* pages) {
  begin_overlap();
  const int token = blockIdx.x, item = blockIdx.y * THREADS + threadIdx.x;
  const int vector = item / PAIRS, pair = item % PAIRS;
  if (vector >= VECTORS) return;
  const bool is_value = vector >= HEADS + KV_HEADS, turns = pair < ROTARY / 2 && !is_value;
  const bool is_apart = pair < ROTARY / 2 && !INTERLEAVED;
  const int first = is_apart ? pair : 2 * pair, second = first + (is_apart ? ROTARY / 2 : 1);
  const int position = positions[token], slot = slot_of(pages + page_starts[token], position);
  wait_for_input();

  u16* own = qkv + ((size_t)token * VECTORS + vector) * HEAD_DIM;
  const float a = saturate(to_float(own[first]), limit), b = saturate(to_float(own[second]), limit);
  float sine = 0, cosine = 1;
  if (turns) {
    const int turned_by = rope_positions ? rope_positions[token * (ROTARY / 2) + pair] : position;
    sincosf(turned_by * frequencies[pair], &sine, &cosine);
    sine *= gain, cosine *= gain;
  }
  if (vector >= HEADS) own = (is_value ? values : keys) + ((size_t)slot * KV_HEADS + (vector - HEADS) % KV_HEADS) * HEAD_DIM;
  own[first] = to_half(a * cosine - b * sine), own[second] = to_half(b * cosine + a * sine);
}
