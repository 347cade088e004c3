// The gated delta rule, a token at a time, so a token gets the same bits however chunks are cut.
//
// The rows of a head's matrix do not depend on each other. LANES threads keep OWN_ROWS of them in
// registers for a whole chunk, and write them out wherever a token has a target. The tokens pass
// through shared memory a RUN at a time, each run arriving while the one before is in use. The
// blocks of a chunk's first token do all of that chunk's work.
// Grid: (DIM / ROWS, VALUE_HEADS, tokens).
#include <delta.cuh>

constexpr int THREADS = ROWS / OWN_ROWS * LANES, PIECES = DIM / 4 / LANES, RUN = DIM > 128 ? 8 : 16;
constexpr int SHARING = THREADS / RUN;  // threads copy a token

struct Token {
  float4 query[DIM / 4], key[DIM / 4], values[ROWS / 4];
  Rates rates;
};

template <typename Field>
INLINE void copy(Field& target, const void* source) {
#pragma unroll
  for (int first = 0; first < sizeof target / 16; first += SHARING)
    if (const int piece = first + threadIdx.x % SHARING; piece < sizeof target / 16)
      copy_async((u16*)&target + 8 * piece, (const u16*)source + 8 * piece);
}

// A thread's part of a row, or of a key or query, is every LANES-th piece.
INLINE float dot(const float4 (&row)[PIECES], const float4* vector) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    const float4 a = row[i], b = vector[i * LANES];
    even = fmaf(a.z, b.z, fmaf(a.x, b.x, even)), odd = fmaf(a.w, b.w, fmaf(a.y, b.y, odd));
  }
  float sum = even + odd;
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
  return sum;
}

// Takes one row past a token, and gives its result.
INLINE float advance(float4 (&row)[PIECES], const Token& token, float value) {
  const float4* key = token.key + threadIdx.x % LANES;
  const float decay = token.rates.decay, change = token.rates.beta * fmaf(-decay, dot(row, key), value);
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    const float4 s = row[i], k = key[i * LANES];
    row[i] = {fmaf(change, k.x, decay * s.x), fmaf(change, k.y, decay * s.y),
              fmaf(change, k.z, decay * s.z), fmaf(change, k.w, decay * s.w)};
  }
  return dot(row, token.query + threadIdx.x % LANES);
}

// How many tokens the chunk has that starts at `depths`, of at most `most`.
INLINE int chunk_length(const int* depths, int most) {
  int last = 0;
  for (int step = most > 1 && depths[1] ? 1 << 20 : 0; step; step /= 2)
    if (last + step < most && depths[last + step] == last + step) last += step;
  return last + 1;
}

KERNEL(THREADS) recur(const float* mixed, const Rates* rates, float* states, const int* sources,
                      const int* depths, int tokens, float* results) {
  begin_overlap();
  const int first = blockIdx.z, head = blockIdx.y, lane = threadIdx.x % LANES;
  if (depths[first]) return;
  const int end = first + chunk_length(depths + first, tokens - first);
  const int first_row = head * DIM + blockIdx.x * ROWS, own_row = threadIdx.x / LANES * OWN_ROWS;
  const auto piece_in = [&](int state, int i) -> float4& {
    return ((float4*)(states + state * STATE_SIZE + (first_row + own_row) * DIM))[i * LANES + lane];
  };
  float4 held[OWN_ROWS][PIECES] = {};
  if (const int source = sources[first]; source != NO_STATE)
#pragma unroll
    for (int i = 0; i < OWN_ROWS * PIECES; i++) held[i / PIECES][i % PIECES] = piece_in(source, i);

  __shared__ Token runs[2][RUN];
  const auto fetch = [&](Token* run, int start) {
    const int at = start + threadIdx.x / SHARING;
    if (at >= end) return;
    const float* own = mixed + (size_t)at * CHANNELS;
    const int key_head = head / (VALUE_HEADS / KEY_HEADS);
    Token& token = run[at - start];
    copy(token.query, own + key_head * DIM), copy(token.key, own + (KEY_HEADS + key_head) * DIM);
    copy(token.values, own + 2 * KEY_HEADS * DIM + first_row), copy(token.rates, rates + at * VALUE_HEADS + head);
  };
  wait_for_input();
  fetch(runs[0], first);

  for (int start = first, turn = 0; start < end; start += RUN, turn ^= 1) {
    wait_for_copies();
    __syncthreads();
    fetch(runs[turn ^ 1], start + RUN);
    const Token* run = runs[turn];
    const auto take = [&](int i) {
      Several<float, OWN_ROWS> own = ((const Several<float, OWN_ROWS>*)run[i].values)[own_row / OWN_ROWS];
#pragma unroll
      for (int r = 0; r < OWN_ROWS; r++) own.each[r] = advance(held[r], run[i], own.each[r]);
      if (!lane) *(Several<float, OWN_ROWS>*)(results + (size_t)(start + i) * WIDTH + first_row + own_row) = own;
    };
    // Most runs write no state. Without that branch, each token's work overlaps the next's.
    if (start + RUN < end && !warp_sum(run[threadIdx.x % RUN].rates.target != NO_STATE)) {
#pragma unroll 8
      for (int i = 0; i < RUN; i++) take(i);
      continue;
    }
#pragma unroll 1
    for (int i = 0; i < min(end - start, RUN); i++) {
      take(i);
      if (const int target = run[i].rates.target; target != NO_STATE)
#pragma unroll
        for (int j = 0; j < OWN_ROWS * PIECES; j++) piece_in(target, j) = held[j / PIECES][j % PIECES];
    }
  }
}
