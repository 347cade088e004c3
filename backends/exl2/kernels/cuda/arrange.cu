// Copies a product's inputs into the order in which multiply_hopper.cu wants them in shared memory.
//
// That is [matrix][group][slab], each with two panels (see intrinsics.cuh) of the group's tokens. A
// lane's weights meet a whole piece of a unit's inputs (see packed.cuh), but these products give it
// one word of each piece. So each unit's four by four words are transposed.
// Grid: (groups * height / 32, slabs, inputs).
#include <packed.cuh>

// `x` is [inputs, tokens, rows]. Without `tiles`, a group is the next `height` tokens.
KERNEL(256) arrange(const u32* x, uint4* arranged, int tokens, int rows, int height, const ExpertTile* tiles) {
  begin_overlap();
  const int blocks = height / 32, group = blockIdx.x / blocks, groups = gridDim.x / blocks;
  const int piece = threadIdx.x % 16, row = blockIdx.x % blocks * 32 + threadIdx.x / 16;
  x += ((size_t)blockIdx.z * tokens * rows + first_row(blockIdx.y, rows)) / 2 + piece / 4 * 16 + piece % 4;
  const size_t slab = (size_t)(blockIdx.z * groups + group) * gridDim.y + blockIdx.y;
  arranged += ((slab * 2 + piece / 8) * height + row) * 8 + (piece ^ row) % 8;
  wait_for_input();
  const int first = tiles ? tiles[group].begin : group * height, end = tiles ? tiles[group].end : tokens;
  if (first + row >= end) return;  // the results of such rows are dropped, so they may hold anything
  uint4 pieces[2];
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const u32* own = x + (size_t)min(first + row + 16 * i, end - 1) * (rows / 2);
    pieces[i] = uint4{own[0], own[4], own[8], own[12]};
  }
  arranged[0] = pieces[0], arranged[16 * 8] = pieces[1];
}
