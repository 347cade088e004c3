// y = x @ W + bias on tensor cores, straight from packed weights, for up to three matrices at once.
//
// A block takes 8 * TOKEN_TILES tokens and one or two strips. A strip's warps take its slabs in
// turn, and their sums are added in a fixed order, so a token's result is the same in any batch.
// Grid: (tokens / (8 * TOKEN_TILES), strips / strips_per_block).
//
// With EXPERTS, a block's tokens and matrices are those of tiles[blockIdx.x].
#include <slab.cuh>

enum Output { HALVES, FLOATS, GATED };  // GATED gives activation(x @ W0) * (x @ W1)

// Mirrored by Product in product.py.
struct Product {
  Packed matrices[3];
  const u16* bias;  // for all the matrices side by side, or null
  int columns;      // of y
  int output;
  int activation;
  int strips_per_block;
  int lookahead;  // bytes of a strip to keep on their way into the L2 cache
};

constexpr int PADDED_STRIP = 36;  // floats; spreads the tokens over the banks of shared memory

struct Cursor {
  const char* strip;
  int slab;            // the next that this warp takes
  int segment_offset;  // where the current width starts in the strip
};

template <int SEGMENT>
INLINE void multiply_segment(float (&sums)[2][TOKEN_TILES][4], Cursor& at, const Packed& matrix,
                             const uint4* x, const u32 (&own)[TOKEN_TILES], int lane, int stride,
                             int lookahead) {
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

KERNEL(512, 1)
multiply(const __grid_constant__ Product given, const uint4* x, void* y, int tokens,
         const Product* experts, const ExpertTile* tiles) {
  begin_overlap();
  // Blocks that start early go wherever there is room. With room for more than their share, some
  // multiprocessors would get half as many again, and the product would wait for those.
  claim_128_registers(tokens < 0);
  int first_token = blockIdx.x * TOKEN_TILES * 8;
  if (EXPERTS) {
    wait_for_input();
    first_token = tiles[blockIdx.x].begin, tokens = tiles[blockIdx.x].end;
    if (first_token == tokens) return;
  }
  const Product& product = EXPERTS ? experts[tiles[blockIdx.x].expert] : given;
  // The shuffle tells the compiler that all lanes agree, so it keeps addresses out of their registers.
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  const int paired = product.strips_per_block - 1;  // 0 or 1, so it serves as a shift and a mask
  const int share = warp >> paired, shares = warps >> paired;

  int strip = (blockIdx.y << paired) + (warp & paired), which = 0;
  if (product.output == GATED) {
    which = strip % 2, strip /= 2;
  } else {
#pragma unroll
    for (int i = 0; i < 2; i++)
      if (which == i && strip >= product.matrices[i].strips) strip -= product.matrices[i].strips, which++;
  }
#if EXPERTS
  const Packed matrix = product.matrices[which];  // or every slab would load it again
#else
  const Packed& matrix = product.matrices[which];
#endif
  Cursor at{matrix.data + (size_t)strip * matrix.strip_bytes, share, matrix.header_bytes};

  const int early = min(matrix.header_bytes + product.lookahead, matrix.strip_bytes);
  for (int from = share * 2048; from < early; from += shares * 2048)
    warp_prefetch(at.strip + from, min(2048, early - from));

  u32 own[TOKEN_TILES];  // where in x this lane's inputs start
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; t++)
    own[t] = min(first_token + t * 8 + lane / 4, tokens - 1) * (matrix.rows / 8) + lane % 4;
  float sums[2][TOKEN_TILES][4] = {};
  wait_for_input();
  multiply_segment<0>(sums, at, matrix, x, own, lane, shares, product.lookahead);
  multiply_segment<1>(sums, at, matrix, x, own, lane, shares, product.lookahead);
  multiply_segment<2>(sums, at, matrix, x, own, lane, shares, product.lookahead);
  multiply_segment<3>(sums, at, matrix, x, own, lane, shares, product.lookahead);
  multiply_segment<4>(sums, at, matrix, x, own, lane, shares, product.lookahead);
  multiply_segment<5>(sums, at, matrix, x, own, lane, shares, product.lookahead);

  DYNAMIC_SHARED(float, partial);  // [warps][8 tokens][PADDED_STRIP]
  const auto total = [&](int local_strip, int token, int bias_column) {
    float sum = product.bias ? to_float(product.bias[bias_column]) : 0.f;
#pragma unroll 4
    for (int w = local_strip; w < warps; w += product.strips_per_block)
      sum += partial[(w * 8 + token) * PADDED_STRIP + lane];
    return sum;
  };
  const int wide = product.output == GATED ? 0 : paired;  // whether y gets two strips
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; t++) {
    if (t) __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; i++)
      partial[(warp * 8 + lane % 4 * 2 + i % 2) * PADDED_STRIP + i / 2 * 8 + lane / 4] =
          sums[i / 4][t][i % 4] * matrix.gain;
    __syncthreads();
    const int tile_start = first_token + t * 8;
    for (int item = warp; item >> wide < min(8, tokens - tile_start); item += warps) {
      const int token = item >> wide, local_strip = item & wide;
      const int column = ((blockIdx.y << wide) + local_strip) * 32 + lane;
      float value = total(local_strip, token, column);
      if (product.output == GATED)
        value = gated(value, total(1, token, product.columns + column), product.activation);
      const size_t index = (size_t)(tile_start + token) * product.columns + column;
      if (product.output == FLOATS) ((float*)y)[index] = value;
      else ((u16*)y)[index] = to_half(saturate(value));
    }
  }
}
