// The kernels' PTX, but for that in hopper.cuh. NVRTC has no cuda_fp16.h, so a half is a u16, and a
// u32 holds a pair of them, the first in its low bits. The tests' emulator has a twin of this file.
#pragma once
typedef unsigned short u16;
typedef unsigned int u32;

#define INLINE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define DYNAMIC_SHARED(type, name) extern __shared__ __align__(16) type name[]

INLINE float to_float(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

INLINE u16 to_half(float value) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

INLINE u32 to_pair(float first, float second) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
#else
  return to_half(first) | (u32)to_half(second) << 16;
#endif
}

INLINE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 d;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// One half of a pair, twice. As an operand of `fma_pair` or a product, it costs no instruction.
INLINE u32 twice(u32 pair, bool second) {
  u32 d;
  if (second) asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(d) : "r"(pair));
  else asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(d) : "r"(pair));
  return d;
}

// Multiplies both halves of `a` by one half of `b`.
INLINE u32 scale_pair(u32 a, u32 b, bool second) {
  u32 d;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(twice(b, second)));
  return d;
}

// (a & mask) | b in one instruction, which the compiler will not choose for two constants.
INLINE u32 and_or(u32 a, u32 mask, u32 b) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(d) : "r"(a), "r"(mask), "r"(b));
  return d;
}

INLINE u32 and_xor(u32 a, u32 mask, u32 b) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(d) : "r"(a), "r"(mask), "r"(b));
  return d;
}

INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE int warp_max(int x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, x);
#else
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x = max(x, __shfl_xor_sync(~0u, x, distance));
  return x;
#endif
}

// c[16 x 8] += a[16 x 16] @ b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a[0..3]: columns 2t and 2t + 1 of rows g and g + 8, then columns 2t + 8 and 2t + 9 of both;
//   b0, b1:  rows 2t and 2t + 1 of column g, then rows 2t + 8 and 2t + 9;
//   c[0..3]: columns 2t and 2t + 1 of row g, then of row g + 8.
INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int i = 0; i < 2; i++)
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
#endif
}

// Four 8 x 8 tiles of halves from shared memory. Lane 8i + r names row r of tile i; a lane
// receives columns 2t and 2t + 1 of row g of each tile, or of its transpose.
template <bool TRANSPOSED>
INLINE void load_tiles(u32 (&tiles)[4], const u16* row) {
  const u32 address = __cvta_generic_to_shared(row);
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3]) : "r"(address));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3]) : "r"(address));
}

// Starts copying 16 bytes to shared memory. On Turing it also finishes.
INLINE void copy_async(u16* shared, const u16* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :: "r"((u32)__cvta_generic_to_shared(shared)), "l"(global) : "memory");
#else
  *(uint4*)shared = *(const uint4*)global;
#endif
}

INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// A barrier for some of a block's warps, which may call it from different places.
INLINE void sync_team(int team, int threads) {
  asm volatile("barrier.sync %0, %1;" :: "r"(team + 1), "r"(threads) : "memory");
}

// For weights, which are read once and would only push activations out of the L1 cache. It is
// not a read-only load (ld.global.nc), which the compiler would move past `wait_for_input`.
INLINE uint4 load_once(const uint4* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address));
  return v;
}

// Asks for a range to be brought into the L2 cache. Both ends are multiples of 16 bytes.
INLINE void prefetch(const void* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(address), "r"(bytes));
#endif
}

// The same for one line of 128 bytes. Unlike ranges, a warp's lanes ask for their lines at once.
INLINE void prefetch_line(const void* address) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
#endif
}

// `prefetch`, once for a warp whose lanes all name one range.
INLINE void warp_prefetch(const void* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{.reg .pred one; elect.sync _|one, 0xFFFFFFFF; @one cp.async.bulk.prefetch.L2.global [%0], %1;}"
               :: "l"(address), "r"(bytes));
#endif
}

// On Hopper, a kernel starts while those before it still run, and can fetch its weights
// meanwhile. A block calls begin_overlap first. Until wait_for_input, it must write nothing
// and read nothing that a kernel wrote in this step; and at least one block must wait, because
// the next kernel waits for this one alone. A kernel that calls it only after the wait, or never,
// holds later ones back, which may then read some results early: see begin_overlap_after_input.
INLINE void begin_overlap() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_input() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A flag in host memory, for another GPU: what was written before it is raised, is seen after.
INLINE void store_release(u32* flag, u32 value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" :: "l"(flag), "r"(value) : "memory");
}

INLINE u32 load_acquire(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

INLINE unsigned long long nanoseconds() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Makes a kernel take that many, however few it needs. The instruction only has to be there.
INLINE void claim_128_registers(bool never) {
#if __CUDA_ARCH__ == 900
  if (never) asm volatile("setmaxnreg.inc.sync.aligned.u32 128;");
#endif
}

// The rest is Hopper's alone: products that four neighbouring warps make together. Their B operand
// lies in shared memory, in two panels aligned to 1024 bytes. A panel
// has 128 rows of 64 halves, and piece p (16 bytes) of row r is in place p ^ r % 8.
constexpr int PANEL = 128 * 64;

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Waits until the copies of all `threads` can be read by such products. Warps may call it from
// different places.
INLINE void share_copies(int threads) {
  wait_for_copies();
  asm volatile("fence.proxy.async.shared::cta; barrier.sync 1, %0;" :: "r"(threads) : "memory");
}

// Products go between these two. The second names the results, so that none is read earlier.
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void finish_products(float (&c)[16][4], float (&d)[16][4]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 64; i++) asm volatile("" : "+f"(c[i / 4][i % 4]), "+f"(d[i / 4][i % 4]) :: "memory");
}

// Each warp's c[16 x 128] = a[16 x 16] @ b[16 x 128], plus c if `adds`; `a` and the tiles of `c` are
// as in `mma`. The columns of b are a panel's rows; or if TRANSPOSED, its rows are 16 of both panels'.
template <bool TRANSPOSED>
INLINE void group_mma(float (&c)[16][4], const u32 (&a)[4], const u16* b, bool adds) {
  // In 16 bytes: its address, the step to the next panel, and that to the next eight rows.
  constexpr unsigned long long LAYOUT = 2 * PANEL / 16 << 16 | 1024ull / 16 << 32 | 1ull << 62;
#define TILE(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
  asm volatile(
      "{.reg .pred adds; setp.ne.b32 adds, %69, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "
      "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, "
      "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, "
      "%56, %57, %58, %59, %60, %61, %62, %63}, "
      "{%64, %65, %66, %67}, %68, adds, 1, 1, %70;}"
      : TILE(0), TILE(1), TILE(2), TILE(3), TILE(4), TILE(5), TILE(6), TILE(7),
        TILE(8), TILE(9), TILE(10), TILE(11), TILE(12), TILE(13), TILE(14), TILE(15)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(LAYOUT | shared_address(b) % (1 << 18) / 16),
        "r"((int)adds), "n"((int)TRANSPOSED));
#undef TILE
}
