// Runs a launch: block after block, each lane on a fiber.
//
// Waves are as far apart as the barriers allow: one runs all the way to its next barrier before
// another starts. So a missing barrier gives a wrong result every time, and not once in a million.
#include <signal.h>
#include <sys/mman.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <mutex>

#include "host_model/machine.h"

// Saves the registers that a callee must keep, and continues on another stack. swapcontext would
// make a system call each time.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .type switch_stack, @function
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace dlops::model {

Position position;

namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr int kSavedRegisters = 6;
constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

enum class State { ready, in_wave_instruction, at_barrier, returned };

struct Lane {
  void* stack_pointer;
  State state;
  WaveInstruction instruction;
};

const Kernel* kernel;
const void* arguments;
Lane lanes[kMaxThreads];
void* operands[kMaxThreads];
void *launcher_stack, *scheduler_stack;
char failure[1024];
const void* failed_address;
thread_local bool in_kernel;

// One for each lane, and one for the scheduler, so that a fault can abandon them all.
char* stack_top(int index) {
  static char* const stacks = [] {
    char* const all =
        static_cast<char*>(mmap(nullptr, kStackBytes * (kMaxThreads + 1), PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    for (int stack = 0; stack <= kMaxThreads; ++stack) {
      mprotect(all + stack * kStackBytes, 4096, PROT_NONE);
    }
    return all;
  }();
  return stacks + (index + 1) * kStackBytes - index % 64 * 1088;  // staggered across cache sets
}

void* new_fiber(int index, void (*body)()) {
  void** const frame = reinterpret_cast<void**>(stack_top(index)) - 2;
  frame[0] = reinterpret_cast<void*>(body);
  frame[1] = nullptr;
  return frame - kSavedRegisters;
}

// Lanes hand over to each other directly; the last one that is ready returns to the scheduler.
void* next_ready(u32 thread, u32 end) {
  for (; thread < end; ++thread) {
    if (lanes[thread].state != State::ready) continue;
    position.thread = thread;
    return lanes[thread].stack_pointer;
  }
  return nullptr;
}

void suspend(State state) {
  const u32 thread = position.thread;
  lanes[thread].state = state;
  void* const next = next_ready(thread + 1, (thread | (kernel->wave_size - 1)) + 1);
  switch_stack(&lanes[thread].stack_pointer, next != nullptr ? next : scheduler_stack);
}

void run_lane() {
  kernel->run(arguments, position.shared);
  suspend(State::returned);
}

// Returns whether the wave stopped at a barrier.
bool run_wave(int first) {
  const int end = first + kernel->wave_size;
  while (void* const start = next_ready(first, end)) {
    switch_stack(&scheduler_stack, start);
    const Lane* leader = nullptr;
    for (int thread = first; thread < end; ++thread) {
      Lane& lane = lanes[thread];
      if (lane.state == State::returned) {
        operands[thread] = nullptr;
      } else if (leader == nullptr) {
        leader = &lane;
      } else if (lane.state != leader->state || lane.instruction != leader->instruction) {
        position.thread = thread;
        fault("lanes of one wave wait at different barriers or wave instructions");
      }
    }
    const bool executes = leader != nullptr && leader->state == State::in_wave_instruction;
    if (executes) leader->instruction(operands + first, kernel->wave_size);
    report_accesses(first, kernel->wave_size);
    for (int thread = first; thread < end; ++thread) {
      if (lanes[thread].state != State::returned) lanes[thread].state = State::ready;
    }
    if (!executes) return leader != nullptr;
  }
  return false;
}

void run_block(bool backwards) {
  reset_lds(kernel->threads);
  for (int thread = 0; thread < kernel->threads; ++thread) {
    lanes[thread] = {new_fiber(thread, run_lane), State::ready, nullptr};
  }
  const int waves = kernel->threads / kernel->wave_size;
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (int turn = 0; turn < waves; ++turn) {
      waiting |= run_wave((backwards ? waves - 1 - turn : turn) * kernel->wave_size);
    }
  }
}

const u32* grid;
bool starts_backwards;

[[noreturn]] void end_launch() {
  void* abandoned;
  switch_stack(&abandoned, launcher_stack);
  __builtin_unreachable();
}

// Neighbouring blocks order their waves oppositely, since a race may show in only one order.
void run_grid() {
  bool backwards = starts_backwards;
  for (position.block[2] = 0; position.block[2] < grid[2]; ++position.block[2]) {
    for (position.block[1] = 0; position.block[1] < grid[1]; ++position.block[1]) {
      for (position.block[0] = 0; position.block[0] < grid[0]; ++position.block[0]) {
        run_block(backwards);
        backwards = !backwards;
      }
    }
  }
  end_launch();
}

struct sigaction outer_actions[NSIG];

void on_signal(int number, siginfo_t* info, void*) {
  if (!in_kernel) {
    sigaction(number, &outer_actions[number], nullptr);  // the other thread faults again, there
    return;
  }
  if (number == SIGFPE) fault("integer division by zero");
  if (number == SIGILL) fault("the kernel trapped");
  failed_address = info->si_addr;
  fault("access out of bounds");
}

void run_catching_signals() {
  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  for (const int number : kSignals) sigaction(number, &action, &outer_actions[number]);
  in_kernel = true;
  switch_stack(&launcher_stack, new_fiber(kMaxThreads, run_grid));
  in_kernel = false;
  for (const int number : kSignals) sigaction(number, &outer_actions[number], nullptr);
}

}  // namespace

void fault(const char* format, ...) {
  const int used =
      std::snprintf(failure, sizeof failure, "block (%u, %u, %u), thread %u: ", position.block[0],
                    position.block[1], position.block[2], position.thread);
  va_list values;
  va_start(values, format);
  std::vsnprintf(failure + used, sizeof failure - used, format, values);
  va_end(values);
  end_launch();
}

void meet_block() {
  lanes[position.thread].instruction = nullptr;
  suspend(State::at_barrier);
}

void meet_wave(WaveInstruction instruction, void* mine) {
  lanes[position.thread].instruction = instruction;
  operands[position.thread] = mine;
  suspend(State::in_wave_instruction);
}

// What -fsanitize=alignment,bounds calls. The sanitizer's own library would end the process.
struct SourceLocation {
  const char* file;
  u32 line, column;
};

extern "C" void __ubsan_handle_type_mismatch_v1(const SourceLocation* at, const void* address) {
  failed_address = address;
  fault("misaligned access at %s:%u", at->file, at->line);
}

extern "C" void __ubsan_handle_out_of_bounds(const SourceLocation* at, long index) {
  fault("index %d is outside its array at %s:%u", static_cast<int>(index), at->file, at->line);
}

// Returns null, or what went wrong.
extern "C" const char* dlops_model_run(const Kernel* launched, const u32* blocks,
                                       const void* launch_arguments, bool backwards) {
  static std::mutex mutex;
  thread_local std::string report;
  const std::lock_guard lock(mutex);
  kernel = launched;
  grid = blocks;
  arguments = launch_arguments;
  starts_backwards = backwards;
  failure[0] = '\0';
  failed_address = nullptr;
  position.shared_bytes = kernel->shared_bytes;
  position.shared = allocate(max_of(kernel->shared_bytes, 1));

  run_catching_signals();
  report = failure;
  if (const void* const stray = find_stray_write(); stray != nullptr && report.empty()) {
    report = "write out of bounds";
    failed_address = stray;
  }
  if (failed_address != nullptr) report += ": " + describe_address(failed_address);
  release(position.shared);
  position.shared = nullptr;
  return report.empty() ? nullptr : report.c_str();
}

}  // namespace dlops::model
