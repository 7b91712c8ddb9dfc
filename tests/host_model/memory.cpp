// Device memory: every allocation has pages of its own, between unmapped ones.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "host_model/machine.h"

extern "C" __attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);

namespace dlops::model {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kGuard = 1 << 20;  // wide, because a wrong row or sample lands far away
constexpr size_t kLargestPoisoned = 256 << 20, kLargest = size_t{64} << 30;

struct Allocation {
  char* pages;
  size_t page_bytes;
  char* first;
  size_t bytes;
};

std::mutex& mutex = *new std::mutex;
auto& allocations = *new std::map<const void*, Allocation>;  // by the start of the front guard

const Allocation* around(const void* address) {
  const auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return nullptr;
  const Allocation& found = std::prev(next)->second;
  return address < found.pages + found.page_bytes + kGuard ? &found : nullptr;
}

// By hand, since AddressSanitizer intercepts memcmp and these bytes are forbidden.
const char* repair(char* first, char* last) {
  unsigned char all = kPoison;
  for (const char* at = first; at != last; ++at) all &= *at;
  if (all == kPoison) return nullptr;
  const char* const stray = std::find_if(first, last, [](char c) { return c != char(kPoison); });
  std::fill(first, last, char(kPoison));
  return stray;
}

// These two tell AddressSanitizer, if it is there.
void forbid(const void* first, size_t bytes) {
  if (__asan_poison_memory_region != nullptr) __asan_poison_memory_region(first, bytes);
}

void permit(const void* first, size_t bytes) {
  if (__asan_unpoison_memory_region != nullptr) __asan_unpoison_memory_region(first, bytes);
}

}  // namespace

char* allocate(size_t bytes) {
  if (bytes > kLargest) return nullptr;
  const size_t page_bytes = round_up(bytes, kPage);
  void* const mapping = mmap(nullptr, page_bytes + 2 * kGuard, PROT_NONE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  char* const pages = static_cast<char*>(mapping) + kGuard;
  if (mprotect(pages, page_bytes, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapping, page_bytes + 2 * kGuard);
    return nullptr;
  }
  char* const end = pages + page_bytes;
  char* const first = end - round_up(bytes, 16);
  if (bytes <= kLargestPoisoned) std::memset(first, kPoison, bytes);
  for (const auto& [from, to] : {std::pair(pages, first), std::pair(first + bytes, end)}) {
    std::memset(from, kPoison, to - from);
    forbid(from, to - from);
  }
  const std::lock_guard lock(mutex);
  allocations[mapping] = {pages, page_bytes, first, bytes};
  return first;
}

bool release(void* memory) {
  const std::lock_guard lock(mutex);
  const Allocation* const found = around(memory);
  if (found == nullptr || found->first != memory) return false;
  permit(found->pages, found->page_bytes);
  munmap(found->pages - kGuard, found->page_bytes + 2 * kGuard);
  allocations.erase(found->pages - kGuard);
  return true;
}

bool is_allocated(const void* first, size_t bytes) {
  const std::lock_guard lock(mutex);
  const Allocation* const found = around(first);
  return found != nullptr && first >= found->first &&
         static_cast<const char*>(first) + bytes <= found->first + found->bytes;
}

std::string describe_address(const void* address) {
  const std::lock_guard lock(mutex);
  const Allocation* const found = around(address);
  if (found == nullptr) {
    return "address " + std::to_string(reinterpret_cast<size_t>(address)) + ", in no allocation";
  }
  return "byte " + std::to_string(static_cast<const char*>(address) - found->first) + " of " +
         (found->first == position.shared ? "LDS" : "an allocation") + " of " +
         std::to_string(found->bytes) + " bytes";
}

const void* find_stray_write() {
  const std::lock_guard lock(mutex);
  const void* stray = nullptr;
  for (const auto& [mapping, item] : allocations) {
    for (const char* found : {repair(item.pages, item.first),
                              repair(item.first + item.bytes, item.pages + item.page_bytes)}) {
      if (stray == nullptr) stray = found;
    }
  }
  return stray;
}

extern "C" void* dlops_model_allocate(size_t bytes) { return allocate(bytes); }
extern "C" void dlops_model_release(void* memory) { release(memory); }

}  // namespace dlops::model
