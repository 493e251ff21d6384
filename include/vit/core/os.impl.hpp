#pragma once

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <thread>

#include "vit/core/os.hpp"

#ifdef _WIN32
#include <io.h>
#include <process.h>
#include <sys/locking.h>
#else
#include <sched.h>
#include <sys/file.h>
#include <unistd.h>
#endif

namespace vit::os {

VIT_API int available_cores() {
  int cores = static_cast<int>(std::thread::hardware_concurrency());
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    cores = CPU_COUNT(&allowed);
  }
  std::ifstream limit("/sys/fs/cgroup/cpu.max");  // "quota period", or "max period"
  if (int quota = 0, period = 0; limit >> quota >> period && period > 0) {
    cores = std::min(cores, (quota + period - 1) / period);
  }
#endif
  return std::max(cores, 1);
}

#ifdef _WIN32

VIT_API int process_id() { return _getpid(); }
VIT_API bool stdout_is_terminal() { return _isatty(_fileno(stdout)) != 0; }
VIT_API File open(const std::filesystem::path& path, const char* mode) {
  return File(_wfopen(path.c_str(), std::filesystem::path(mode).c_str()));
}
VIT_API bool sync(std::FILE* file) { return std::fflush(file) == 0 && _commit(_fileno(file)) == 0; }
VIT_API bool try_lock(std::FILE* file) { return _locking(_fileno(file), _LK_NBLCK, 1) == 0; }

#else

VIT_API int process_id() { return getpid(); }
VIT_API bool stdout_is_terminal() { return isatty(STDOUT_FILENO) != 0; }
VIT_API File open(const std::filesystem::path& path, const char* mode) {
  return File(std::fopen(path.c_str(), mode));
}
VIT_API bool sync(std::FILE* file) { return std::fflush(file) == 0 && fsync(fileno(file)) == 0; }
VIT_API bool try_lock(std::FILE* file) {
  // A file system with no locks at all (Lustre, by default) must not stop a run.
  return flock(fileno(file), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

#endif

}  // namespace vit::os
