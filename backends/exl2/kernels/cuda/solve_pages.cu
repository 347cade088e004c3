// Finds the PageWeights of delta_page.cuh. A warp takes one value head of one page.
// Grid: (VALUE_HEADS / WARPS, at least the pages of all chunks).
#include <delta_page.cuh>

constexpr int WARPS = 4;

// A page's square matrix as the results of two mma: entry i is in row_of(i) and column_of(i).
typedef float Square[2][4];

INLINE int row_of(int i) { return threadIdx.x % 32 / 4 + i % 4 / 2 * 8; }
INLINE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

INLINE uint4 transposed_operands(const Square& m) {
  return {to_pair(m[0][0], m[0][1]), to_pair(m[1][0], m[1][1]), to_pair(m[0][2], m[0][3]), to_pair(m[1][2], m[1][3])};
}

// Adds 32 dimensions of each pair of tokens' product. A lane has eight of those, for two tokens.
INLINE void add_products(Square& sums, const uint4 (&rows)[2], const uint4 (&columns)[2]) {
#pragma unroll
  for (int n = 0; n < 2; n++) {
    mma(sums[n], {rows[0].x, rows[1].x, rows[0].y, rows[1].y}, columns[n].x, columns[n].y);
    mma(sums[n], {rows[0].z, rows[1].z, rows[0].w, rows[1].w}, columns[n].z, columns[n].w);
  }
}

KERNEL(WARPS * 32) solve_pages(const float* mixed, const Rates* rates, const int* bounds, const int* positions,
                               const int* by_pages, int tokens, PageWeights* all_weights) {
  begin_overlap();
  int index = 0;
  while (bounds[index + 1] < tokens && bounds[index + 1] / PAGE_SIZE + 2 * (index + 1) <= blockIdx.y) index++;
  const PagedChunk chunk(bounds, index, positions, by_pages);
  const int page = blockIdx.y - chunk.first_weights, lane = threadIdx.x % 32, token = lane % PAGE_SIZE;
  // Warps beyond the last head repeat it.
  const int head = min(blockIdx.x * WARPS + threadIdx.x / 32, VALUE_HEADS - 1);
  wait_for_input();
  if (page < 0 || page >= chunk.pages) return;

  Rates own = rates[chunk.nearest_row(page, token) * VALUE_HEADS + head];
  if (!chunk.has(page, token)) own.beta = own.log_decay = 0;
  Square key_products = {}, reads = {}, changes;
#pragma unroll
  for (int piece = 0; piece < DIM / 8; piece += 4) {
    uint4 queries[2], keys[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint4* query = (const uint4*)(halves_of(mixed, chunk.nearest_row(page, row_of(2 * half))) + key_head_of(head) * DIM);
      queries[half] = query[piece + lane % 4], keys[half] = query[KEY_HEADS * DIM / 8 + piece + lane % 4];
    }
    add_products(key_products, keys, keys), add_products(reads, queries, keys);
  }

  float log_kept = own.log_decay;
#pragma unroll
  for (int distance = 1; distance < PAGE_SIZE; distance *= 2)
    if (const float earlier = __shfl_sync(WHOLE_WARP, log_kept, lane - distance); token >= distance) log_kept += earlier;
  // How much each token reads of what each earlier one wrote, by its key and by its query.
  __shared__ float squares[WARPS][2][PAGE_SIZE][PAGE_SIZE];
  auto &overlaps = squares[threadIdx.x / 32][0], &solved = squares[threadIdx.x / 32][1];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float between = __shfl_sync(WHOLE_WARP, log_kept, row_of(i)) - __shfl_sync(WHOLE_WARP, log_kept, column_of(i));
    const float decay = column_of(i) <= row_of(i) ? fast_exp2(between) : 0;
    overlaps[row_of(i)][column_of(i)] = decay * key_products[i / 4][i % 4];
    reads[i / 4][i % 4] *= decay;
  }
  __syncthreads();

  // A token writes beta times what is missing of its value. A lane substitutes forward in a column.
  float column[PAGE_SIZE];
#pragma unroll
  for (int row = 0; row < PAGE_SIZE; row++) {
    float missing = row == token;
#pragma unroll
    for (int earlier = 0; earlier < row; earlier++) missing -= overlaps[row][earlier] * column[earlier];
    solved[row][token] = column[row] = __shfl_sync(WHOLE_WARP, own.beta, row) * missing;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8; i++) changes[i / 4][i % 4] = solved[row_of(i)][column_of(i)];

  PageWeights& weights = all_weights[(size_t)blockIdx.y * VALUE_HEADS + head];
  weights.changes[lane] = transposed_operands(changes), weights.reads[lane] = transposed_operands(reads);
  weights.kept[token] = fast_exp2(log_kept);
  weights.carried[token] = fast_exp2(__shfl_sync(WHOLE_WARP, log_kept, PAGE_SIZE - 1) - log_kept);
  if (lane == PAGE_SIZE - 1) weights.target = own.target;
}
