#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#ifndef _WIN32
#include <pthread.h>
#endif

#include "vit/core/function_ref.hpp"

namespace vit {

/// Threads for parts that last microseconds. Each worker has a mailbox that it polls for a while
/// before it sleeps. The caller takes back a part that its worker has not begun, so a worker that
/// another program keeps off the cores delays nobody.
class ThreadPool {
 public:
  using Part = FunctionRef<void(int)>;

  /// The process's pool. It is never destroyed: a static object's destructor may still run a model.
  static ThreadPool& instance() {
    static ThreadPool& pool = *new ThreadPool;
    return pool;
  }

  void run(int parts, Part part) {
    if (busy_.exchange(true, std::memory_order_acquire)) {
      for (int index = 0; index < parts; ++index) part(index);
      return;
    }
    const Release release{busy_};
    const int threads = start_workers(parts - 1) + 1;
    for (int index = 1; index < threads; ++index) worker(index).post(part);
    std::exception_ptr first_error = attempt(part, 0);
    for (int index = threads; index < parts && !first_error; ++index)
      first_error = attempt(part, index);
    for (int index = 1; index < threads; ++index) worker(index).run_if_not_begun();
    for (int index = 1; index < threads; ++index) {
      const std::exception_ptr error = worker(index).finish();
      if (!first_error) first_error = error;
    }
    if (first_error) std::rethrow_exception(first_error);
  }

 private:
  class Worker;

  ThreadPool() {
#ifndef _WIN32
    // A forked child has none of the threads. It abandons their mailboxes, and starts its own.
    static ThreadPool* const pool = this;
    pthread_atfork(nullptr, nullptr, [] {
      pool->workers_ = nullptr;
      pool->busy_ = false;
    });
#endif
  }

  struct Release {
    std::atomic<bool>& busy;
    ~Release() { busy.store(false, std::memory_order_release); }
  };

  /// Returns how many of them there are: a container may limit the number of threads.
  int start_workers(int wanted) {
    if (workers_ == nullptr) workers_ = new std::deque<Worker>;
    try {
      while (std::cmp_less(workers_->size(), wanted))
        workers_->emplace_back(static_cast<int>(workers_->size()) + 1);
      return wanted;
    } catch (const std::system_error&) {
      return static_cast<int>(workers_->size());
    }
  }

  Worker& worker(int part) { return (*workers_)[part - 1]; }

  static std::exception_ptr attempt(Part part, int index) {
    try {
      part(index);
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  class alignas(128) Worker {
   public:
    explicit Worker(int index) : index_(index) {
      std::thread([this] {
        while (true) {
          wait_for(State::posted);
          run_if_not_begun();
        }
      }).detach();
    }

    void post(Part part) {
      part_ = part;
      announce(State::posted);
    }

    void run_if_not_begun() {
      State expected = State::posted;
      if (!state_.compare_exchange_strong(expected, State::running)) return;
      error_ = attempt(part_, index_);
      announce(State::idle);
    }

    std::exception_ptr finish() {
      wait_for(State::idle);
      return std::exchange(error_, nullptr);
    }

   private:
    enum class State : std::uint8_t { idle, posted, running };

    void announce(State state) {
      state_ = state;
      if (sleepers_ == 0) return;
      const std::lock_guard lock(mutex_);
      changed_.notify_all();
    }

    /// Spins, then offers the core to other threads, then sleeps.
    void wait_for(State wanted) {
      using namespace std::chrono_literals;
      const auto start = std::chrono::steady_clock::now();
      while (state_ != wanted) {
        const auto waited = std::chrono::steady_clock::now() - start;
        if (waited > 500us) return sleep_for(wanted);
        if (waited > 10us) std::this_thread::yield();
      }
    }

    void sleep_for(State wanted) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      // A worker whose part was taken back wakes all the same: more parts are likely to follow.
      if (wanted == State::idle) {
        changed_.wait(lock, [&] { return state_ == wanted; });
      } else if (state_ != wanted) {
        changed_.wait(lock);
      }
      --sleepers_;
    }

    std::atomic<State> state_ = State::idle;
    std::atomic<int> sleepers_ = 0;
    int index_;
    Part part_;
    std::exception_ptr error_;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  std::atomic<bool> busy_ = false;  // a second caller runs its parts itself
  std::deque<Worker>* workers_ = nullptr;
};

}  // namespace vit
