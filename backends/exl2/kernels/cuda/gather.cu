// out = x[:, columns]. With GATES, out is multiplied by the sigmoid of that instead.
// Grid: (tokens, columns / (8 * THREADS)).
#include <common.cuh>

constexpr int THREADS = 128;

// `columns` and a row of `out` have `pieces` pieces of eight.
KERNEL(THREADS) gather(const u16* x, int stride, const int4* columns, int pieces, uint4* out) {
  begin_overlap();
  const int piece = blockIdx.y * THREADS + threadIdx.x;
  if (piece >= pieces) return;
  const int4 a = columns[2 * piece], b = columns[2 * piece + 1];
  const int sources[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  wait_for_input();
  uint4& own = out[(size_t)blockIdx.x * pieces + piece];
  float values[8];
  if (GATES) to_floats(values, own);
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float selected = to_float(x[(size_t)blockIdx.x * stride + sources[i]]);
    values[i] = GATES ? values[i] * sigmoid(selected) : selected;
  }
  own = to_halves(values);
}
