// LD_PRELOAD this to make a process see a CPU with AVX2, and without AVX-512, AVX-VNNI or AMX.
// Linux is asked to fault on each CPUID instruction, and the signal's handler answers in its place.
// It needs `cpuid_fault` in /proc/cpuinfo, and affects no other process.

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#include <asm/prctl.h>
#include <cpuid.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

namespace {

constexpr unsigned bits(std::initializer_list<int> places) {
  unsigned mask = 0;
  for (const int place : places) mask |= 1U << place;
  return mask;
}

/// For this thread and those that it starts.
bool allow_cpuid(bool allowed) {
  return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed ? 1L : 0L) == 0;
}

void answer_cpuid(int /*signal*/, siginfo_t* info, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto* code = reinterpret_cast<const unsigned char*>(registers[REG_RIP]);
  if (info->si_code != SI_KERNEL || code[0] != 0x0f || code[1] != 0xa2) {
    std::signal(SIGSEGV, SIG_DFL);  // a real fault
    std::raise(SIGSEGV);
    return;
  }
  const auto leaf = static_cast<unsigned>(registers[REG_RAX]);
  const auto subleaf = static_cast<unsigned>(registers[REG_RCX]);
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  allow_cpuid(true);
  __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
  allow_cpuid(false);
  if (leaf == 7 && subleaf == 0) {
    ebx &= ~bits({16, 17, 21, 26, 27, 28, 30, 31});  // AVX-512 F, DQ, IFMA, PF, ER, CD, BW, VL
    ecx &= ~bits({1, 6, 11, 12, 14});                // VBMI, VBMI2, VNNI, BITALG, VPOPCNTDQ
    edx &= ~bits({2, 3, 8, 22, 23, 24, 25});         // 4VNNIW, 4FMAPS, VP2INTERSECT, FP16, AMX
  } else if (leaf == 7 && subleaf == 1) {
    eax = ebx = ecx = edx = 0;  // AVX-VNNI, AVX-512 BF16, AVX10 and all that is newer
  }
  registers[REG_RAX] = eax;
  registers[REG_RBX] = ebx;
  registers[REG_RCX] = ecx;
  registers[REG_RDX] = edx;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) void hide_extensions() {
  struct sigaction action {};
  action.sa_sigaction = answer_cpuid;
  action.sa_flags = SA_SIGINFO;
  if (sigaction(SIGSEGV, &action, nullptr) == 0 && allow_cpuid(false)) return;
  std::perror("only_avx2: this CPU or kernel cannot fault on CPUID");
  std::_Exit(1);
}

}  // namespace

/// Whether this thread has written to the registers that only AVX-512 and AMX have. A CPU that
/// cannot tell counts as a yes.
extern "C" bool used_more_than_avx2() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __cpuid_count(0xd, 1, eax, ebx, ecx, edx);
  if ((eax & bits({2})) == 0) return true;
  asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(1));  // the states that are in use
  return (eax & bits({5, 6, 7, 17, 18})) != 0;
}
