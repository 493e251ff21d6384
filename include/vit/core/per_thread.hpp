#pragma once

#include <utility>

namespace vit {

/// This thread's `T`, made on first use and not zeroed. Unlike a plain `thread_local` it also works
/// in a static object's destructor, which runs after the main thread's own have gone.
template <class T>
T& per_thread() {
  thread_local T* object = nullptr;
  struct Owner {
    ~Owner() { delete std::exchange(object, nullptr); }
  };
  if (object == nullptr) {
    thread_local const Owner owner;
    object = new T;
  }
  return *object;
}

}  // namespace vit
