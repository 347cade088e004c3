// y = x @ W + bias on tensor cores, straight from packed weights, for up to three matrices at once.
//
// A block takes 8 * TOKEN_TILES tokens and one or two strips, and has a warp for each of a strip's
// shares (see product.cuh).
// Grid: (tokens / (8 * TOKEN_TILES), strips / strips_per_block).
//
// With EXPERTS, a block's tokens and matrices are those of tiles[blockIdx.x]. With CROWDED a
// block takes fewer registers, so that half as many again fit on a multiprocessor.
#include <product.cuh>

struct Cursor {
  const char* strip;
  int slab;            // the next that this warp takes
  int segment_offset;  // where the current width starts in the strip
};

template <int SEGMENT>
INLINE void multiply_segment(Sums& sums, Cursor& at, const Packed& matrix, const uint4* x,
                             const u32 (&own)[TOKEN_TILES], int lane, int stride, int lookahead) {
  constexpr int BITS = width_of(SEGMENT), BYTES = slab_bytes(BITS);
  if (!occurs(BITS)) return;
  const int begin = SEGMENT ? matrix.ends[SEGMENT ? SEGMENT - 1 : 0] : 0;
  const int end = matrix.ends[SEGMENT];
#pragma unroll 1
  for (; at.slab < end; at.slab += stride) {
    const u32 offset = at.segment_offset + (at.slab - begin) * BYTES;
    const Slab<BITS> weights(at.strip, offset, at.slab, lane);
    const uint4* rows = x + (u32)first_row(at.slab, matrix.rows) / 8;
    const int ahead = min(BYTES, matrix.strip_bytes - (int)offset - lookahead);
    // The first slab arrives during this wait, and later waits cost nothing. A warp without slabs
    // never waits: the barrier in `write_results` keeps it from writing early.
    wait_for_input();
    if (ahead > 0) warp_prefetch(at.strip + offset + lookahead, ahead);
#pragma unroll
    for (int unit = 0; unit < 4; unit++) {
      uint4 inputs[TOKEN_TILES];
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; t++) inputs[t] = (rows + own[t])[unit * 4];
#pragma unroll
      for (int tile = 0; tile < 2; tile++) {
        const u32 scales = weights.scales(unit, tile);
#pragma unroll
        for (int step = 0; step < 2; step++) {
          u32 a[4];
          weights.decode(a, unit, tile, step, scales);
#pragma unroll
          for (int t = 0; t < TOKEN_TILES; t++) {
            const uint4& b = inputs[t];
            mma(sums[tile][t], a, step ? b.z : b.x, step ? b.w : b.y);
          }
        }
      }
    }
  }
  at.segment_offset += (end - begin) * BYTES;
}

KERNEL(CROWDED ? 768 : 512, 1)
multiply(const __grid_constant__ Product given, const uint4* x, void* y, int tokens,
         const Product* experts, const ExpertTile* tiles) {
  begin_overlap();
  // Blocks that start early go wherever there is room. With room for more than their share, some
  // multiprocessors would get half as many again, and the product would wait for those.
  if (!CROWDED) claim_128_registers(tokens < 0);
  const int height = tokens;
  int first_token = blockIdx.x * TOKEN_TILES * 8, expert = 0;
  if (EXPERTS) {  // the tiles are there before the input is: see `begin_overlap_after_input`
    const ExpertTile& tile = tiles[blockIdx.x];
    expert = __ldcg(&tile.expert), first_token = __ldcg(&tile.begin), tokens = __ldcg(&tile.end);
    if (first_token == tokens) return;
  }
  const Product& product = EXPERTS ? experts[expert] : given;
  // The shuffle tells the compiler that all lanes agree, so it keeps addresses out of their registers.
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  const int paired = product.strips_per_block - 1;  // 0 or 1, so it serves as a shift and a mask
  const int share = warp >> paired, shares = warps >> paired;

  int strip = (blockIdx.y << paired) + (warp & paired);
  const int which = find_matrix(product, strip);
#if EXPERTS
  const Packed matrix = product.matrices[which];  // or every slab would load it again
#else
  const Packed& matrix = product.matrices[which];
#endif
  x = input_of(matrix, which, x, height);
  Cursor at{matrix.data + (size_t)strip * matrix.strip_bytes, share, matrix.header_bytes};

  const int early = min(matrix.header_bytes + product.lookahead, matrix.strip_bytes);
  for (int from = share * 2048; from < early; from += shares * 2048)
    warp_prefetch(at.strip + from, min(2048, early - from));

  u32 own[TOKEN_TILES];  // where in x this lane's inputs start
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; t++)
    own[t] = min(first_token + t * 8 + lane / 4, tokens - 1) * (matrix.rows / 8) + lane % 4;
  Sums sums = {};
  multiply_segment<0>(sums, at, matrix, x, own, lane, shares, product.lookahead);
  multiply_segment<1>(sums, at, matrix, x, own, lane, shares, product.lookahead);
  multiply_segment<2>(sums, at, matrix, x, own, lane, shares, product.lookahead);
  multiply_segment<3>(sums, at, matrix, x, own, lane, shares, product.lookahead);
  multiply_segment<4>(sums, at, matrix, x, own, lane, shares, product.lookahead);
  multiply_segment<5>(sums, at, matrix, x, own, lane, shares, product.lookahead);
  write_results<RUN>(sums, matrix.gain, product, paired, warp, first_token, tokens, y);
}
