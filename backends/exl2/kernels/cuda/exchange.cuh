// How the GPUs of a tensor split exchange rows, through a board in pinned host memory.
//
// `post` writes a rank's rows to the board, and then raises its flag to the number of exchanges
// that it has begun. The next kernel waits for the others' flags, and reads their rows. Each flag
// has one writer, since not every GPU has atomics on host memory.
//
// The board has two sides, which take turns. A rank can be only one exchange ahead of another, so
// nobody still reads the side that it writes.
//
// Block b is a lane of its own, with rows b, b + LANES and so on, and its own flags and count. Lanes
// are few, so that those which wait leave room for a rank that shares their GPU.
#pragma once
#include <common.cuh>

constexpr int LANES = 16, THREADS = 1024;
constexpr int FLAG_WORDS = 32;  // a cache line for each

// Mirrored by Link in exchange.py.
struct Link {
  uint4* board;         // [2, RANKS, rows, row_pieces], in pieces of eight halves
  u32* flags;           // [RANKS, LANES, FLAG_WORDS]
  u32* turns;           // [LANES], on the device: the exchanges that this rank has finished
  const u32* patience;  // in milliseconds. With 0 it waits for nobody
  int rank, rows, row_pieces;

  INLINE uint4* row_of(int owner, int row, u32 turn) const {
    return board + ((size_t)(turn % 2 * RANKS + owner) * rows + row) * row_pieces;
  }

  INLINE u32* flag_of(int owner) const { return flags + (owner * LANES + blockIdx.x) * FLAG_WORDS; }

  // Waits until all have posted, and gives the exchange's number. A stalled rank makes this one
  // fault, which ends the worker. Only now may the next kernel start, as it would take up room.
  INLINE u32 await_posts() const {
    const unsigned long long longest = *patience * 1000000ull;
    wait_for_input();
    const u32 turn = turns[blockIdx.x];
    if (longest && threadIdx.x < RANKS && threadIdx.x != rank)
      for (const auto start = nanoseconds(); load_acquire(flag_of(threadIdx.x)) == turn;)
        assert(nanoseconds() - start < longest && "another GPU of the tensor split has stalled");
    __syncthreads();
    begin_overlap();
    if (threadIdx.x == 0) turns[blockIdx.x] = turn + 1;
    return turn;
  }
};
