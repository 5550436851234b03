// A stack that can be left and resumed. swapcontext makes a system call at each switch, to save the
// signal mask, so x86-64 has a switch of its own and only other processors pay for it.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>

#if defined(__x86_64__) && defined(__ELF__) && !defined(LIPKERN_PORTABLE_FIBERS)
#define LIPKERN_X86_FIBERS
extern "C" void lipkern_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .type lipkern_switch_stack, @function
lipkern_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#else
#include <ucontext.h>
#endif

namespace lipkern::cuda::emulator {

class Fiber {
 public:
  // Stands for the stack of whoever switches away from it.
  Fiber() = default;

  // `entry` never returns.
  explicit Fiber(void (*entry)()) : stack_(new char[kStackBytes]) {
#ifdef LIPKERN_X86_FIBERS
    // Six saved registers, the entry point, and a null return address that aligns its frame.
    void** frame = reinterpret_cast<void**>(uintptr_t(stack_.get() + kStackBytes) / 16 * 16) - 8;
    for (int i = 0; i < 8; ++i) frame[i] = i == 6 ? reinterpret_cast<void*>(entry) : nullptr;
    top_ = frame;
#else
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack_.get();
    context_.uc_stack.ss_size = kStackBytes;
    makecontext(&context_, entry, 0);
#endif
  }

  Fiber(const Fiber&) = delete;

  void switch_to(Fiber& next) {
#ifdef LIPKERN_X86_FIBERS
    lipkern_switch_stack(&top_, next.top_);
#else
    swapcontext(&context_, &next.context_);
#endif
  }

 private:
  // Not a whole number of pages, or the tops of all the stacks would compete for a few cache sets.
  static constexpr size_t kStackBytes = 96 * 1024 + 1088;
  std::unique_ptr<char[]> stack_;
#ifdef LIPKERN_X86_FIBERS
  void* top_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace lipkern::cuda::emulator
