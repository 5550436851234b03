// Memory from the operating system. Compiled once, for the baseline instruction set.
#pragma once
#include <cstdint>

namespace lipkern {

// Asks for 2 MB pages before the first touch; page faults otherwise rival the arithmetic.
void prefer_huge_pages(void* data, int64_t bytes);

// Blocks that are freed together.
class HostMemory {
 public:
  HostMemory() = default;
  HostMemory(const HostMemory&) = delete;
  ~HostMemory();
  void* take(int64_t bytes);

 private:
  void* newest_ = nullptr;  // each block starts with the address of the one before
};

}  // namespace lipkern
