// Gives a token's queries their position in place, and writes its keys and values to the cache.
// One block a token. A row of qkv holds HEADS queries, then KV_HEADS keys and as many values.
// With KEYS_AS_VALUES it ends after the keys, which are read again as the values. With
// QUERIES_ONLY it ends before them, and nothing is cached. A LATENT cache takes only keys.
//
// RoPE turns the first ROTARY dimensions: neighbours if INTERLEAVED, and otherwise their two
// halves. Before it, queries and keys get an RMS norm if NORM is 1, or a LayerNorm if it is 2. That
// is for each head, or with ACROSS_HEADS for all the queries at once and all the keys. With
// VALUE_NORM the values get it too, without weights.
#include <cache.cuh>

// Each of a vector's THREADS takes two pieces, so that it has both dimensions of a pair.
constexpr int THREADS = HEAD_DIM / 16, VECTORS = HEADS + (QUERIES_ONLY ? 0 : LATENT ? 1 : 2) * KV_HEADS;
constexpr int ITEMS = VECTORS * THREADS;
constexpr int GIVEN = KEYS_AS_VALUES && !QUERIES_ONLY ? HEADS + KV_HEADS : VECTORS;  // vectors in a row of qkv
constexpr int PAIRED = INTERLEAVED ? 0 : ROTARY / 16;  // threads whose two pieces turn together

INLINE int piece_of(int thread, int side) {
  return thread < PAIRED ? thread + side * PAIRED : thread + PAIRED + side * (THREADS - PAIRED);
}

INLINE void turn(float& first, float& second, float2 by) {
  const float a = first, b = second;
  first = a * by.x - b * by.y, second = b * by.x + a * by.y;
}

// For a norm, THREADS is a power of two.
template <typename Term>
INLINE float vector_mean(const float (&sides)[2][8], Term term) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 16; i++) sum += term(sides[i / 8][i % 8]);
#pragma unroll
  for (int distance = 1; distance < THREADS; distance *= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
  return sum / HEAD_DIM;
}

// The mean square of so many vectors, which the whole block reads.
INLINE float block_mean_square(const uint4* pieces, int vectors) {
  float sum = 0, piece[8];
  for (int at = threadIdx.x; at < vectors * 2 * THREADS; at += blockDim.x) {
    to_floats(piece, pieces[at]);
#pragma unroll
    for (int i = 0; i < 8; i++) sum += saturate(piece[i]) * saturate(piece[i]);
  }
  sum = block_sum(sum);
  __syncthreads();
  return sum / (vectors * HEAD_DIM);
}

KERNEL(512) store(uint4* qkv, char* keys, char* values, float limit, const float* norm_weights,
                  float eps, const float* frequencies, float gain, const int* positions,
                  const int* rope_positions,  // M-RoPE's [tokens][ROTARY / 2], or null
                  const int* page_starts, const int* pages) {
  begin_overlap();
  const int position = positions[blockIdx.x];
  const int slot = slot_of(pages + page_starts[blockIdx.x], position);
  __shared__ float2 turns[HEAD_DIM / 2];  // cosine and sine
  for (int i = threadIdx.x; i < ROTARY / 2; i += blockDim.x) {
    float sine, cosine;
    const int turned_by = rope_positions ? rope_positions[blockIdx.x * (ROTARY / 2) + i] : position;
    sincosf(turned_by * frequencies[i], &sine, &cosine);
    turns[i] = {gain * cosine, gain * sine};
  }
  __syncthreads();
  wait_for_input();
  uint4* row = qkv + (size_t)blockIdx.x * GIVEN * 2 * THREADS;
  const float query_square = ACROSS_HEADS ? block_mean_square(row, HEADS) : 0;
  const float key_square = ACROSS_HEADS ? block_mean_square(row + HEADS * 2 * THREADS, KV_HEADS) : 0;

  // Whole warps stay in the loop, since norms and quantising shuffle.
  for (int item = threadIdx.x; item < (ITEMS + 31) / 32 * 32; item += blockDim.x) {
    const int vector = min(item / THREADS, VECTORS - 1), thread = item % THREADS;
    const bool is_value = vector >= HEADS + KV_HEADS;
    uint4* own = row + (KEYS_AS_VALUES && is_value ? vector - KV_HEADS : vector) * 2 * THREADS;
    float sides[2][8];
    to_floats(sides[0], own[piece_of(thread, 0)]), to_floats(sides[1], own[piece_of(thread, 1)]);
#pragma unroll
    for (int i = 0; i < 16; i++) sides[i / 8][i % 8] = saturate(sides[i / 8][i % 8], limit);

    if (NORM) {
      const float mean = NORM == 2 ? vector_mean(sides, [](float x) { return x; }) : 0;
      const float square = ACROSS_HEADS ? (vector < HEADS ? query_square : key_square)
                                        : vector_mean(sides, [&](float x) { return (x - mean) * (x - mean); });
      const float scale = rsqrtf(square + eps);
#pragma unroll
      for (int i = 0; i < 16; i++) {
        float& x = sides[i / 8][i % 8];
        if (!is_value) x = (x - mean) * scale * norm_weights[vector * HEAD_DIM + piece_of(thread, i / 8) * 8 + i % 8];
        else if (VALUE_NORM) x *= scale;
      }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int side = i / 4, at = i % 4 * 2, dim = piece_of(thread, side) * 8 + at;
      if (is_value) break;
      if (thread < PAIRED) turn(sides[0][i], sides[1][i], turns[thread * 8 + i]);
      if (INTERLEAVED && dim < ROTARY) turn(sides[side][at], sides[side][at + 1], turns[dim / 2]);
    }

    char* cached = (is_value ? values : keys) + vector_offset(slot, max(vector - HEADS, 0) % KV_HEADS);
#pragma unroll
    for (int side = 0; side < 2; side++) {
      if (QUANTISED) hadamard(sides[side]);
      if (vector < HEADS) own[piece_of(thread, side)] = to_halves(sides[side]);
      store_piece(cached, piece_of(thread, side), sides[side], vector >= HEADS && item < ITEMS);
    }
  }
}
