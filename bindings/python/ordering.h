// Keeps a launch in order with the other streams that its tensors live on.
#pragma once

#include <vector>

#include "operand.h"

namespace dlops::python {

class Ordering {
 public:
  Ordering(DLDevice device, void* stream) : device_(device), stream_(stream) {}

  void add_home(void* home);

  // Makes the launch stream wait for the homes. Returns false if it cannot for all of them, which
  // is when the launch is captured into a graph that a home is no part of.
  bool fork();

  // Makes the homes wait for the launch, so that their allocators may reuse memory as usual.
  void join();

  // A DLPack deleter takes no stream, so it must not run before the launch has finished.
  void hold(std::vector<Lease> leases);

 private:
  bool is_default(void* stream) const;
  bool is_capturing(void* stream) const;

  DLDevice device_;
  void* stream_;
  std::vector<void*> homes_;
};

// Drops the held tensors whose launches have finished.
void release_finished();

// Scratch from the device's stream-ordered pool, or from the heap on the CPU.
class PoolScratch {
 public:
  PoolScratch(DLDevice device, size_t bytes, void* stream) : device_(device), stream_(stream) {
    if (bytes > 0) check(dlops_allocate(device, bytes, stream, &memory_));
  }
  PoolScratch(const PoolScratch&) = delete;
  ~PoolScratch() {
    if (memory_ != nullptr) dlops_free(device_, memory_, stream_);
  }
  void* get() const { return memory_; }

 private:
  DLDevice device_;
  void* stream_;
  void* memory_ = nullptr;
};

}  // namespace dlops::python
