// The threads of the CPU back end.
#pragma once

#include "common.h"

namespace dlops::cpu {

inline constexpr i64 kCacheLine = 64;

// What each pool thread holds for its tasks. Pages that no task touches cost nothing.
inline constexpr i64 kWorkerMemoryBytes = 8 << 20;

// Independent tasks. Which thread runs which is left to chance, so no result may depend on it.
struct Tasks {
  i64 count = 0;
  void (*run)(const void* closure, i64 index, char* memory) = nullptr;
  const void* closure = nullptr;
  i64 memory_bytes = 0;  // private to a task, and aligned to a cache line
};

// Returns once every task is done. The calling thread takes part, using `memory`. It works alone
// while another caller has the pool, and on tasks that need more memory than pool threads hold.
void run_tasks(const Tasks& tasks, char* memory);

// Calls `task(index)` for each index below `count`. The tasks have no private memory.
template <class Task>
void run_each(i64 count, const Task& task) {
  const auto call = [](const void* closure, i64 index, char*) {
    (*static_cast<const Task*>(closure))(index);
  };
  run_tasks({count, call, &task}, nullptr);
}

}  // namespace dlops::cpu
