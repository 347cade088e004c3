// Finishes a product whose runs (see product.cuh) multiply_hopper.cu has left apart.
// Grid: (tokens, columns / 1024).
#include <quads.cuh>

constexpr int MOST_RUNS = 4;

// `runs` is [count, tokens, quads], and a quad is four columns.
KERNEL(256) add_runs(const float4* runs, int count, int quads, const u16* bias, void* y, int as_floats) {
  begin_overlap();
  const int quad = blockIdx.y * 256 + threadIdx.x, index = blockIdx.x * quads + quad;
  wait_for_input();
  if (quad >= quads) return;
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < MOST_RUNS; i++) {
    const float4 run = i < count ? runs[i * gridDim.x * quads + index] : float4{};
    sum = {sum.x + run.x, sum.y + run.y, sum.z + run.z, sum.w + run.w};
  }
  write_quad(y, index, with_bias(sum, bias, 4 * quad), as_floats);
}
