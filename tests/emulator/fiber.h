// Stack switching, with the hints that AddressSanitizer needs to follow it.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif
#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

class Fiber {
 public:
  // Gives the fiber a stack, the first time, and makes `entry` its next code. `entry` begins with
  // arrive_from() and never returns.
  void reset(void (*entry)()) {
    if (!stack_) {
      void* mapping = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (mapping == MAP_FAILED) throw std::bad_alloc();
      mprotect(mapping, kGuardBytes, PROT_NONE);
      stack_ = static_cast<char*>(mapping) + kGuardBytes;
      // Stacks that all began at the same offset in a page would share a few cache sets.
      static size_t created = 0;
      stack_bytes_ = kStackBytes - created++ % 61 * 64;
    }
#ifdef __SANITIZE_ADDRESS__
    __asan_unpoison_memory_region(stack_, stack_bytes_);
#endif
    prepare_registers(entry);
  }

  void switch_to(Fiber& next) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(nullptr, next.stack_, next.stack_bytes_);
#endif
    swap_registers(&registers_, &next.registers_);
    arrive_from(next);
  }

  // Also how the calling thread's own stack becomes known.
  static void arrive_from([[maybe_unused]] Fiber& previous) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(nullptr, const_cast<const void**>(&previous.stack_),
                                    &previous.stack_bytes_);
#endif
  }

 private:
  static constexpr size_t kStackBytes = 128 << 10, kGuardBytes = 64 << 10;

#ifdef __x86_64__
  // Ten times as fast as swapcontext, which makes a system call for the signal mask.
  using Registers = void*;

  __attribute__((naked, noinline, noipa)) static void swap_registers(Registers*, Registers*) {
    asm(".irp r, rbx, rbp, r12, r13, r14, r15\n pushq %\\r\n .endr\n"
        "movq %rsp, (%rdi)\n movq (%rsi), %rsp\n"
        ".irp r, r15, r14, r13, r12, rbp, rbx\n popq %\\r\n .endr\n"
        "ret");
  }

  void prepare_registers(void (*entry)()) {
    constexpr int kSavedRegisters = 6;
    void** top = reinterpret_cast<void**>(static_cast<char*>(stack_) + stack_bytes_);
    *--top = nullptr;  // where a call would have left its return address
    *--top = reinterpret_cast<void*>(entry);
    registers_ = top - kSavedRegisters;
  }
#else
  using Registers = ucontext_t;

  static void swap_registers(Registers* from, Registers* to) { swapcontext(from, to); }

  void prepare_registers(void (*entry)()) {
    getcontext(&registers_);
    registers_.uc_stack.ss_sp = stack_;
    registers_.uc_stack.ss_size = stack_bytes_;
    makecontext(&registers_, entry, 0);
  }
#endif

  Registers registers_{};
  void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
};

}  // namespace emulator
