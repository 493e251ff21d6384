/// Every call to the operating system that the standard library does not cover.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>

#include "vit/core/api.hpp"

namespace vit::os {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

/// The cores that this process may use, within its affinity mask and its container's quota.
VIT_API int available_cores();
/// The lowest number among them.
VIT_API int first_core();

VIT_API int process_id();
/// The running program's file, after any links.
VIT_API std::filesystem::path program_path();
/// An environment variable's value, or nothing. It is a path so that it keeps any script.
VIT_API std::filesystem::path variable(const char* name);
VIT_API bool is_terminal(std::FILE* stream);

/// Memory that starts on a cache line, or null. Very large blocks ask for huge pages.
VIT_API void* allocate(std::size_t bytes);
VIT_API void release(void* block);

/// `fopen` for a path in any script. On failure the file is null and `errno` says why.
VIT_API File open(const std::filesystem::path& path, const char* mode);

/// Reads up to `bytes` bytes, and returns their number, or -1. Many threads may read one file.
VIT_API std::int64_t read_at(std::FILE* file, void* to, std::uint64_t offset, std::uint64_t bytes);

/// Waits until the file's bytes are on the disk. On failure `errno` says why.
VIT_API bool sync(std::FILE* file);

/// Takes the file for this process until it is closed or the process dies. False if it is taken.
VIT_API bool try_lock(std::FILE* file);

}  // namespace vit::os

#ifndef VIT_COMPILED
#include "vit/core/os.impl.hpp"
#endif
