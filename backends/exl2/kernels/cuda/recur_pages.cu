// Takes a chunk's states through its pages, as delta_page.cuh describes.
//
// A warp keeps 16 of a head's ROWS in the float32 results of its mma instructions. The pages pass
// through shared memory a RUN at a time, each run arriving while the one before is in use.
// Grid: (DIM / ROWS, VALUE_HEADS, chunks).
#include <delta_page.cuh>

constexpr int THREADS = ROWS / 16 * 32, SHARING = THREADS / PAGE_SIZE;  // threads copy a token

// Its size is mirrored in delta_rule.py.
struct Page {
  struct {
    u16 query[DIM], key[DIM], values[ROWS];
    u16 padding[8];  // keeps the eight rows of a tile on different banks
  } tokens[PAGE_SIZE];
  PageWeights weights;
};

// A warp's rows, by the dimensions of a key or by a page's tokens.
typedef float Held[DIM / 8][4];
typedef float ByToken[2][4];

INLINE int token_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// Takes the rows past a page, and gives its results.
INLINE void advance(Held& held, const Page& page, ByToken& results) {
  const int lane = threadIdx.x % 32, side = lane / 8 % 2 * 8;
  const auto& token = page.tokens[lane / 16 * 8 + lane % 8];
  const PageWeights& weights = page.weights;
  ByToken missing = {}, written = {};
  u32 a[4], b[4];
#pragma unroll
  for (int dim = 0; dim < DIM; dim += 16) {
    to_operand(a, held, dim / 8);
    load_tiles<false>(b, token.key + dim + side);
    mma(missing[0], a, b[0], b[1]), mma(missing[1], a, b[2], b[3]);
    load_tiles<false>(b, token.query + dim + side);
    mma(results[0], a, b[0], b[1]), mma(results[1], a, b[2], b[3]);
  }
  load_tiles<true>(b, token.values + threadIdx.x / 32 * 16 + side);
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float kept = weights.kept[token_of(i)], value = to_float(b[i / 2] >> i % 2 * 16);
    missing[i / 4][i % 4] = value - kept * missing[i / 4][i % 4], results[i / 4][i % 4] *= kept;
  }
  const uint4 changes = weights.changes[lane], reads = weights.reads[lane];
  to_operand(a, missing, 0);
  mma(written[0], a, changes.x, changes.y), mma(written[1], a, changes.z, changes.w);
  to_operand(a, written, 0);
  mma(results[0], a, reads.x, reads.y), mma(results[1], a, reads.z, reads.w);

#pragma unroll
  for (int i = 0; i < 8; i++) written[i / 4][i % 4] *= weights.carried[token_of(i)];
  to_operand(a, written, 0);
#pragma unroll
  for (int i = 0; i < DIM / 2; i++) held[i / 4][i % 4] *= weights.kept[PAGE_SIZE - 1];
#pragma unroll
  for (int n = 0; n < DIM / 8; n += 2) {
    load_tiles<true>(b, page.tokens[lane % 16].key + n * 8 + lane / 16 * 8);
    mma(held[n], a, b[0], b[1]), mma(held[n + 1], a, b[2], b[3]);
  }
}

KERNEL(THREADS) recur_pages(const float* mixed, const PageWeights* weights, float* states, const int* sources,
                            const int* bounds, const int* positions, const int* by_pages, float* results) {
  begin_overlap();
  const PagedChunk chunk(bounds, blockIdx.z, positions, by_pages);
  if (!chunk.pages) return wait_for_input();
  const int head = blockIdx.y, first_row = head * DIM + blockIdx.x * ROWS;
  const int own_row = first_row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;  // and the eighth after it
  const auto pair_in = [&](int state, int i) -> float2& {
    return ((float2*)(states + state * STATE_SIZE + (own_row + i % 2 * 8) * DIM))[i / 2 * 4 + threadIdx.x % 4];
  };
  Held held = {};
  if (const int source = sources[chunk.begin]; source != NO_STATE)
#pragma unroll
    for (int i = 0; i < DIM / 4; i++) held[i / 2][i % 2 * 2] = pair_in(source, i).x, held[i / 2][i % 2 * 2 + 1] = pair_in(source, i).y;

  DYNAMIC_SHARED(Page, runs);
  const auto fetch = [&](int page) {
    if (page >= chunk.pages) return;
    const u16* own = halves_of(mixed, chunk.nearest_row(page, threadIdx.x / SHARING));
    auto& token = runs[page % (2 * RUN)].tokens[threadIdx.x / SHARING];
    copy<SHARING>(token.query, own + key_head_of(head) * DIM);
    copy<SHARING>(token.key, own + (KEY_HEADS + key_head_of(head)) * DIM);
    copy<SHARING>(token.values, own + 2 * KEY_HEADS * DIM + first_row);
    copy<THREADS>(runs[page % (2 * RUN)].weights, weights + (size_t)(chunk.first_weights + page) * VALUE_HEADS + head);
  };
  wait_for_input();

#pragma unroll 1
  for (int page = -RUN; page < chunk.pages; page++) {
    if (page % RUN == 0) {
      wait_for_copies();
      __syncthreads();
#pragma unroll
      for (int i = 0; i < RUN; i++) fetch(page + RUN + i);
    }
    if (page < 0) continue;
    const Page& own = runs[page % (2 * RUN)];
    ByToken found = {};
    advance(held, own, found);
#pragma unroll
    for (int i = 0; i < 8; i++)
      if (chunk.has(page, token_of(i)))
        results[(size_t)chunk.row(page, token_of(i)) * WIDTH + own_row + i % 4 / 2 * 8] = found[i / 4][i % 4];
    if (const int target = own.weights.target; target != NO_STATE)
#pragma unroll
      for (int i = 0; i < DIM / 4; i++) pair_in(target, i) = {held[i / 2][i % 2 * 2], held[i / 2][i % 2 * 2 + 1]};
  }
}
