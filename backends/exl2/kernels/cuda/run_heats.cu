// Runs every heat of each row's race, a warp for each, so that draw.cu need not read the whole row.
// Grid: (rows, heats / WARPS).
#include <heat.cuh>

constexpr int WARPS = 4;

// `heats` is [rows][heat_count].
KERNEL(WARPS * 32) run_heats(const float* logits, int stride, int count, const Settings* table, Heat* heats,
                             int heat_count) {
  begin_overlap();
  wait_for_input();
  const size_t row = blockIdx.x;
  if (const int index = blockIdx.y * WARPS + threadIdx.x / 32; index < heat_count)
    run_heat(heats + row * heat_count, index, logits + row * stride, count, table[row], -infinity());
}
