// The product of multiply.cu, to the bit, on Hopper's asynchronous tensor cores.
//
// The work is cut into jobs: four strips, for a group of 8 * TOKEN_TILES tokens. Each block takes
// one after another. Its last warpgroup copies slabs, and their inputs as arrange.cu has left them,
// into a ring of stages in shared memory. The other two each have one tile of all four strips. They
// take turns: one decodes its weights while the other multiplies.
//
// If that gives too few jobs, each takes a single run (see product.cuh), and add_runs.cu finishes.
// With EXPERTS, a group's tokens and matrices are those of its tile.
#define STAGED
#include <hopper.cuh>
#include <product.cuh>
#include <quads.cuh>

constexpr int TOKENS = 8 * TOKEN_TILES, STRIPS = 4, MULTIPLIERS = 256;
constexpr int INPUT_BYTES = TOKENS * SLAB_ROWS * 2, HEADER_PIECE = 32, STRIP_BYTES = 4544;
constexpr bool HAS_HEADER = !CODE_BITS || LEVELS == TABLE || LEVELS == FP4;
constexpr int BAND = 8;  // groups that work on the same weights at once, and share them in the L2 cache
constexpr int PITCH = 32 * STRIPS + 4;  // floats; spreads the tokens' results over the banks
constexpr int HAND_OVER = 6;  // of a slab's 8 products; the other warpgroup's then follow without a gap
enum Team { FIRST_TILE, SECOND_TILE, BOTH_TILES };
static_assert(HEADER_PIECE + slab_bytes(CODE_BITS ? CODE_BITS : 8) <= STRIP_BYTES);

typedef float Tile[TOKEN_TILES][4];
typedef u32 Operands[SLAB_ROWS / 16][4];

// Mirrored by Jobs in hopper_product.py.
struct Jobs { int groups, blocks_of_strips, splits, shares, stages; };

// A slab of each strip, on its way. It is filled, and then emptied, once in each lap of the ring.
struct alignas(1024) Stage {
  u16 inputs[2][TOKENS][64];
  char strips[STRIPS][STRIP_BYTES];  // the piece of its header that the slab needs, and the slab
  Barrier filled, emptied;
};
static_assert(sizeof(Stage) == 256 * TOKENS + 18 * 1024, "as in hopper_product.py");

struct Ring {
  Stage* stages;
  int count, next, lap;

  INLINE Stage& stage() const { return stages[next]; }

  INLINE void advance() {
    if (++next == count) next = 0, lap++;
  }
};

struct Job {
  int group, first_strip, split, first_token, end_token;
  const Product* product;

  INLINE Job(int index, const Jobs& jobs, const Product& given, int tokens, const Product* experts, const ExpertTile* tiles) {
    split = (u32)index % jobs.splits, index = (u32)index / jobs.splits;
    const int first_group = (u32)index / (BAND * jobs.blocks_of_strips) * BAND;
    const u32 within = index - first_group * jobs.blocks_of_strips, band = min(BAND, jobs.groups - first_group);
    group = first_group + within % band, first_strip = within / band * STRIPS;
    first_token = EXPERTS ? tiles[group].begin : group * TOKENS;
    end_token = EXPERTS ? tiles[group].end : min(first_token + TOKENS, tokens);
    product = EXPERTS ? experts + tiles[group].expert : &given;
  }

  // Which matrix has its strip `strip`, which this changes to an index within that matrix. Strips
  // beyond the product's last repeat it, and nobody reads their results.
  INLINE int find(int& strip) const {
    strip = min(first_strip + strip, (product->columns / 32 << (product->output == GATED)) - 1);
    return find_matrix(*product, strip);
  }

  INLINE int end_share(const Jobs& jobs, int slabs) const {
    return min(jobs.splits > 1 ? (split + 1) * RUN : jobs.shares, slabs);
  }
};

enum Cargo { INPUTS, SLABS, HEADERS };  // what each of the copying warps takes, a strip in each lane

INLINE void copy_job(Ring& ring, const Job& job, const Jobs& jobs, Cargo cargo, const char* arranged) {
  const int lane = threadIdx.x % 32;
  int strip = lane;
  const int which = job.find(strip);
  const Packed matrix = job.product->matrices[which];
  const int slabs = matrix.ends[5], end_share = job.end_share(jobs, slabs);
  // EXL3's matrices each have their own input. Their strips come in fours.
  const size_t inputs = (PAIR_BITS ? which * jobs.groups : 0) + job.group;
  const char* from = cargo == INPUTS ? arranged + inputs * slabs * INPUT_BYTES : matrix.data + (size_t)strip * matrix.strip_bytes;
  const int to = cargo == INPUTS ? 0 : INPUT_BYTES + lane * STRIP_BYTES + (cargo == SLABS) * HEADER_PIECE;
  for (int share = job.split * RUN; share < end_share; share++)
#pragma unroll 1
    for (int slab = share; slab < slabs; slab += jobs.shares, ring.advance()) {
      int offset = slab * INPUT_BYTES, bytes = INPUT_BYTES;
      if (cargo == SLABS) bytes = slab_bytes(find_slab(matrix, slab, offset));
      if (cargo == HEADERS) offset = CODE_BITS ? 0 : (slab >> 2) * HEADER_PIECE, bytes = HEADER_PIECE;
      Stage& stage = ring.stage();
      if (ring.lap) stage.emptied.wait(ring.lap - 1);
      stage.filled.arrive_with((char*)&stage + to, from + offset, bytes);
    }
}

template <int BITS, int TILE>
INLINE void decode(Operands& a, const char* staged, u32 slab, int lane) {
  const Slab<BITS> weights(staged, HEADER_PIECE, slab % 4, lane);
#pragma unroll
  for (int unit = 0; unit < 4; unit++) {
    const u32 scales = weights.scales(unit, TILE);
    weights.decode(a[2 * unit], unit, TILE, 0, scales);
    weights.decode(a[2 * unit + 1], unit, TILE, 1, scales);
  }
}

template <int TILE>
INLINE void decode_any(Operands& a, const char* staged, u32 slab, int lane, const int (&ends)[6]) {
  if constexpr (CODE_BITS) decode<CODE_BITS, TILE>(a, staged, slab, lane);
  else if (slab - ends[2] < ends[3] - ends[2]) decode<4, TILE>(a, staged, slab, lane);  // the commonest first
  else if (slab >= ends[4]) decode<2, TILE>(a, staged, slab, lane);
  else if (slab >= ends[3]) decode<3, TILE>(a, staged, slab, lane);
  else if (slab >= ends[1]) decode<5, TILE>(a, staged, slab, lane);
  else if (slab >= ends[0]) decode<6, TILE>(a, staged, slab, lane);
  else decode<8, TILE>(a, staged, slab, lane);
}

template <int TILE>
INLINE void multiply_job(Tile& total, Ring& ring, const Job& job, const Jobs& jobs, int own_strip) {
  int strip = own_strip;
  const Packed matrix = job.product->matrices[job.find(strip)];
  const int slabs = matrix.ends[5], end_share = job.end_share(jobs, slabs);
  const u32 lane = __shfl_sync(WHOLE_WARP, threadIdx.x % 32, threadIdx.x);  // as in `aligned_shared`
  Tile run = {}, sums = {};
  for (int share = job.split * RUN; share < end_share; share++) {
#pragma unroll 1
    for (int slab = share; slab < slabs; slab += jobs.shares, ring.advance()) {
      Stage& stage = ring.stage();
      const PanelPlace panels = place_of_panel(stage.inputs);
      Operands a;
      stage.filled.wait(ring.lap);
      decode_any<TILE>(a, stage.strips[own_strip], slab, lane, matrix.ends);
      sync_team(TILE, MULTIPLIERS);
      begin_products();
#pragma unroll
      for (int k = 0; k < 8; k++) {
        panel_mma(sums, a[k], panels + k / 4 * TOKENS * 8 + k % 4 * 2, k || slab != share);
        if (k + 1 == HAND_OVER) arrive_for_team(!TILE, MULTIPLIERS);
      }
      finish_products(sums);
      if (lane == 0) stage.emptied.arrive();
    }
#pragma unroll
    for (int i = 0; i < 4 * TOKEN_TILES; i++) run[i / 4][i % 4] += sums[i / 4][i % 4] * matrix.gain;
    if (share % RUN < RUN - 1 && share + 1 < end_share) continue;
#pragma unroll
    for (int i = 0; i < 4 * TOKEN_TILES; i++) total[i / 4][i % 4] += run[i / 4][i % 4], run[i / 4][i % 4] = 0;
  }
}

// Writes 32 tokens' results, which lie in `results` strip by strip.
INLINE void write_tokens(const float (&results)[32][PITCH], const Job& job, int first_token, bool is_split, void* y) {
  const Product& product = *job.product;
  const int columns = product.columns, end_token = job.end_token;
  const u16* bias = is_split ? nullptr : product.bias;
  const auto sums_at = [&](int token, int column) { return *(const float4*)&results[token][column]; };
  const auto quad_of = [&](int token, int column) { return ((size_t)(first_token + token) * columns + column) / 4; };
  if (product.output == GATED) {
    const int own = threadIdx.x % 16 * 4, column = job.first_strip * 16 + own, place = own / 32 * 64 + own % 32;
    if (column >= columns) return;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int token = threadIdx.x / 16 + 16 * i;
      const float4 gate = with_bias(sums_at(token, place), bias, column);
      const float4 up = with_bias(sums_at(token, place + 32), bias, columns + column);
      const float4 v = {fused_gated<CLAMPED>(gate.x, up.x, ACTIVATION), fused_gated<CLAMPED>(gate.y, up.y, ACTIVATION),
                        fused_gated<CLAMPED>(gate.z, up.z, ACTIVATION), fused_gated<CLAMPED>(gate.w, up.w, ACTIVATION)};
      if (first_token + token < end_token) write_quad(y, quad_of(token, column), v, false);
    }
  } else {
    const int own = threadIdx.x % 32 * 4, column = job.first_strip * 32 + own;
    const bool as_floats = is_split || product.output == FLOATS;
    if (column >= columns) return;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int token = threadIdx.x / 32 + 8 * i;
      const float4 v = with_bias(sums_at(token, own), bias, column);
      if (first_token + token < end_token) write_quad(y, quad_of(token, column), v, as_floats);
    }
  }
}

INLINE void write_job(Tile& total, const Job& job, int warp, bool is_split, void* y) {
  __shared__ float4 memory[32][PITCH / 4];
  float (&results)[32][PITCH] = *(float (*)[32][PITCH])memory;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int first_token = job.first_token; first_token < job.end_token; first_token += 32) {
    sync_team(BOTH_TILES, MULTIPLIERS);
#pragma unroll
    for (int i = 0; i < 16; i++)
      results[i / 4 * 8 + lane % 4 * 2 + i % 2][warp % STRIPS * 32 + column_of(warp / STRIPS * 2 + i / 2 % 2, lane / 4)] =
          total[i / 4][i % 4];
#pragma unroll
    for (int i = 16; i < 4 * TOKEN_TILES; i++) total[i / 4 - 4][i % 4] = total[i / 4][i % 4];  // registers have no index
    sync_team(BOTH_TILES, MULTIPLIERS);
    write_tokens(results, job, first_token, is_split, y);
  }
}

// With splits, `y` is float32 [splits, tokens, columns].
KERNEL(MULTIPLIERS + 128, 1)
multiply_hopper(const __grid_constant__ Product given, const char* arranged, float* y, int tokens,
                const Product* experts, const ExpertTile* tiles, const __grid_constant__ Jobs jobs) {
  begin_overlap();
  Ring ring{(Stage*)aligned_shared(), jobs.stages};
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  if (warp < jobs.stages && threadIdx.x % 32 == 0) {
    ring.stages[warp].filled.init(1 + STRIPS * (1 + HAS_HEADER)), ring.stages[warp].emptied.init(MULTIPLIERS / 32);
    publish_barriers();
  }
  __syncthreads();
  const int count = jobs.groups * jobs.blocks_of_strips * jobs.splits;

  if (warp >= MULTIPLIERS / 32) {
    if (TOKENS > 64) give_registers<40>();  // fewer tokens leave room for other kernels' blocks
    const Cargo cargo = Cargo(warp - MULTIPLIERS / 32);
    if (cargo > (HAS_HEADER ? HEADERS : SLABS) || threadIdx.x % 32 >= (cargo == INPUTS ? 1 : STRIPS)) return;
    if (EXPERTS || cargo == INPUTS) wait_for_input();
    for (int index = blockIdx.x; index < count; index += gridDim.x)
      if (const Job job(index, jobs, given, tokens, experts, tiles); job.first_token < job.end_token)
        copy_job(ring, job, jobs, cargo, arranged);
  } else {
    if (TOKENS > 64) take_registers<232>();
    if (warp >= STRIPS) arrive_for_team(FIRST_TILE, MULTIPLIERS);
    wait_for_input();
    for (int index = blockIdx.x; index < count; index += gridDim.x) {
      const Job job(index, jobs, given, tokens, experts, tiles);
      if (job.first_token == job.end_token) continue;
      Tile total = {};
      if (warp < STRIPS) multiply_job<0>(total, ring, job, jobs, warp);
      else multiply_job<1>(total, ring, job, jobs, warp - STRIPS);
      write_job(total, job, warp, jobs.splits > 1, y + (size_t)job.split * tokens * given.columns);
    }
  }
}
