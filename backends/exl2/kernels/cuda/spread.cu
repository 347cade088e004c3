// Copies each token to the rows that route.cu gave it, in its experts' orders of columns.
// Grid: (width / 512, choices).
#include <common.cuh>

KERNEL(256) spread(const u16* x, int width, int per_token, const int* experts, const int* rows,
                   const int* orders, u32* out) {  // `orders` is [experts, width]
  begin_overlap();
  wait_for_input();
  const int choice = blockIdx.y, pair = blockIdx.x * blockDim.x + threadIdx.x;
  if (2 * pair >= width) return;
  const u16* token = x + (size_t)(choice / per_token) * width;
  const int* order = orders + (size_t)experts[choice] * width + 2 * pair;
  out[(size_t)rows[choice] * (width / 2) + pair] = token[order[0]] | (u32)token[order[1]] << 16;
}
