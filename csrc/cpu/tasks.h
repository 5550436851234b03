// Workspace and parallel loops. Threads never share a sum, so no result depends on their number.
#pragma once
#include "common/backend.h"
#include "cpu/host.h"
#include "cpu/simd.h"

namespace lipkern::LIPKERN_ISA {

template <class T>
T* allocate(const Context& context, int64_t count, int64_t copies = 1) {
  int64_t bytes;
  const bool overflows =
      __builtin_mul_overflow(count, copies, &bytes) || __builtin_mul_overflow(bytes, sizeof(T), &bytes);
  return static_cast<T*>(context.allocate(context.owner, overflows ? -1 : bytes));
}

// Waking a thread costs about as much as this many multiply-adds.
constexpr double kWorkPerThread = 2e5;

// OpenMP stops and restarts threads when a team changes size, so it is all of them or one.
inline int workers_for(const Context& context, double multiply_adds) {
  return multiply_adds < 2 * kWorkPerThread ? 1 : context.threads;
}

// Calls body(task, worker) for each task.
template <class Body>
void parallel_for(int workers, int64_t tasks, const Body& body) {
  const auto call = [](const void* closure, int64_t task, int worker) {
    (*static_cast<const Body*>(closure))(task, worker);
  };
  run_tasks(workers, tasks, call, &body);
}

}  // namespace lipkern::LIPKERN_ISA
