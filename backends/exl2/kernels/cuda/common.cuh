// Small helpers that several kernels share.
#pragma once
#include <intrinsics.cuh>

constexpr int PAGE_SIZE = 16;  // as in backends/engine/scheduling/pages.py
constexpr u32 WHOLE_WARP = 0xFFFFFFFFu;
constexpr u32 BOTH = 0x10001u;  // times a half's bits, gives a pair of that half
constexpr u32 HALF_1024 = 0x6400u * BOTH;
constexpr float LOG2_E = 1.4426950408889634f;
// Stands for minus infinity in a running maximum, so that subtracting it from itself gives zero.
constexpr float NO_SCORE = -1e30f;

INLINE float first_of(u32 pair) { return to_float(pair & 0xFFFF); }
INLINE float second_of(u32 pair) { return to_float(pair >> 16); }

INLINE u32 word_of(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

INLINE void to_floats(float (&values)[8], uint4 halves) {
#pragma unroll
  for (int i = 0; i < 8; i++) values[i] = to_float(word_of(halves, i / 2) >> i % 2 * 16);
}

INLINE uint4 to_halves(const float (&v)[8]) {
  return uint4{to_pair(v[0], v[1]), to_pair(v[2], v[3]), to_pair(v[4], v[5]), to_pair(v[6], v[7])};
}

// Two neighbouring results of `mma`, as the A operand of another.
template <int TILES>
INLINE void to_operand(u32 (&a)[4], const float (&results)[TILES][4], int first_tile) {
#pragma unroll
  for (int r = 0; r < 4; r++)
    a[r] = to_pair(results[first_tile + r / 2][r % 2 * 2], results[first_tile + r / 2][r % 2 * 2 + 1]);
}

// Rotates groups of 32 or 128 values, which neighbouring lanes hold COUNT each. It is its own inverse.
template <int SIZE = 32, int COUNT>
INLINE void hadamard(float (&values)[COUNT]) {
#pragma unroll
  for (int distance = 1; distance < COUNT; distance *= 2)
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (!(i & distance)) {
        const float a = values[i], b = values[i | distance];
        values[i] = a + b, values[i | distance] = a - b;
      }
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
#pragma unroll
    for (int distance = 1; distance < SIZE / COUNT; distance *= 2)
      values[i] = __shfl_xor_sync(WHOLE_WARP, values[i], distance) +
                  (threadIdx.x & distance ? -values[i] : values[i]);
    values[i] *= SIZE == 32 ? 0.17677669529663687f : 0.08838834764831844f;  // SIZE ^ -0.5
  }
}

// An outlier saturates rather than overflow FP16. NaN stays NaN.
INLINE float saturate(float x, float limit = 65504.f) { return x > limit ? limit : x < -limit ? -limit : x; }

enum Activation { SILU, GELU_TANH, GELU };  // as in backends/exl2/config/architecture.py

INLINE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-LOG2_E * x)); }

INLINE float gated(float gate, float up, int activation) {
  if (activation == GELU) return 0.5f * gate * (1 + erff(0.70710678f * gate)) * up;
  const float cubic = 1.59576912f * (gate + 0.044715f * gate * gate * gate);
  return gate * sigmoid(activation == SILU ? gate : cubic) * up;
}

// Kernels compiled with CLAMPED have gpt-oss's activation, and no other.
template <bool CLAMP>
INLINE float gated(float gate, float up, int activation) {
  if (!CLAMP) return gated(gate, up, activation);
  constexpr float GAIN = 1.702f, LIMIT = 7;
  gate = gate > LIMIT ? LIMIT : gate;
  return gate * sigmoid(GAIN * gate) * (saturate(up, LIMIT) + 1);
}

// Rounds as FP16 would, but keeps what that cannot hold.
INLINE float as_if_stored(float x) { return fabsf(x) > 65504.f ? x : first_of(to_pair(x, x)); }

// For a fused MLP. With adapters its parts are stored, and a row without any must get the same bits.
template <bool CLAMP>
INLINE float fused_gated(float gate, float up, int activation) {
  return gated<CLAMP>(as_if_stored(gate), as_if_stored(up), activation);
}

// An attention score, softly capped if the kernel is compiled with CAPPED.
template <bool ON>
INLINE float capped(float score, float cap) { return ON ? cap * tanhf(score / cap) : score; }

// A softmax's sum of weights, relative to 2 ^ largest. It takes in the head's sink if the kernel is
// compiled with SINKS.
template <bool ON>
INLINE float with_sink(float weight, const float* sinks, int head, float largest) {
  return ON ? weight + fast_exp2(sinks[head] * LOG2_E - largest) : weight;
}

// Rows `begin` to `end` of a mixture's input go to one expert. A tile that is not needed is empty.
struct ExpertTile { int expert, begin, end; };

// Holds later kernels back until those before this one have ended. The kernel that follows route.cu
// does that, so later ones may read the routes while they wait for their inputs.
INLINE void begin_overlap_after_input() {
  wait_for_input();
  begin_overlap();
}

// The slot in the cache of the token at `position`, given its context's pages.
INLINE int slot_of(const int* pages, u32 position) {
  return pages[position / PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE;
}

// Over the four lanes that share a row of an mma result.
INLINE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 1));
  return fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 2));
}

INLINE float row_sum(float x) {
  x += __shfl_xor_sync(WHOLE_WARP, x, 1);
  return x + __shfl_xor_sync(WHOLE_WARP, x, 2);
}

INLINE float warp_sum(float x) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, distance);
  return x;
}

// Gives every thread the block's sum, always added in the same order.
INLINE float block_sum(float x) {
  __shared__ float sums[32];
  x = warp_sum(x);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? sums[threadIdx.x % 32] : 0.f);
}
