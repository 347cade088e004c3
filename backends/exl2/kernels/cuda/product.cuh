// What the kernels that multiply share: a product's description, and the order of its sums.
//
// A strip's slabs are dealt out in turn to `shares`. Each share's are accumulated in order. Then
// the shares are added in runs of RUN, then the runs, and last the bias. Neither the kernel nor the
// batch changes that, so a token always gets the same bits.
#pragma once
#include <slab.cuh>

enum Output { HALVES, FLOATS, GATED };  // GATED gives activation(x @ W0) * (x @ W1)

// Mirrored by Product in description.py.
struct Product {
  Packed matrices[3];
  const u16* bias;  // for all the matrices side by side, or null
  int columns;      // of y
  int output;
  int activation;
  int strips_per_block;  // of `multiply`
  int lookahead;         // bytes of a strip to keep on their way into the L2 cache
};

constexpr int RUN = 4;            // as in description.py
constexpr int PADDED_STRIP = 36;  // floats; spreads the tokens over the banks of shared memory

// A warp's strip of y for its block's tokens, as the results of its mma instructions.
typedef float Sums[2][TOKEN_TILES][4];

// Which matrix has the product's strip `strip`, which it changes to an index within that matrix.
INLINE int find_matrix(const Product& product, int& strip) {
  int which = 0;
  if (product.output == GATED) {
    which = strip % 2, strip /= 2;
  } else {
#pragma unroll
    for (int i = 0; i < 2; i++)
      if (which == i && strip >= product.matrices[i].strips) strip -= product.matrices[i].strips, which++;
  }
  return which;
}

// EXL3's matrices each have their own input, of `height` tokens. They lie one behind the other.
INLINE const uint4* input_of(const Packed& matrix, int which, const uint4* x, int height) {
  return PAIR_BITS ? x + (size_t)which * height * (matrix.rows / 8) : x;
}

// Adds up the warps' sums, times `gain`, and writes the block's part of y. The block has 2 ^ shift
// strips, which its warps take in turn. WARPS_PER_RUN of a strip's warps make up a run.
template <int WARPS_PER_RUN>
INLINE void write_results(const Sums& sums, float gain, const Product& product, int shift, int warp,
                          int first_token, int end_token, void* y) {
  DYNAMIC_SHARED(float, partial);  // [warps][8 tokens][PADDED_STRIP]
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  const auto total = [&](int own_strip, int token, int bias_column) {
    float sum = 0;
    for (int first = own_strip; first < warps; first += WARPS_PER_RUN << shift) {
      float run = 0;
#pragma unroll
      for (int i = 0; i < WARPS_PER_RUN; i++)
        if (const int w = first + (i << shift); w < warps) run += partial[(w * 8 + token) * PADDED_STRIP + lane];
      sum += run;
    }
    return product.bias ? sum + to_float(product.bias[bias_column]) : sum;
  };
  const int is_gated = product.output == GATED, y_shift = shift - is_gated;
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; t++) {
    if (t) __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; i++)
      partial[(warp * 8 + lane % 4 * 2 + i % 2) * PADDED_STRIP + column_of(i / 2, lane / 4)] =
          sums[i / 4][t][i % 4] * gain;
    __syncthreads();
    const int tile_start = first_token + t * 8;
    for (int item = warp; item >> y_shift < min(8, end_token - tile_start); item += warps) {
      const int token = item >> y_shift, y_strip = item - (token << y_shift);
      const int column = ((blockIdx.y << y_shift) + y_strip) * 32 + lane;
      if (column >= product.columns) continue;
      float value = total(y_strip << is_gated, token, column);
      if (is_gated) value = fused_gated<CLAMPED>(value, total(2 * y_strip + 1, token, product.columns + column), product.activation);
      const size_t index = (size_t)(tile_start + token) * product.columns + column;
      if (product.output == FLOATS) ((float*)y)[index] = value;
      else ((u16*)y)[index] = to_half(saturate(value));
    }
  }
}
