// The host's twin of src_hip/arch/nvidia/hopper.h.
#pragma once

#include "element.h"

namespace dlops::hopper {

inline float fabsf(float value) { return __builtin_fabsf(value); }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline bool isfinite(float value) { return __builtin_isfinite(value); }

inline u32 shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - model::position.shared + model::kFirstSharedAddress;
}

inline char* own_shared(u32 address, int bytes) {
  return model::shared_at(address, bytes, model::position.rank);
}

inline bool elect_one() { return lane_index() == 0; }
inline void warp_barrier() { model::wave_barrier(); }
inline void cluster_barrier() { model::meet_cluster(); }
inline void publish_to_cluster() {}

template <int kThreads>
inline void barrier_of() {
  model::meet_threads(kThreads);
}

template <int kRegisters>
inline void keep_registers() {
  warp_barrier();
}

template <int kRegisters>
inline void claim_registers() {
  warp_barrier();
}

using model::init_barrier;
inline void publish_barriers() {}
inline void arrive(u32 barrier) { model::arrive(barrier, model::position.rank, 0); }
inline void arrive_in_block(u32 barrier, u32 rank) { model::arrive(barrier, rank, 0); }
inline void arrive_expecting(u32 barrier, u32 bytes) {
  model::arrive(barrier, model::position.rank, bytes);
}
inline void wait(u32 barrier, u32 parity) { model::await_phase(barrier, parity); }

inline void prefetch_map(const void*) {}

inline void load_box(u32 to, const void* map, u32 barrier, const int (&at)[5]) {
  model::load_tensor(to, map, barrier, model::position.rank, 5, at, nullptr);
}

inline void load_box_for_pair(u32 to, const void* map, u32 barrier, const int (&at)[5]) {
  for (u32 rank = 0; rank < 2; ++rank) model::load_tensor(to, map, barrier, rank, 5, at, nullptr);
}

inline void load_im2col_2d(u32 to, const void* map, u32 barrier, int c, int w, int h, int n,
                           u16 tap_w, u16 tap_h) {
  const int at[] = {c, w, h, n};
  const u16 taps[] = {tap_w, tap_h};
  model::load_tensor(to, map, barrier, model::position.rank, 4, at, taps);
}

inline void load_im2col_3d(u32 to, const void* map, u32 barrier, int c, int w, int h, int d, int n,
                           u16 tap_w, u16 tap_h, u16 tap_d) {
  const int at[] = {c, w, h, d, n};
  const u16 taps[] = {tap_w, tap_h, tap_d};
  model::load_tensor(to, map, barrier, model::position.rank, 5, at, taps);
}

// Its alignment is what the sanitizer checks.
struct alignas(16) Words {
  u32 word[4];
};

template <class T>
T* settled(T* pointer) {
  return pointer;
}

inline void start_copy_16_bytes(u32 to, const void* from) {
  const Words words = *static_cast<const Words*>(from);
  model::store_later(own_shared(to, 16), &words, 16);
}

inline void finish_copies() {
  model::commit_copies();
  model::await_copies(0);
}

inline void load_16_bytes_of_block(u32 (&word)[4], u32 from, u32 rank) {
  __builtin_memcpy(word, model::shared_at(from, 16, rank), 16);
}

inline void load_16_bytes(u32 (&word)[4], u32 from) {
  load_16_bytes_of_block(word, from, model::position.rank);
}

inline float load_float(u32 from) { return *reinterpret_cast<float*>(own_shared(from, 4)); }
inline void store_float(u32 to, float value) {
  *reinterpret_cast<float*>(own_shared(to, 4)) = value;
}

inline void store_16_bytes(void* global, const u32 (&word)[4]) {
  *static_cast<Words*>(global) = {word[0], word[1], word[2], word[3]};
}

template <int kBytes>
inline void store_element_if(u32 wanted, void* global, u32 word) {
  if (wanted) kBytes == 2 ? *static_cast<u16*>(global) = word : *static_cast<u32*>(global) = word;
}

template <bool kTransposed>
inline void load_matrices(u32 (&pair)[4], u32 row) {
  model::load_matrices(pair, own_shared(row, 16), 4, kTransposed);
}

template <bool kTransposed>
inline void store_matrices(u32 row, const u32 (&pair)[4]) {
  model::store_matrices(own_shared(row, 16), pair, kTransposed);
}

template <int kColumns>
struct Multiply {
  template <class T, int kTransposeA, int kTransposeB, int kAdds = 1>
  static void run(float (&sums)[kColumns / 2], u64 a, u64 b) {
    model::start_multiply({sums, kColumns, kDTypeOf<T>, a, b, {}, kTransposeA, kTransposeB, kAdds});
  }

  template <class T>
  static void by_transposed(float (&sums)[kColumns / 2], const u32 (&a)[4], u64 b) {
    model::start_multiply(
        {sums, kColumns, kDTypeOf<T>, 0, b, {a[0], a[1], a[2], a[3]}, false, true, true});
  }

  template <int kAdds>
  static void from_registers(float (&sums)[kColumns / 2], const u32 (&a)[4], u64 b) {
    model::start_multiply(
        {sums, kColumns, DType::f32, 0, b, {a[0], a[1], a[2], a[3]}, false, false, kAdds});
  }
};

inline void begin_multiplies() {}
using model::commit_multiplies;

template <int kPending>
inline void await_multiplies() {
  model::await_multiplies(kPending);
}

template <class Registers>
inline void pin(Registers&) {}

}  // namespace dlops::hopper
