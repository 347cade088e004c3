// What Gated DeltaNet's kernels share. kernels/delta_rule.py says what they compute.
//
// A token's inputs are KEY_HEADS queries, as many keys, VALUE_HEADS values and as many output
// gates, each of DIM halves. The convolution covers all but the gates, and has TAPS weights.
// A state is float32: each value head's matrix, as [value dimension][key dimension], and then the
// convolution's last TAPS - 1 inputs. No step writes a state that it reads, so a kernel may read one
// before its input is ready.
#pragma once
#include <common.cuh>

constexpr int VECTORS = 2 * KEY_HEADS + VALUE_HEADS, CHANNELS = VECTORS * DIM;
constexpr int WIDTH = VALUE_HEADS * DIM, INPUTS = CHANNELS + WIDTH, MATRICES = WIDTH * DIM;
constexpr size_t STATE_SIZE = MATRICES + (TAPS - 1) * CHANNELS;
constexpr int NO_STATE = -1;  // as in backends/exl2/kernels/state_rows.py
constexpr int PER_LANE = DIM / 32;

// What a value head takes from a token, beside its vectors.
struct alignas(16) Rates {
  float beta, decay, log_decay;  // the logarithm is to base 2
  int target;
};

// Neighbours that are read or written together.
template <typename T, int COUNT = PER_LANE>
struct alignas(COUNT % 4 ? (COUNT & -COUNT) * sizeof(T) : 4 * sizeof(T)) Several {
  T each[COUNT];
};

INLINE int key_head_of(int value_head) { return value_head / (VALUE_HEADS / KEY_HEADS); }

// The convolution gives a row of floats. If its chunk goes by pages, that row starts with halves.
INLINE u16* halves_of(const float* mixed, int row) { return (u16*)(mixed + (size_t)row * CHANNELS); }

// Starts a copy to shared memory, which so many neighbouring threads share.
template <int SHARING, typename Field>
INLINE void copy(Field& target, const void* source) {
#pragma unroll
  for (int first = 0; first < sizeof target / 16; first += SHARING)
    if (const int piece = first + threadIdx.x % SHARING; piece < sizeof target / 16)
      copy_async((u16*)&target + 8 * piece, (const u16*)source + 8 * piece);
}
