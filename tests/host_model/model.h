// What a kernel compiled for the host calls. Free of includes, so that kernels compile quickly.
#pragma once

#include "common.h"

namespace dlops::model {

// One entry point, exported by the kernel's library under the name of its GPU function.
struct Kernel {
  void (*run)(const void* arguments, void* shared);
  int argument_bytes, shared_bytes, threads, wave_size;
};

struct Position {
  u32 thread, block[3];
  char* shared;  // the start of the block's LDS
  int shared_bytes;
};
extern Position position;

// Ends the launch, which then reports this message.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

void meet_block();

// An instruction of the whole wave. Once every lane has arrived, `instruction` runs once, with
// each lane's `operands`, or null for a lane that has returned.
using WaveInstruction = void (*)(void* const* operands, int wave_size);
void meet_wave(WaveInstruction instruction, void* operands);

u32 read_lane(u32 value, u32 lane);
u32 wave_uniform(u32 value);
void wave_barrier();

// d += a * b for one wave. The operands are a lane's registers.
enum class MatrixUnit { rdna3_wmma, rdna4_wmma, cdna_mfma, nvidia_mma };
struct MatrixShape {
  MatrixUnit unit;
  int m, n, k;
  DType dtype;
};
void matrix_multiply(const MatrixShape& shape, const void* a, const void* b, float* d);

// ldmatrix: `count` 8x8 matrices of 16-bit elements, whose rows lanes 0 to 8 * count - 1 point at.
void load_matrices(u32* registers, const void* row, int count, bool transposed);

void lds_load(void* registers, const void* from, int bytes);
void lds_store(void* to, const void* registers, int bytes);

// The halves of cp.async that concern LDS.
void store_later(void* to, const void* registers, int bytes);
void commit_copies();
void await_copies(int pending_groups);

}  // namespace dlops::model
