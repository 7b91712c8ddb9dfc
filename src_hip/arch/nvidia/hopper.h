// Hopper's asynchronous instructions: barriers in shared memory, the tensor copy engine (TMA) and
// warpgroup matrix multiplies. Shared memory is named by its 32-bit address.
#pragma once

#include "element.h"

namespace dlops::hopper {

DLOPS_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// True in one lane of a converged warp.
DLOPS_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

DLOPS_DEVICE void warp_barrier() { __syncwarp(); }

// Orders no memory. One that did would wait for this thread's stores to global memory.
DLOPS_DEVICE void cluster_barrier() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Lets other blocks read what this thread stored in shared memory, after the next cluster barrier.
DLOPS_DEVICE void publish_to_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

// For the one set of whole warps in a block that calls it.
template <int kThreads>
DLOPS_DEVICE void barrier_of() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// A whole warpgroup gives up all but so many registers a thread, and another waits to claim them.
template <int kRegisters>
DLOPS_DEVICE void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DLOPS_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Barriers ----

DLOPS_DEVICE void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DLOPS_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DLOPS_DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DLOPS_DEVICE void arrive_in_block(u32 barrier, u32 cluster_rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(cluster_rank)
      : "memory");
}

DLOPS_DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Returns once the phase of this parity is complete. Parity 1 of a new barrier already is.
DLOPS_DEVICE void wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// ---- Tensor copies, which complete on a barrier ----

DLOPS_DEVICE void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

DLOPS_DEVICE void load_box(u32 to, const void* map, u32 barrier, const int (&at)[5]) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

// Writes the same addresses in both blocks of a cluster.
DLOPS_DEVICE void load_box_for_pair(u32 to, const void* map, u32 barrier, const int (&at)[5]) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(to),
      "l"(map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "h"(u16{3})
      : "memory");
}

DLOPS_DEVICE void load_im2col_2d(u32 to, const void* map, u32 barrier, int c, int w, int h, int n,
                                 u16 tap_w, u16 tap_h) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
      "l"(map), "r"(barrier), "r"(c), "r"(w), "r"(h), "r"(n), "h"(tap_w), "h"(tap_h)
      : "memory");
}

DLOPS_DEVICE void load_im2col_3d(u32 to, const void* map, u32 barrier, int c, int w, int h, int d,
                                 int n, u16 tap_w, u16 tap_h, u16 tap_d) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(to),
      "l"(map), "r"(barrier), "r"(c), "r"(w), "r"(h), "r"(d), "r"(n), "h"(tap_w), "h"(tap_h),
      "h"(tap_d)
      : "memory");
}

// ---- Plain accesses ----

// Hides how the pointer was made, or each index from it would be added up with its parts anew.
template <class T>
DLOPS_DEVICE T* settled(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

DLOPS_DEVICE void start_copy_16_bytes(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DLOPS_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DLOPS_DEVICE void load_16_bytes(u32 (&word)[4], u32 from) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
               : "r"(from)
               : "memory");
}

DLOPS_DEVICE void load_16_bytes_of_block(u32 (&word)[4], u32 from, u32 cluster_rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5;"
      "ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [remote]; }"
      : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
      : "r"(from), "r"(cluster_rank)
      : "memory");
}

DLOPS_DEVICE float load_float(u32 from) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(from) : "memory");
  return value;
}

DLOPS_DEVICE void store_float(u32 to, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(value) : "memory");
}

DLOPS_DEVICE void store_16_bytes(void* global, const u32 (&word)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(word[0]), "r"(word[1]),
               "r"(word[2]), "r"(word[3])
               : "memory");
}

// The low `kBytes` of `word`. A predicate, not a branch, so that several stores interleave.
template <int kBytes>
DLOPS_DEVICE void store_element_if(u32 wanted, void* global, u32 word) {
  if constexpr (kBytes == 2) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(wanted),
                 "l"(global), "r"(word)
                 : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(wanted),
                 "l"(global), "r"(word)
                 : "memory");
  }
}

// Four 8x8 matrices of 16-bit values. Lane l addresses row l % 8 of matrix l / 8.
template <bool kTransposed>
DLOPS_DEVICE void load_matrices(u32 (&pair)[4], u32 row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pair[0]), "=r"(pair[1]), "=r"(pair[2]), "=r"(pair[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pair[0]), "=r"(pair[1]), "=r"(pair[2]), "=r"(pair[3])
                 : "r"(row)
                 : "memory");
  }
}

template <bool kTransposed>
DLOPS_DEVICE void store_matrices(u32 row, const u32 (&pair)[4]) {
  if constexpr (kTransposed) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(pair[0]), "r"(pair[1]), "r"(pair[2]), "r"(pair[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(pair[0]), "r"(pair[1]), "r"(pair[2]), "r"(pair[3])
                 : "memory");
  }
}

// ---- Warpgroup multiplies ----

// sums += a * b, for 64 x kColumns x 32 bytes of terms; float32 is read as TF32. Register 4j + 2i +
// e of lane l in warp w is row 16w + 8i + l / 4, column 8j + 2 * (l % 4) + e. The instruction lists
// every register, so dlops/kernelsets/hopper.py writes the specialisations.
template <int kColumns>
struct Multiply;

DLOPS_DEVICE void begin_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DLOPS_DEVICE void commit_multiplies() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
DLOPS_DEVICE void await_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the sums across the asynchronous multiplies.
template <int kCount>
DLOPS_DEVICE void pin(float (&sums)[kCount]) {
  DLOPS_UNROLL
  for (int index = 0; index < kCount; ++index) asm volatile("" : "+f"(sums[index])::"memory");
}

DLOPS_DEVICE void pin(u32 (&operand)[4]) {
  DLOPS_UNROLL
  for (u32& word : operand) asm volatile("" : "+r"(word)::"memory");
}

}  // namespace dlops::hopper
