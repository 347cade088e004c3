// Copies each token to the rows that route.cu gave it, in its experts' orders of columns.
// Grid: (choices).
#include <common.cuh>

// A token has `pieces` pieces of eight inputs. `orders` is [experts, width].
KERNEL(256) spread(const uint4* x, int pieces, int per_token, const int* experts, const int* rows,
                   const int4* orders, uint4* out) {
  begin_overlap_after_input();
  DYNAMIC_SHARED(u16, token);  // where scattered reads are cheap
  const int choice = blockIdx.x;
  x += (size_t)(choice / per_token) * pieces;
  orders += (size_t)experts[choice] * pieces * 2;
  out += (size_t)rows[choice] * pieces;
  for (int i = threadIdx.x; i < pieces; i += blockDim.x) ((uint4*)token)[i] = x[i];
  __syncthreads();
  const auto pair = [&](int first, int second) { return token[first] | (u32)token[second] << 16; };
  for (int i = threadIdx.x; i < pieces; i += blockDim.x) {
    const int4 a = orders[2 * i], b = orders[2 * i + 1];
    out[i] = uint4{pair(a.x, a.y), pair(a.z, a.w), pair(b.x, b.y), pair(b.z, b.w)};
  }
}
