// Paged causal attention for a step's chunks of prompts, in the manner of FlashAttention 2.
//
// Each of a block's four warps has ROW_TILES tiles of 16 rows. Keys and values pass through shared
// memory KEYS at a time, each arriving while the other is in use. Those runs start at multiples of
// KEYS, so a token's result is the same wherever its chunk was cut. A LATENT cache's keys are read
// once, and the next wait until they have served as values.
#include <cache.cuh>
#include <chunk_rows.cuh>

constexpr int THREADS = 128, ROWS = 64 * ROW_TILES;
constexpr int PADDED = (HEAD_DIM + 15) / 16 * 16;  // with zeros, in shared memory
constexpr int PITCH = PADDED + 8;  // halves; keeps the eight rows of a tile on different banks
constexpr int PIECES = PADDED / 8, KEY_TILES = KEYS / 8;
// The sums of a wider head would not fit in registers, so the blocks along z each take a part of them.
constexpr int PARTS = (VALUE_DIM + 255) / 256, OWN_PIECES = (PADDED - VALUE_AT) / 8 / PARTS;

// Eight threads copy a vector, so a thread takes the same place in every page.
INLINE void copy_vector(u16* shared, const u16* vector) {
#pragma unroll
  for (int first = 0; first < PIECES; first += 8) {
    const int piece = first + threadIdx.x % 8;
    if (PIECES % 8 && piece >= PIECES) continue;
    if (PADDED == HEAD_DIM) copy_async(shared + piece * 8, vector + piece * 8);
    else ((uint4*)shared)[piece] = load_halves(vector, piece);
  }
}

KERNEL(THREADS)
attend_chunk(const u16* queries, int query_stride, int tokens, const char* keys, const char* values,
             const int* bounds, const int* positions, const int* page_starts, const int* all_pages,
             int window, float scale, float cap, const float* sinks, u16* out, float* log_weights) {
  begin_overlap();
  DYNAMIC_SHARED(u16, shared_queries);
  u16* shared_keys = shared_queries + ROWS * PITCH;
  u16* shared_values = shared_keys + (LATENT ? VALUE_AT : KEYS * PITCH);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, kv_head = blockIdx.x;
  const ChunkRows<ROWS> rows(bounds, tokens, positions);
  if (!rows.exist()) return wait_for_input();
  const int* pages = all_pages + page_starts[rows.token(0)];
  const int earliest = rows.position(0), latest = rows.position(ROWS - 1);
  const Spans spans(earliest, latest, window);
  if (spans.first + rows.share > spans.last) return;  // the team's first block always stays, and waits

  // Slots beyond the newest token hold anything, NaN included, so they are never read.
  int slots[KEYS / 16];
  const auto find_slots = [&](int first) {
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++)
      slots[i] = slot_of(pages, min(first + i * 16 + (int)threadIdx.x / 8, latest));
  };
  const auto fetch = [&](u16* shared, const char* cache) {
    shared += threadIdx.x / 8 * PITCH;
    uint4 loaded[KEYS / 16][(PIECES + 7) / 8];
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) {
      const char* vector = cache + vector_offset(slots[i], kv_head);
      if (!QUANTISED) copy_vector(shared + i * 16 * PITCH, (const u16*)vector);
#pragma unroll
      for (int j = 0; QUANTISED && j < PIECES / 8; j++)
        loaded[i][j] = load_piece(vector, j * 8 + threadIdx.x % 8);
    }
#pragma unroll
    for (int i = 0; QUANTISED && i < KEYS / 16; i++)
#pragma unroll
      for (int j = 0; j < PIECES / 8; j++)
        ((uint4*)(shared + i * 16 * PITCH))[j * 8 + threadIdx.x % 8] = decode_piece(loaded[i][j]);
  };
  wait_for_input();
  for (int i = threadIdx.x / 8; i < ROWS; i += 16)
    copy_vector(shared_queries + i * PITCH, rows.vector(queries, query_stride, i));

  const int own_row = warp * ROW_TILES * 16 + lane / 4;  // and every eighth after it
  const int first_dim = PARTS > 1 ? blockIdx.z * OWN_PIECES * 8 : 0;
  const u16* query_tiles = shared_queries + (warp * ROW_TILES * 16 + lane % 16) * PITCH + lane / 16 * 8;
  const u16* key_tiles = shared_keys + (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 8;
  const u16* value_tiles = shared_values + lane % 16 * PITCH + lane / 16 * 8 + first_dim;

  for (int span = spans.first + rows.share; span <= spans.last; span += rows.sharing) {
    const int first_run = spans.first_run(span, KEYS);
    __syncthreads();  // the split before has read its keys
    find_slots(first_run);
    fetch(shared_keys, keys);
    float sums[ROW_TILES][OWN_PIECES][4] = {};
    Softmax softmax[ROW_TILES];

    for (int first = first_run, next; first <= latest; first = next) {
      wait_for_copies();
      __syncthreads();
      if (!LATENT) fetch(shared_values, values);
      find_slots(next = run_after(first, KEYS));

      float scores[ROW_TILES][KEY_TILES][4] = {};
#pragma unroll
      for (int dim = 0; dim < HEAD_DIM; dim += 16) {
        u32 a[ROW_TILES][4], b[4];
#pragma unroll
        for (int m = 0; m < ROW_TILES; m++) load_tiles<false>(a[m], query_tiles + m * 16 * PITCH + dim);
#pragma unroll
        for (int n = 0; n < KEY_TILES; n += 2) {
          load_tiles<false>(b, key_tiles + n * 8 * PITCH + dim);
#pragma unroll
          for (int m = 0; m < ROW_TILES; m++) {
            mma(scores[m][n], a[m], b[0], b[1]);
            mma(scores[m][n + 1], a[m], b[2], b[3]);
          }
        }
      }

      const auto fetch_next_keys = [&] {
        wait_for_copies();
        __syncthreads();
        if (next <= latest) fetch(shared_keys, keys);
      };
      if (!LATENT) fetch_next_keys();

      const bool masked = first + KEYS - 1 > earliest || latest - first >= window;
#pragma unroll
      for (int m = 0; m < ROW_TILES; m++) {
        const auto distance = [&](int r) { return rows.position(own_row + m * 16 + r * 8) - first; };
        softmax[m].weigh(scores[m], scale, cap, masked, window, distance);
        softmax[m].rescale(sums[m]);
      }

#pragma unroll
      for (int k = 0; k < KEY_TILES; k += 2) {
        u32 a[ROW_TILES][4], b[4];
#pragma unroll
        for (int m = 0; m < ROW_TILES; m++) to_operand(a[m], scores[m], k);
#pragma unroll
        for (int n = 0; n < OWN_PIECES; n += 2) {
          load_tiles<true>(b, value_tiles + k * 8 * PITCH + n * 8);
#pragma unroll
          for (int m = 0; m < ROW_TILES; m++) {
            mma(sums[m][n], a[m], b[0], b[1]);
            mma(sums[m][n + 1], a[m], b[2], b[3]);
          }
        }
      }
      if (LATENT) fetch_next_keys();
    }

#pragma unroll
    for (int r = 0; r < 2 * ROW_TILES; r++)
      rows.write(own_row + r * 8, span, softmax[r / 2], r % 2, sums[r / 2], sinks, out + first_dim, log_weights);
  }
}
