// The twin of the kernels' intrinsics.cuh, with just enough of CUDA to run them on a CPU.
// Blocks run one after another. A block's threads are coroutines, which switch only at barriers
// and at instructions that a warp executes together.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>

typedef unsigned short u16;
typedef unsigned int u32;
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct Index { u32 x, y, z; };
static Index threadIdx, blockIdx, blockDim, gridDim;

#define INLINE inline
#define CALLED __attribute__((noinline)) static  // inlined, it would take seconds to compile
#define KERNEL(...) static void
#define assert(condition) if (!(condition)) emulator::wait_at(emulator::never)  // and so deadlocks
#define __device__
#define __grid_constant__
#define __shared__ static
#define DYNAMIC_SHARED(type, name) type* name = (type*)emulator::dynamic_shared

namespace emulator {
struct Barrier { int expected, arrived, opened; };
struct Thread { ucontext_t start; jmp_buf resume; Barrier* barrier; int opened; bool begun, done; };

static Thread threads[1024];
alignas(16) static char stacks[1024][1 << 16];
static char* dynamic_shared;
static Barrier block, teams[15], warps[32], never;
static jmp_buf scheduler;
static void (*body)();

static void open_if_full(Barrier& barrier) {
  if (barrier.arrived == barrier.expected) barrier.arrived = 0, barrier.opened++;
}

__attribute__((noinline)) static void wait_at(Barrier& barrier, bool arrives = true) {
  Thread& self = threads[threadIdx.x];
  self.barrier = &barrier, self.opened = barrier.opened;
  barrier.arrived += arrives;
  open_if_full(barrier);
  if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

static void run_thread() {
  body();
  threads[threadIdx.x].done = true;
  block.expected--;
  open_if_full(block);
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume(Thread& thread) {
  if (_setjmp(scheduler)) return;
  if (thread.begun) _longjmp(thread.resume, 1);
  thread.begun = true;
  getcontext(&thread.start);
  thread.start.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
  makecontext(&thread.start, run_thread, 0);
  setcontext(&thread.start);
}

// False if the threads deadlock.
static bool run_block() {
  block = {(int)blockDim.x};
  for (Barrier& warp : warps) warp = {32};
  for (Barrier& team : teams) team = {};
  for (u32 i = 0; i < blockDim.x; i++) threads[i].barrier = nullptr, threads[i].begun = threads[i].done = false;
  for (bool moved = true; moved;) {
    moved = false;
    // Each warp runs as far ahead as it can, which makes a missing barrier show.
    for (u32 first = 0; first < blockDim.x; first += 32)
      for (bool warp_moved = true; std::exchange(warp_moved, false);)
        for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++) {
          Thread& thread = threads[threadIdx.x];
          if (thread.done || (thread.barrier && thread.barrier->opened == thread.opened)) continue;
          resume(thread);
          moved = warp_moved = true;
        }
  }
  return !block.expected;
}

// Gives every lane's value to every lane. Two buffers take turns, so one barrier is enough.
template <typename T>
static const T* share(T own) {
  static T values[32][2][32];
  Barrier& warp = warps[threadIdx.x / 32];
  T* all = values[threadIdx.x / 32][warp.opened % 2];
  all[threadIdx.x % 32] = own;
  wait_at(warp);
  return all;
}

template <typename... Arguments, size_t... I>
static void call(void (*kernel)(Arguments...), void** arguments, std::index_sequence<I...>) {
  kernel(*(Arguments*)arguments[I]...);
}

// Gives 0, or 1 for a deadlock, or 2 for a write beyond the dynamic shared memory.
template <typename... Arguments>
static int launch(void (*given_kernel)(Arguments...), const u32* shape, void** given_arguments) {
  static void (*kernel)(Arguments...);
  static void** arguments;
  kernel = given_kernel, arguments = given_arguments;
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1};
  alignas(16) static char shared[1 << 18];
  dynamic_shared = shared;
  body = [] { call(kernel, arguments, std::index_sequence_for<Arguments...>()); };
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
        memset(shared, 0xFF, shape[4] + 64);  // NaN, as halves and as floats
        if (!run_block()) return 1;
        for (int i = 0; i < 64; i++)
          if (shared[shape[4] + i] != (char)0xFF) return 2;
      }
  return 0;
}
}  // namespace emulator

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __int_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline void __syncthreads() { emulator::wait_at(emulator::block); }
inline void __threadfence() {}
inline int atomicAdd(int* address, int value) { return std::exchange(*address, *address + value); }
template <typename T> T __ldg(const T* address) { return *address; }
template <typename T> T __ldcg(const T* address) { return *address; }
template <typename T> T __ldcv(const T* address) { return *address; }
template <typename T> T __shfl_sync(u32, T value, int lane) { return emulator::share(value)[lane & 31]; }
template <typename T> T __shfl_xor_sync(u32 mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}
inline u32 __byte_perm(u32 a, u32 b, u32 choice) {
  u32 result = 0;
  for (int i = 0; i < 4; i++)
    result |= (((unsigned long long)b << 32 | a) >> (choice >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return result;
}
inline u32 __funnelshift_l(u32 low, u32 high, u32 shift) { return ((unsigned long long)high << 32 | low) << shift % 32 >> 32; }
CALLED u32 __dp4a(u32 a, u32 b, u32 sum) {
  for (int i = 0; i < 32; i += 8) sum += (a >> i & 0xFF) * (b >> i & 0xFF);
  return sum;
}

inline float to_float(u16 half) { return __builtin_bit_cast(_Float16, half); }
inline float half_of(u32 pair, int i) { return to_float(pair >> 16 * i); }
inline u16 to_half(float value) { return __builtin_bit_cast(u16, (_Float16)value); }
inline u32 to_pair(float first, float second) { return to_half(first) | (u32)to_half(second) << 16; }
CALLED u32 fma_pair(u32 a, u32 b, u32 c) {
  return to_pair(half_of(a, 0) * half_of(b, 0) + half_of(c, 0), half_of(a, 1) * half_of(b, 1) + half_of(c, 1));
}
CALLED u32 scale_pair(u32 a, u32 b, bool second) {
  return to_pair(half_of(a, 0) * half_of(b, second), half_of(a, 1) * half_of(b, second));
}
inline u32 twice(u32 pair, bool second) { return (u16)(pair >> 16 * second) * 0x10001u; }
inline u32 and_or(u32 a, u32 mask, u32 b) { return (a & mask) | b; }
inline u32 and_xor(u32 a, u32 mask, u32 b) { return (a & mask) ^ b; }
inline float fast_exp2(float x) { return exp2f(x); }

CALLED int warp_max(int x) {
  const int* all = emulator::share(x);
  for (int lane = 0; lane < 32; lane++) x = max(x, all[lane]);
  return x;
}

CALLED void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Operands { u32 a[4], b[2]; };
  const Operands* all = emulator::share(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++)
      c[i] += half_of(all[g * 4 + k % 8 / 2].a[k / 8 * 2 + i / 2], k % 2) *
              half_of(all[(2 * t + i % 2) * 4 + k % 8 / 2].b[k / 8], k % 2);
}

template <bool TRANSPOSED>
CALLED void load_tiles(u32 (&tiles)[4], const u16* row) {
  struct Row { u16 halves[8]; };
  const Row* all = emulator::share(__builtin_bit_cast(Row, *(const uint4*)row));
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) {
    const auto at = [&](int e) -> u32 {
      return TRANSPOSED ? all[8 * i + e].halves[g] : all[8 * i + g].halves[e];
    };
    tiles[i] = at(2 * t) | at(2 * t + 1) << 16;
  }
}

inline void copy_async(u16* shared, const u16* global) { *(uint4*)shared = *(const uint4*)global; }
inline void wait_for_copies() {}
inline void sync_team(int team, int threads) {
  emulator::teams[team].expected = threads;
  emulator::wait_at(emulator::teams[team]);
}
inline uint4 load_once(const uint4* address) { return *address; }
inline void prefetch(const void* address, u32 bytes) {
  if ((size_t)address % 16 || bytes % 16) abort();
}
inline void prefetch_line(const void*) {}
inline void warp_prefetch(const void* address, u32 bytes) { prefetch(address, bytes); }
inline void begin_overlap() {}
inline void wait_for_input() {}
inline void store_release(u32* flag, u32 value) { *flag = value; }
inline u32 load_acquire(const u32* flag) { return *flag; }
inline unsigned long long nanoseconds() {  // a millisecond passes at each look
  static unsigned long long now;
  return now += 1000000;
}
inline void claim_128_registers(bool) {}

constexpr int PANEL = 128 * 64;
inline u32 shared_address(const void* pointer) { return (size_t)pointer; }
inline void share_copies(int) { __syncthreads(); }
inline void begin_products() {}
inline void finish_products(float (&)[16][4], float (&)[16][4]) {}

template <bool TRANSPOSED>
CALLED void group_mma(float (&c)[16][4], const u32 (&a)[4], const u16* b, bool adds) {
  const uint4* all = emulator::share(uint4{a[0], a[1], a[2], a[3]});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 64; i++) {
    const int n = i / 4 * 8 + 2 * t + i % 2;
    float sum = adds ? c[i / 4][i % 4] : 0;
    for (int k = 0; k < 16; k++) {
      const size_t address = (size_t)(TRANSPOSED ? b + n / 64 * PANEL + k * 64 + n % 64 : b + n * 64 + k);
      sum += half_of(((const u32*)&all[g * 4 + k % 8 / 2])[k / 8 * 2 + i % 4 / 2], k % 2) *
             to_float(*(const u16*)(address ^ (address >> 3 & 0x70)));
    }
    c[i / 4][i % 4] = sum;
  }
}
