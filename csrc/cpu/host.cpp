#include "cpu/host.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>
#include <utility>

#ifdef _OPENMP
#include <omp.h>
#else
#include <future>
#include <vector>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace lipkern {

constexpr int64_t kLine = 64, kPage = 4096, kHugePage = 2 << 20;

#ifdef _OPENMP
const char* const kThreadPool = "OpenMP";
#else
const char* const kThreadPool = "std::thread";
#endif

void run_tasks(int workers, int64_t tasks, void (*body)(const void*, int64_t, int), const void* closure) {
  std::atomic<int64_t> next{0};
  const auto work = [&](int worker) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;)
      body(closure, task, worker);
  };
  // A forked child has lost OpenMP's threads, so one worker must not touch the pool.
  if (workers <= 1 || tasks <= 1) return work(0);
#ifdef _OPENMP
#pragma omp parallel num_threads(workers)
  work(omp_get_thread_num());
#else
  std::vector<std::future<void> > others;
  for (int worker = 1; worker < workers; ++worker)
    others.push_back(std::async(std::launch::async, work, worker));
  work(0);
#endif
}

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
