// Temperature, top-p, min-p and the draw, without sorting, from what run_heats.cu has found.
// One block a row.
//
// The winner is inside top-p if the likelier tokens weigh less than that. If they do not, or if it
// is below min-p, it is cut, and so is everything less likely; the first among the likelier ones is
// tried next. One pass finds both that weight and that token, and only heats that have such tokens
// are run again.
#include <heat.cuh>

struct Result { int winner; float mass; };

// Of the heats with a logit above `cut`. The mass is relative to `top`.
INLINE Result final_of(const Heat* heats, int heat_count, const Settings& settings, Leader top, float cut) {
  Leader leader{0, top.id};
  float mass = 0;
  for (int i = threadIdx.x; i < heat_count; i += blockDim.x) {
    const Heat heat = heats[i];
    if (heat.top.merit <= cut) continue;
    const float gap = heat.top.merit - top.merit;
    leader = better(leader, {heat.winner.merit * weight_of(gap, settings.temperature), heat.winner.id});
    mass += heat.mass * weight_of(gap, settings.cut_temperature);
  }
  return {block_leader(leader).id, block_sum(mass)};
}

INLINE int sample(Heat* heats, int heat_count, const float* row, int count, const Settings& settings, Leader top) {
  auto [winner, whole_mass] = final_of(heats, heat_count, settings, top, -infinity());
  for (float cut = row[winner]; cut < top.merit; cut = row[winner]) {
    const bool is_likely = weight_of(cut - top.merit, settings.cut_temperature) >= settings.min_p;
    if (is_likely && settings.top_p == 1) break;
    for (int i = threadIdx.x / 32; i < heat_count; i += blockDim.x / 32)
      if (heats[i].top.merit > cut) run_heat(heats, i, row, count, settings, cut);
    __syncthreads();
    const Result likelier = final_of(heats, heat_count, settings, top, cut);
    if (is_likely && likelier.mass < settings.top_p * whole_mass) break;
    winner = likelier.winner;
  }
  return winner;
}

KERNEL(1024) draw(const float* logits, int stride, int count, const Settings* table, Heat* heats, int heat_count,
                  int* ids) {
  begin_overlap();
  wait_for_input();
  const size_t row = blockIdx.x;
  const Settings settings = table[row];
  heats += row * heat_count;

  Leader top{-infinity(), 0};
  for (int i = threadIdx.x; i < heat_count; i += blockDim.x) top = better(top, heats[i].top);
  top = block_leader(top);
  int winner = fabsf(top.merit) < infinity() ? top.id : -1;
  if (winner >= 0 && settings.temperature > 0) winner = sample(heats, heat_count, logits + row * stride, count, settings, top);
  if (threadIdx.x == 0) ids[row] = winner;
}
