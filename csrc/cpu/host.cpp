#include "cpu/host.h"

#include <cstdlib>
#include <new>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace lipkern {

constexpr int64_t kLine = 64, kPage = 4096, kHugePage = 2 << 20;

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  if (bytes < 2 * kHugePage) return;
  const uintptr_t first = (uintptr_t(data) + kPage - 1) / kPage * kPage;
  madvise(reinterpret_cast<void*>(first), (bytes - kPage) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

HostMemory::~HostMemory() {
  while (newest_) std::free(std::exchange(newest_, *static_cast<void**>(newest_)));
}

void* HostMemory::take(int64_t bytes) {
  void* block = nullptr;
  if (bytes < 0 || posix_memalign(&block, kLine, size_t(bytes) + kLine)) throw std::bad_alloc();
  prefer_huge_pages(block, bytes);
  *static_cast<void**>(block) = std::exchange(newest_, block);
  return static_cast<char*>(block) + kLine;
}

}  // namespace lipkern
