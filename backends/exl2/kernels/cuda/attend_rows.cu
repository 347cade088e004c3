// Paged attention in which every row is a query of its own: replies, and their draft tokens.
//
// A block serves up to eight query heads that share a key-value head, and its WARPS take a page
// each, straight from global memory into mma operands. A long context is cut into up to MAX_SPLITS
// parts, and the block that finishes last joins them. The cuts depend on the row's length alone,
// so its result is the same in any batch.
#include <cache.cuh>

constexpr int GROUP = HEADS / KV_HEADS, GROUP_TILES = (GROUP + 7) / 8;
constexpr int TILE_HEADS = GROUP < 8 ? GROUP : 8;
// The sums of a wider head would not fit in registers, so each of the WARPS is then several, which
// each take a part of the dimensions.
constexpr int PARTS = (VALUE_DIM + 255) / 256, THREADS = WARPS * PARTS * 32;
constexpr int KEY_PIECES = (HEAD_DIM + 31) / 32 / PARTS, VALUE_PIECES = (VALUE_DIM + 63) / 64 / PARTS;
constexpr int SPLIT_PAGES = (HEAD_DIM > 128 ? 2 : 4) * WARPS;  // fewer would cost more to join than they save
// Such pages need so few registers that a second block can fill the waits, which beats a prefetch.
constexpr bool IS_LIGHT = QUANTISED && HEAD_DIM <= 128;
// A partial result: the weighted sum of values, then the largest score and the sum of weights.
constexpr int PARTIAL = VALUE_DIM + 4, LARGEST = VALUE_DIM, WEIGHT = VALUE_DIM + 1;

INLINE bool exists(int piece) { return HEAD_DIM % 64 == 0 || piece < (HEAD_DIM + 7) / 8; }

// A thread joins DIMS dimensions of a head at once, 32 apart, so that it waits for memory less often.
__device__ constexpr int dims_at_once(int most) {
  return most == 1 || (VALUE_DIM % (32 * most) == 0 && most * THREADS <= TILE_HEADS * VALUE_DIM) ? most : dims_at_once(most / 2);
}
constexpr int DIMS = dims_at_once(8), HEAD_ITEMS = VALUE_DIM / DIMS;

INLINE int first_dim_of(int item) { return item % HEAD_ITEMS / 32 * 32 * DIMS + item % HEAD_ITEMS % 32; }

struct Joined { float values[DIMS], largest, weight; };

// Joins `count` partial results, which lie one behind the other, from dimension `dim` on.
template <int AT_ONCE, typename Load>
INLINE Joined join(const float* partials, int count, int dim, Load load) {
  Joined all{{}, NO_SCORE, 0};
  for (int first = 0; first < count; first += AT_ONCE) {
    Joined parts[AT_ONCE];
    float largest = all.largest;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const float* part = partials + (first + i) * PARTIAL;
      const bool is_there = first + i < count;
#pragma unroll
      for (int j = 0; j < DIMS; j++) parts[i].values[j] = is_there ? load(part + dim + 32 * j) : 0;
      parts[i].largest = is_there ? load(part + LARGEST) : NO_SCORE, parts[i].weight = is_there ? load(part + WEIGHT) : 0;
      largest = fmaxf(largest, parts[i].largest);
    }
    const float kept = fast_exp2(all.largest - largest);
    all.largest = largest, all.weight *= kept;
#pragma unroll
    for (float& value : all.values) value *= kept;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const float factor = fast_exp2(parts[i].largest - largest);
      all.weight += parts[i].weight * factor;
#pragma unroll
      for (int j = 0; j < DIMS; j++) all.values[j] += parts[i].values[j] * factor;
    }
  }
  return all;
}

// Two warps each have a part of the same scores. They take two buffers in turn, so one barrier will do.
INLINE void add_other_part(float (&products)[2][4], int turn) {
  static_assert(PARTS <= 2);
  __shared__ float4 parts[2][THREADS];
  parts[turn][threadIdx.x] = {products[0][0], products[0][1], products[1][0], products[1][1]};
  sync_team(threadIdx.x / 64, 64);
  const float4 other = parts[turn][threadIdx.x ^ 32];
  products[0][0] += other.x, products[0][1] += other.y, products[1][0] += other.z, products[1][1] += other.w;
}

// A team of `sharing` blocks serves a row. This block is the one numbered `share` in its team.
INLINE void attend_row(int row, int team, int sharing, int share, const u16* queries, int query_stride,
                       const char* keys, const char* values, const int* positions, int sees_to,
                       const int* page_starts, const int* all_pages, int window, float scale, float cap,
                       const float* sinks, const int* places, u16* out, float* split_results, int* splits_done) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 / PARTS, g = lane / 4, t = lane % 4;
  const int part = threadIdx.x / 32 % PARTS, first_dim = part * VALUE_PIECES * 64, first_piece = part * KEY_PIECES * 4 + t;
  const int kv_head = blockIdx.x / GROUP_TILES, first_head = kv_head * GROUP + blockIdx.x % GROUP_TILES * 8;
  const int heads = min(TILE_HEADS, (kv_head + 1) * GROUP - first_head);
  const int newest = max(positions[row], sees_to), oldest = max(positions[row] + 1 - window, 0);
  const int* pages = all_pages + page_starts[row];
  const int first_page = oldest / PAGE_SIZE, page_count = newest / PAGE_SIZE + 1 - first_page;
  const int splits = min((page_count + SPLIT_PAGES - 1) / SPLIT_PAGES, MAX_SPLITS);
  if (share >= splits) return;

  const auto split_start = [&](int split) { return first_page + page_count * split / splits; };
  const auto piece_at = [&](const char* cache, int page, int token, int piece) {
    const char* vector = cache + vector_offset(page * PAGE_SIZE + token, kv_head);
    return exists(piece) ? load_piece(vector, piece) : uint4{};
  };
  const auto prefetch_page = [&](int index) {
    const char* vector = (lane < 16 ? keys : values) + vector_offset(pages[index] * PAGE_SIZE + lane % 16, kv_head);
#pragma unroll
    for (int at = 0; at < VECTOR_BYTES; at += 128) prefetch_line(vector + at);
  };
  for (int index = split_start(share) + warp, turn = 0; turn < 2; index += WARPS, turn++)
    if (index < split_start(share + 1)) prefetch_page(index);
  const auto write = [&](int head, int dim, const Joined& result) {
    const float weight = with_sink<SINKS>(result.weight, sinks, first_head + head, result.largest);
    int columns[DIMS];
#pragma unroll
    for (int j = 0; j < DIMS; j++) {
      const int column = (first_head + head) * VALUE_DIM + dim + 32 * j;
      columns[j] = places ? __ldg(places + column) : column;
    }
#pragma unroll
    for (int j = 0; j < DIMS; j++) {
      float value[1] = {result.values[j] / weight};
      if (QUANTISED) hadamard(value);
      out[(size_t)row * HEADS * VALUE_DIM + columns[j]] = to_half(value[0]);
    }
  };
  if (places && threadIdx.x == 0) prefetch(places + first_head * VALUE_DIM, heads * VALUE_DIM * 4);
  wait_for_input();

  // Scores are Q @ K.T with head g in row g. Only sums over dimensions matter, so each lane takes
  // the 16 bytes that are cheapest to load.
  uint4 query[KEY_PIECES];
  const u16* own_query = queries + (size_t)row * query_stride + (first_head + min(g, heads - 1)) * HEAD_DIM;
#pragma unroll
  for (int i = 0; i < KEY_PIECES; i++)
    query[i] = exists(first_piece + i * 4) ? load_halves(own_query, first_piece + i * 4) : uint4{};

  __shared__ float warp_results[TILE_HEADS][WARPS][PARTIAL];
  __shared__ int done_before;
  float* own_results = split_results + ((size_t)team * HEADS + first_head) * MAX_SPLITS * PARTIAL;

  for (int split = share; split < splits; split += sharing) {
    float largest = NO_SCORE, weight = 0;  // of head g
    float sums[VALUE_PIECES][4][4] = {};   // V.T @ P.T: two dimensions by heads 2t and 2t + 1
    const int end = split_start(split + 1);
    for (int index = split_start(split) + warp; index < end; index += WARPS) {
      // Slots beyond the newest token hold anything, NaN included, so they are never read.
      const int page = pages[index], last = newest - index * PAGE_SIZE;
      uint4 key[2][KEY_PIECES], value[4][VALUE_PIECES];
#pragma unroll
      for (int half = 0; half < 2; half++)
#pragma unroll
        for (int i = 0; i < KEY_PIECES; i++)
          key[half][i] = piece_at(keys, page, min(half * 8 + g, last), first_piece + i * 4);
#pragma unroll
      for (int k = 0; k < 4; k++)
#pragma unroll
        for (int i = 0; i < VALUE_PIECES; i++)
          value[k][i] = piece_at(values, page, min(k / 2 * 8 + 2 * t + k % 2, last), (VALUE_AT + first_dim) / 8 + i * 8 + g);
      if (!IS_LIGHT && index + 2 * WARPS < end) prefetch_page(index + 2 * WARPS);

      float products[2][4] = {}, scores[4], page_largest = largest;
#pragma unroll
      for (int i = 0; i < KEY_PIECES; i++)
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const uint4 b = decode_piece(key[half][i]);
          mma(products[half], {query[i].x, 0, query[i].y, 0}, b.x, b.y);
          mma(products[half], {query[i].z, 0, query[i].w, 0}, b.z, b.w);
        }
      if (PARTS > 1) add_other_part(products, index / WARPS % 2);
#pragma unroll
      for (int k = 0; k < 4; k++) {
        const int position = index * PAGE_SIZE + k / 2 * 8 + 2 * t + k % 2;
        const bool visible = position >= oldest && position <= newest;
        scores[k] = visible ? capped<CAPPED>(products[k / 2][k % 2] * scale, cap) * LOG2_E : 2 * NO_SCORE;
        page_largest = fmaxf(page_largest, scores[k]);
      }
      page_largest = row_max(page_largest);
      const float kept = fast_exp2(largest - page_largest);
      largest = page_largest, weight *= kept;
#pragma unroll
      for (int k = 0; k < 4; k++) weight += scores[k] = fast_exp2(scores[k] - largest);

      const u32 early = to_pair(scores[0], scores[1]), late = to_pair(scores[2], scores[3]);
      const float kept_even = __shfl_sync(WHOLE_WARP, kept, 8 * t);
      const float kept_odd = __shfl_sync(WHOLE_WARP, kept, 8 * t + 4);
#pragma unroll
      for (int k = 0; k < 4; k++)
#pragma unroll
        for (int i = 0; i < VALUE_PIECES; i++) value[k][i] = decode_piece(value[k][i]);
#pragma unroll
      for (int i = 0; i < VALUE_PIECES; i++)
#pragma unroll
        for (int w = 0; w < 4; w++) {
          float (&c)[4] = sums[i][w];
          c[0] *= kept_even, c[1] *= kept_odd, c[2] *= kept_even, c[3] *= kept_odd;
          const u32 v0 = word_of(value[0][i], w), v1 = word_of(value[1][i], w);
          const u32 v2 = word_of(value[2][i], w), v3 = word_of(value[3][i], w);
          mma(c, {__byte_perm(v0, v1, 0x5410), __byte_perm(v0, v1, 0x7632),
                  __byte_perm(v2, v3, 0x5410), __byte_perm(v2, v3, 0x7632)}, early, late);
        }
    }

    weight = row_sum(weight);
    if (split != share) __syncthreads();
    if (t == 0 && g < heads && !first_dim)
      warp_results[g][warp][LARGEST] = largest, warp_results[g][warp][WEIGHT] = weight;
#pragma unroll
    for (int i = 0; i < VALUE_PIECES; i++)
#pragma unroll
      for (int e = 0; e < 16; e++) {
        const int head = 2 * t + e % 2, dim = first_dim + i * 64 + g * 8 + e / 2;
        if (head < heads && dim < VALUE_DIM) warp_results[head][warp][dim] = sums[i][e / 4][e % 4];
      }
    __syncthreads();
    for (int item = threadIdx.x; item < heads * HEAD_ITEMS; item += THREADS) {
      const int head = item / HEAD_ITEMS, dim = first_dim_of(item);
      const Joined result = join<WARPS>(warp_results[head][0], WARPS, dim, [](const float* p) { return *p; });
      if (splits == 1) {
        write(head, dim, result);
      } else {
        float* own = own_results + (head * MAX_SPLITS + split) * PARTIAL;
#pragma unroll
        for (int j = 0; j < DIMS; j++) own[dim + 32 * j] = result.values[j];
        if (dim == 0) own[LARGEST] = result.largest, own[WEIGHT] = result.weight;
      }
    }
  }
  if (splits == 1) return;

  const int blocks = min(sharing, splits);
  int* done = splits_done + team * gridDim.x + blockIdx.x;
  if (blocks > 1) __threadfence();
  __syncthreads();
  if (blocks > 1) {
    if (threadIdx.x == 0) done_before = atomicAdd(done, 1);
    __syncthreads();
    if (done_before < blocks - 1) return;
    if (threadIdx.x == 0) *done = 0;
    __threadfence();
  }
  for (int item = threadIdx.x; item < heads * HEAD_ITEMS; item += THREADS) {
    const int head = item / HEAD_ITEMS, dim = first_dim_of(item);
    write(head, dim, join<8>(own_results + head * MAX_SPLITS * PARTIAL, splits, dim,
                             [](const float* p) { return __ldcg(p); }));
  }
}

// Grid: (KV_HEADS * GROUP_TILES, any number). Spare blocks make the teams larger, and with too few
// each block takes several rows in turn.
KERNEL(THREADS, IS_LIGHT ? 2 : 1)
attend_rows(const u16* queries, int query_stride, int rows,
            const int* replies,  // unless it is null, only so many of the rows are wanted
            const char* keys, const char* values, const int* positions,
            int sees_to,  // a position that earlier rows see up to as well: an image's last
            const int* page_starts, const int* all_pages, int window,
            float scale, float cap, const float* sinks, const int* places, u16* out,
            float* split_results,  // [teams][HEADS][MAX_SPLITS][PARTIAL]
            int* splits_done) {    // [teams][gridDim.x]; zero before and after
  begin_overlap();
  if (replies) rows = *replies;
  if (rows == 0 && blockIdx.y == 0) wait_for_input();
  const int sharing = min(max((int)gridDim.y / max(rows, 1), 1), MAX_SPLITS), team = blockIdx.y / sharing;
#pragma unroll 1
  for (int row = team; row < rows; row += gridDim.y) {
    if (row != team) __syncthreads();
    attend_row(row, team, sharing, blockIdx.y % sharing, queries, query_stride, keys, values, positions, sees_to,
               page_starts, all_pages, window, scale, cap, sinks, places, out, split_results, splits_done);
  }
}
