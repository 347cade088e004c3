// The gated delta rule, a token at a time, so a token gets the same bits however chunks are cut.
//
// The rows of a head's matrix do not depend on each other. LANES threads keep OWN_ROWS of them in
// registers for a whole chunk, and write them out wherever a token has a target. The tokens pass
// through shared memory a RUN at a time, each run arriving while the one before is in use.
// Grid: (DIM / ROWS, VALUE_HEADS, any number), which take the chunks in turn.
#include <delta.cuh>

constexpr int ROWS = 32, OWN_ROWS = 2, LANES = 8;
constexpr int THREADS = ROWS / OWN_ROWS * LANES, PIECES = DIM / 4 / LANES, RUN = DIM > 128 ? 8 : 16;
constexpr int SHARING = THREADS / RUN;  // threads copy a token

struct Token {
  float4 query[DIM / 4], key[DIM / 4], values[ROWS / 4];
  Rates rates;
};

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

INLINE void take_chunk(int first, int end, const float* mixed, const Rates* rates, float* states, int source,
                       float* results) {
  const int head = blockIdx.y, lane = threadIdx.x % LANES;
  const int first_row = head * DIM + blockIdx.x * ROWS, own_row = threadIdx.x / LANES * OWN_ROWS;
  const auto piece_in = [&](int state, int i) -> float4& {
    return ((float4*)(states + state * STATE_SIZE + (first_row + own_row) * DIM))[i * LANES + lane];
  };
  float4 held[OWN_ROWS][PIECES] = {};
  if (source != NO_STATE)
#pragma unroll
    for (int i = 0; i < OWN_ROWS * PIECES; i++) held[i / PIECES][i % PIECES] = piece_in(source, i);

  __shared__ Token runs[2][RUN];
  const auto fetch = [&](Token* run, int start) {
    const int at = start + threadIdx.x / SHARING;
    if (at >= end) return;
    const float* own = mixed + (size_t)at * CHANNELS;
    Token& token = run[at - start];
    copy<SHARING>(token.query, own + key_head_of(head) * DIM);
    copy<SHARING>(token.key, own + (KEY_HEADS + key_head_of(head)) * DIM);
    copy<SHARING>(token.values, own + 2 * KEY_HEADS * DIM + first_row);
    copy<SHARING>(token.rates, rates + at * VALUE_HEADS + head);
  };
  wait_for_input();
  fetch(runs[0], first);

  for (int start = first, turn = 0; start < end; start += RUN, turn ^= 1) {
    wait_for_copies();
    __syncthreads();
    fetch(runs[turn ^ 1], start + RUN);
#pragma unroll 1
    for (int at = start; at < min(end, start + RUN); at++) {
      const Token& token = runs[turn][at - start];
      Several<float, OWN_ROWS> own = ((const Several<float, OWN_ROWS>*)token.values)[own_row / OWN_ROWS];
#pragma unroll
      for (int r = 0; r < OWN_ROWS; r++) own.each[r] = advance(held[r], token, own.each[r]);
      if (!lane) *(Several<float, OWN_ROWS>*)(results + (size_t)at * WIDTH + first_row + own_row) = own;
      if (const int target = token.rates.target; target != NO_STATE)
#pragma unroll
        for (int i = 0; i < OWN_ROWS * PIECES; i++) piece_in(target, i) = held[i / PIECES][i % PIECES];
    }
  }
}

// It leaves the chunks that go `by_pages`, unless that is null.
KERNEL(THREADS) recur(const float* mixed, const Rates* rates, float* states, const int* sources,
                      const int* ends, const int* by_pages, int tokens, float* results) {
  begin_overlap();
#pragma unroll 1
  for (int chunk = blockIdx.z; chunk < tokens; chunk += gridDim.z) {
    const int first = chunk ? ends[chunk - 1] : 0, end = ends[chunk];
    if (first == tokens) break;
    if (!by_pages || !by_pages[first]) take_chunk(first, end, mixed, rates, states, sources[first], results);
    __syncthreads();
  }
  wait_for_input();
}
