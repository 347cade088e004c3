// The gated delta rule a page of tokens at a time, on tensor cores (Yang et al., "Gated Delta
// Networks", 2024). With S a head's matrix before the page, and a row for each token in Q, K and V:
//
//   U = changes @ (V - kept * K @ S.T)    what each token writes under its key
//   results = kept * Q @ S.T + reads @ U
//   S = kept[-1] * S + (carried * U).T @ K
//
// Those weights do not depend on S, so solve_pages.cu finds them for all pages at once, and only
// recur_pages.cu goes in order. The pages are the cache's, so a prompt gets the same bits if it goes
// on from a checkpoint. Where a chunk has only part of a page, the other tokens change nothing.
#pragma once
#include <delta.cuh>

// Of one value head. Its size is mirrored in delta_rule.py.
struct alignas(16) PageWeights {
  uint4 changes[32], reads[32];  // by lane: their transposes, as the B operands of two mma
  float kept[PAGE_SIZE];         // the decay up to and with a token
  float carried[PAGE_SIZE];      // the decay after it
  int target;
};

// One of the chunks between a step's `bounds`.
struct PagedChunk {
  int begin, end, offset, pages;
  int first_weights;  // among the step's. There is room for two more pages than a chunk fills

  INLINE PagedChunk(const int* bounds, int index, const int* positions, const int* by_pages)
      : begin(bounds[index]), end(bounds[index + 1]), offset(0), pages(0), first_weights(begin / PAGE_SIZE + 2 * index) {
    if (begin == end || !by_pages[begin]) return;
    offset = positions[begin] % PAGE_SIZE, pages = (offset + end - begin + PAGE_SIZE - 1) / PAGE_SIZE;
  }

  INLINE int row(int page, int token) const { return begin - offset + page * PAGE_SIZE + token; }

  INLINE int nearest_row(int page, int token) const { return min(max(row(page, token), begin), end - 1); }

  INLINE bool has(int page, int token) const { return row(page, token) == nearest_row(page, token); }
};
