// Rules out the tokens whose bits are clear. A row of the table ends in the row of logits that it
// is for. Grid: (size / 1024, rows of the table).
#include <common.cuh>

KERNEL(1024) mask(float* logits, int stride, int size, const u32* table, int words) {
  begin_overlap();
  wait_for_input();
  const u32* bits = table + (size_t)blockIdx.y * words;
  const int token = blockIdx.x * blockDim.x + threadIdx.x;
  if (token < size && !(bits[token / 32] >> token % 32 & 1))
    logits[(size_t)bits[words - 1] * stride + token] = __int_as_float(0xFF800000);
}
