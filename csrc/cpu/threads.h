// Parallel loops. Compiled once, for the baseline instruction set.
#pragma once
#include <cstdint>

namespace lipkern {

extern const char* const kThreadPool;

// Takes a closure, a task, and the worker that runs it. It must not throw.
using TaskBody = void (*)(const void*, int64_t, int);

// Calls the body once for each task in [0, tasks), with workers in [0, workers). Tasks start in order, as
// workers fall free. If the tasks `share`, a worker with none left stays to help with the others.
void run_tasks(int workers, int64_t tasks, bool share, TaskBody body, const void* closure);

// For a running task: whether a worker waits for something to help with.
bool has_helpers();

// For a task that has helpers: runs parts of it with them, and returns when all are done.
void share_parts(int64_t parts, TaskBody body, const void* closure);

// For a running task: whether its loop has been interrupted, and it should return.
bool is_interrupted();

// While one exists, this thread's loops call `poll` now and then. If that throws, they stop and pass it on.
class Interruptible {
 public:
  explicit Interruptible(void (*poll)());
  Interruptible(const Interruptible&) = delete;
  ~Interruptible();

 private:
  void (*before_)();
};

}  // namespace lipkern
