// More of Hopper's own PTX, for multiply_hopper.cu. The tests' emulator has a twin of this file.
#pragma once
#include <intrinsics.cuh>

// A barrier in shared memory, at which arriving and waiting are apart. It opens again and again.
struct Barrier {
  unsigned long long state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
  }

  // Starts a copy to shared memory, whose end counts as an arrival. All are multiples of 16 bytes.
  INLINE void arrive_with(void* shared, const void* global, u32 bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
        :: "r"(shared_address(this)), "r"(shared_address(shared)), "l"(global), "r"(bytes) : "memory");
  }

  // Waits for an opening, counted from 0. It must be the next or the latest.
  INLINE void wait(int opening) {
    asm volatile(
        "{.reg .pred open; again: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1; @!open bra again;}"
        :: "r"(shared_address(this)), "r"(opening & 1) : "memory");
  }
};

// Lets the copies that start after the block's next barrier see this thread's `init`.
INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Dynamic shared memory, aligned for panels. Without the shuffle, the compiler would derive the
// address again wherever it is used, from special registers that are slow to read.
INLINE char* aligned_shared() {
  DYNAMIC_SHARED(char, shared);
  return (char*)__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(shared) + 1023 & ~1023u, 0));
}

// As `sync_team`, without waiting.
INLINE void arrive_for_team(int team, int threads) {
  asm volatile("barrier.arrive %0, %1;" :: "r"(team + 1), "r"(threads) : "memory");
}

// A warpgroup changes its threads' number of registers, within what its block started with.
template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT> INLINE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }

// Where in shared memory `panel_mma` finds its b. Adding one moves it by 16 bytes.
typedef u32 PanelPlace;
INLINE PanelPlace place_of_panel(const void* panel) { return 1 << 16 | shared_address(panel) / 16 % (1 << 14); }

// `group_mma` for a b of 8 * TILES columns, which are the rows of a panel of that height.
template <int TILES>
INLINE void panel_mma(float (&c)[TILES][4], const u32 (&a)[4], PanelPlace b, bool adds) {
  const unsigned long long layout = 1024ull / 16 << 32 | 1ull << 62 | b;
#define TILE(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define TILES_FROM(i) TILE(i), TILE(i + 1), TILE(i + 2), TILE(i + 3)
#define C32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define C64 C32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define C96 C64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define C128 C96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define PRODUCT(N, A_AND_B, ADDS, ...)                                                                 \
  if constexpr (8 * TILES == N)                                                                        \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, " ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #N \
               "k16.f32.f16.f16 {" C##N "}, " A_AND_B ", adds, 1, 1, 0;}"                              \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(layout), "r"((int)adds))
  PRODUCT(32, "{%16,%17,%18,%19}, %20", "%21", TILES_FROM(0));
  PRODUCT(64, "{%32,%33,%34,%35}, %36", "%37", TILES_FROM(0), TILES_FROM(4));
  PRODUCT(96, "{%48,%49,%50,%51}, %52", "%53", TILES_FROM(0), TILES_FROM(4), TILES_FROM(8));
  PRODUCT(128, "{%64,%65,%66,%67}, %68", "%69", TILES_FROM(0), TILES_FROM(4), TILES_FROM(8), TILES_FROM(12));
}

template <int TILES>
INLINE void finish_products(float (&c)[TILES][4]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 4 * TILES; i++) asm volatile("" : "+f"(c[i / 4][i % 4]) :: "memory");
}
