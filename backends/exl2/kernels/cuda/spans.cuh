// How a prompt's keys are split among blocks, so that a few tokens with a long history fill the card.
//
// The keys are cut into spans of one size, and span i belongs to split i % SPLITS. That depends on
// positions alone, so a token's result is the same wherever its chunk was cut. With several splits,
// each gives a result of its own, and join_splits.cu finishes.
#pragma once
#include <common.cuh>

constexpr int SPAN = 1024;  // keys

// The keys that the tokens from position `earliest` to `latest` see.
struct Spans {
  int oldest;       // of the keys
  int first, last;  // each span from `first` to `last` begins another split

  INLINE Spans(int earliest, int latest, int window)
      : oldest(max(earliest + 1 - window, 0)), first(oldest / SPAN), last(min(latest / SPAN, first + SPLITS - 1)) {}

  // A split takes its keys in runs of `size`, which start at multiples of that.
  INLINE int first_run(int span, int size) const { return max(span * SPAN, oldest) / size * size; }
};

// The next run of the same split.
INLINE int run_after(int run, int size) { return run + size + ((run + size) % SPAN ? 0 : (SPLITS - 1) * SPAN); }

// The results are [tokens][SPLITS][HEADS].
INLINE size_t result_of(int token, int span, int head) { return ((size_t)token * SPLITS + span % SPLITS) * HEADS + head; }
