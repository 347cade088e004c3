// The twin of the kernels' hopper.cuh.
#pragma once
#include <intrinsics.cuh>

// A copy happens at once, so one that starts too early spoils what others still read.
struct Barrier {
  emulator::Barrier state;

  void init(int arrivals) { state = {arrivals}; }
  void arrive() { state.arrived++, emulator::open_if_full(state); }

  void arrive_with(void* shared, const void* global, u32 bytes) {
    if (((size_t)shared | (size_t)global | bytes) % 16) abort();
    memcpy(shared, global, bytes);
    arrive();
  }

  void wait(int opening) {
    if (state.opened == opening) emulator::wait_at(state, false);
    if (state.opened != opening + 1) abort();
  }
};

inline void publish_barriers() {}
inline char* aligned_shared() { return emulator::dynamic_shared + -(size_t)emulator::dynamic_shared % 1024; }

inline void arrive_for_team(int team, int threads) {
  emulator::Barrier& barrier = emulator::teams[team];
  barrier.expected = threads, barrier.arrived++;
  emulator::open_if_full(barrier);
}

template <int> void take_registers() {}
template <int> void give_registers() {}

typedef u32 PanelPlace;
inline PanelPlace place_of_panel(const void* panel) { return ((char*)panel - emulator::dynamic_shared) / 16; }

template <int TILES>
CALLED void panel_mma(float (&c)[TILES][4], const u32 (&a)[4], PanelPlace b, bool adds) {
  const uint4* all = emulator::share(uint4{a[0], a[1], a[2], a[3]});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4 * TILES; i++) {
    const int n = i / 4 * 8 + 2 * t + i % 2;
    float sum = adds ? c[i / 4][i % 4] : 0;
    for (int k = 0; k < 16; k++) {
      const size_t address = (size_t)emulator::dynamic_shared + b * 16 + (n * 64 + k) * 2;
      sum += half_of(((const u32*)&all[g * 4 + k % 8 / 2])[k / 8 * 2 + i % 4 / 2], k % 2) *
             to_float(*(const u16*)(address ^ (address >> 3 & 0x70)));
    }
    c[i / 4][i % 4] = sum;
  }
}

template <int TILES> void finish_products(float (&)[TILES][4]) { emulator::share(0); }
