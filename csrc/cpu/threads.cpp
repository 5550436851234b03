#include "cpu/threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <future>
#include <list>
#include <mutex>
#include <utility>

namespace lipkern {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kBetweenPolls{100};

// What GCC makes of `#pragma omp parallel`. LLVM's and Intel's runtimes have it too.
using Parallel = void (*)(void (*body)(void*), void* closure, unsigned threads, unsigned flags);

// Looks where the loader does for torch: among the global symbols, then in torch's own libraries.
// Linking a runtime could start a second pool, as clang's -fopenmp does.
Parallel find_torch_pool() {
  for (void* scope : {RTLD_DEFAULT, dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)})
    if (void* found = dlsym(scope, "GOMP_parallel")) return reinterpret_cast<Parallel>(found);
  return nullptr;
}

const Parallel kTorchPool = find_torch_pool();

// A forked child has lost the pool's threads, and would wait for them for ever.
bool has_pool = kTorchPool && !pthread_atfork(nullptr, nullptr, [] { has_pool = false; });

struct Offer {
  TaskBody body;
  const void* closure;
  int64_t parts, taken = 0, done = 0;
  Offer* next = nullptr;
};

class Loop;

thread_local struct {
  void (*poll)() = nullptr;  // set only in the thread that called the kernel
  Clock::time_point next_poll;
  Loop* loop = nullptr;
} current;

class Loop {
 public:
  Loop(int64_t tasks, bool share, TaskBody body, const void* closure)
      : tasks_(tasks), share_(share), body_(body), closure_(closure) {}

  void work() {
    Loop* const outer = std::exchange(current.loop, this);
    const int worker = started_++;
    ++busy_;
    for (int64_t task; !is_interrupted() && (task = next_++) < tasks_;) body_(closure_, task, worker);
    if (share_) help();
    current.loop = outer;
  }

  bool is_interrupted() {
    if (current.poll && !stopped_ && Clock::now() > current.next_poll) {
      try {
        current.poll();
      } catch (...) {
        interruption_ = std::current_exception(), stopped_ = true;
      }
      current.next_poll = Clock::now() + kBetweenPolls;
    }
    return stopped_;
  }

  void pass_on_interruption() const {
    if (stopped_) std::rethrow_exception(interruption_);
  }

  bool has_helpers() const { return helpers_ > 0; }

  void share(Offer offer) {
    std::unique_lock lock(mutex_);
    offer.next = std::exchange(offers_, &offer);
    changed_.notify_all();
    while (offer.taken < offer.parts) do_part(offer, lock);
    changed_.wait(lock, [&] { return offer.done == offer.parts; });
  }

 private:
  void do_part(Offer& offer, std::unique_lock<std::mutex>& lock) {
    const int64_t part = offer.taken++;
    if (offer.taken == offer.parts) {
      Offer** link = &offers_;
      while (*link != &offer) link = &(*link)->next;
      *link = offer.next;
    }
    lock.unlock();
    offer.body(offer.closure, part, 0);
    lock.lock();
    if (++offer.done == offer.parts) changed_.notify_all();
  }

  void help() {
    std::unique_lock lock(mutex_);
    ++helpers_;
    if (--busy_ == 0) changed_.notify_all();
    while (busy_ > 0) {
      lock.unlock();
      is_interrupted();  // the thread that polls may be this one
      lock.lock();
      changed_.wait_for(lock, kBetweenPolls, [&] { return offers_ || busy_ == 0; });
      if (offers_) do_part(*offers_, lock);
    }
    --helpers_;
  }

  const int64_t tasks_;
  const bool share_;
  const TaskBody body_;
  const void* const closure_;
  std::atomic<int64_t> next_{0};
  std::atomic<int> started_{0}, busy_{0}, helpers_{0};
  std::atomic<bool> stopped_{false};
  std::exception_ptr interruption_;
  std::mutex mutex_;  // guards the offers
  std::condition_variable changed_;
  Offer* offers_ = nullptr;  // those with parts left to take
};

}  // namespace

const char* const kThreadPool = kTorchPool ? "OpenMP" : "std::thread";

void run_tasks(int workers, int64_t tasks, bool share, TaskBody body, const void* closure) {
  Loop loop(tasks, share, body, closure);
  if (workers <= 1 || (tasks <= 1 && !share)) {
    loop.work();
  } else if (has_pool) {
    kTorchPool([](void* self) { static_cast<Loop*>(self)->work(); }, &loop, workers, 0);
  } else {
    std::list<std::future<void> > others;
    for (int i = 1; i < workers; ++i) others.push_back(std::async(std::launch::async, &Loop::work, &loop));
    loop.work();
  }
  loop.pass_on_interruption();
}

bool has_helpers() { return current.loop->has_helpers(); }

void share_parts(int64_t parts, TaskBody body, const void* closure) {
  current.loop->share({body, closure, parts});
}

bool is_interrupted() { return current.loop->is_interrupted(); }

Interruptible::Interruptible(void (*poll)()) : before_(std::exchange(current.poll, poll)) {
  current.next_poll = Clock::now() + kBetweenPolls;
}

Interruptible::~Interruptible() { current.poll = before_; }

}  // namespace lipkern
