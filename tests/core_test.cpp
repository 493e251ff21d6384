// Tensors, random numbers, threads and memory.

#include <atomic>
#include <thread>

#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include "support/support.hpp"

namespace vit::test {
namespace {

MemoryPool malloc_pool() {
  return {[](std::size_t bytes) { return operator new(bytes); },
          [](void* block) { operator delete(block); }};
}

void skip_without_pool() {
  if (!MemoryPool::kEnabled) SKIP("the pool is bypassed under AddressSanitizer");
}

/// Each part waits for the other, for a minute at most.
bool two_parts_meet() {
  std::atomic<int> arrived = 0;
  std::atomic<int> met = 0;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  run_parts(2, [&](int /*part*/) {
    ++arrived;
    while (arrived < 2 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    if (arrived == 2) ++met;
  });
  return met == 2;
}

}  // namespace

TEST_CASE("views share their elements, and clones do not") {
  const Tensor x = Tensor::from({1, 2, 3, 4, 5, 6}, {3, 2});
  const Tensor copy = x.clone();
  x.slice(1, 2).reshape({2}).zero();
  CHECK(x.to_vector() == std::vector<float>{1, 2, 0, 0, 5, 6});
  CHECK(copy.to_vector() == std::vector<float>{1, 2, 3, 4, 5, 6});

  std::vector<float> own{7, 8};
  Tensor::wrap(own.data(), {2}).copy_from(copy.slice(2, 3).reshape({2}));
  CHECK(own == std::vector<float>{5, 6});
}

TEST_CASE("tensors refuse what makes no sense") {
  const Tensor x = Tensor::zeros({3, 2});
  CHECK_FAILS(x.reshape({4}), "cannot reshape [3, 2] to [4]");
  CHECK_FAILS(x.slice(2, 4), "cannot slice 2 to 4 from [3, 2]");
  CHECK_FAILS(x.dim(2), "[3, 2] has no axis 2");
  CHECK_FAILS(x.item(), "needs one element");
  CHECK_FAILS(x.data<std::int32_t>(), "holds fp32, not int32");
  CHECK_FAILS(Tensor::from({1, 2, 3}, {2, 2}), "3 values do not fill the shape [2, 2]");
  CHECK_FAILS(Tensor::empty({2, -1}), "negative size");
  CHECK_FAILS(Tensor::empty({1 << 30, 1 << 30, 1 << 30}), "more than 2^40 elements");
  CHECK_FAILS(Tensor().data(), "undefined");
  CHECK_FAILS(Device::named("tpu"), "without a 'tpu' back end");
  CHECK_THROWS_AS(Device::named("tpu"), DeviceAbsent);
}

TEST_CASE("random tensors depend on the seed and not on the threads") {
  const auto draw = [](std::uint64_t seed, int threads) {
    const ScopedThreads scoped(threads);
    manual_seed(seed);
    return Tensor::randn({50'000}).to_vector();
  };
  CHECK(draw(1, 1) == draw(1, 3));
  CHECK(draw(1, 1) != draw(2, 1));
}

TEST_CASE("random tensors have the moments of their distributions") {
  const auto moment = [](const Tensor& x, int power) {
    double sum = 0;
    for (const float value : x.values()) sum += std::pow(value, power);
    return sum / static_cast<double>(x.size());
  };
  manual_seed(0);
  const Tensor normal = Tensor::randn({200'000});
  CHECK(std::abs(moment(normal, 1)) < 0.01);
  CHECK(std::abs(moment(normal, 2) - 1) < 0.015);
  CHECK(std::abs(moment(normal, 4) - 3) < 0.1);

  const Tensor cut = truncated_normal({200'000}, 1);
  CHECK(std::abs(moment(cut, 1)) < 0.01);
  CHECK(std::abs(moment(cut, 2) - 0.7737) < 0.01);  // the variance of a standard normal cut at ±2
  CHECK(std::all_of(cut.values().begin(), cut.values().end(),
                    [](float value) { return std::abs(value) <= 2; }));
}

TEST_CASE("parallel_for covers each item once, also when nested or called from many threads") {
  const ScopedThreads threads(GENERATE(1, 2, 5));
  std::atomic<int> wrong = 0;
  const auto caller = [&] {
    for (Index items = 0; items < 200; ++items) {
      std::vector<int> visits(items * 3);
      parallel_for(items, 1'000'000, [&](Range outer) {
        parallel_for(outer.size() * 3, 1'000'000, [&](Range inner) {
          for (Index i = inner.begin; i < inner.end; ++i) ++visits[outer.begin * 3 + i];
        });
      });
      if (visits != std::vector<int>(items * 3, 1)) ++wrong;
    }
  };
  std::thread other(caller);
  caller();
  other.join();
  CHECK(wrong == 0);
}

TEST_CASE("parts run at the same time, also after the workers have gone to sleep") {
  for (int round = 0; round < 2; ++round) {
    REQUIRE(two_parts_meet());
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

#ifndef _WIN32
TEST_CASE("the child of a fork has threads too, even if the parent's were busy") {
#ifdef __SANITIZE_THREAD__
  SKIP("ThreadSanitizer allows no new thread after a fork");
#endif
  const auto child_has_threads = [] {
    const pid_t child = fork();
    if (child == 0) _exit(two_parts_meet() ? 0 : 1);
    int status = -1;
    waitpid(child, &status, 0);
    return status == 0;
  };
  REQUIRE(two_parts_meet());
  CHECK(child_has_threads());
  run_parts(2, [&](int part) {
    if (part == 0) CHECK(child_has_threads());
  });
  CHECK(two_parts_meet());
}
#endif

TEST_CASE("an exception in a part reaches the caller, and the threads go on working") {
  const int failing = GENERATE(0, 2);
  CHECK_FAILS(run_parts(3, [&](int part) { require(part != failing, "part ", part); }),
              text("part ", failing));
  std::atomic<int> ran = 0;
  run_parts(3, [&](int /*part*/) { ++ran; });
  CHECK(ran == 3);
  CHECK_FAILS(set_num_threads(0), "0 is not between 1 and 1024");
}

TEST_CASE("the pool asks the system for nothing after warm-up") {
  skip_without_pool();
  const ScopedThreads threads(1);  // a second thread may first get work at any time
  VisionTransformer model(small_config(0.1));
  const TensorDataset data = small_dataset(50);
  std::vector<MemoryStats> after_epoch;
  Trainer(model, {.epochs = 8, .batch_size = 16})
      .fit(data, data, {.quiet = true, .on_epoch = [&](const EpochMetrics&) {
                          after_epoch.push_back(Device::cpu().memory_stats());
                        }});
  REQUIRE(after_epoch.size() == 8);
  REQUIRE(after_epoch.front().system_allocations > 0);
  CHECK(after_epoch.back().system_allocations == after_epoch.front().system_allocations);
  CHECK(after_epoch.back().live_bytes == after_epoch.front().live_bytes);
}

TEST_CASE("the pool's cache is bounded, and blocks return from other threads") {
  skip_without_pool();
  MemoryPool pool = malloc_pool();
  for (std::size_t megabytes = 1; megabytes <= 64; ++megabytes) pool.take(megabytes << 20);
  CHECK(pool.stats().cached_bytes > 0);
  CHECK(pool.stats().cached_bytes <= std::size_t{2 * 64 + 32} << 20);
  pool.release_cache();
  CHECK(pool.stats().cached_bytes == 0);

  const std::size_t before = pool.stats().system_allocations;
  for (int round = 0; round < 20; ++round) std::thread([block = pool.take(1000)] {}).join();
  CHECK(pool.stats().system_allocations == before + 1);
  CHECK(pool.stats().live_bytes == 0);
}

TEST_CASE("attention's memory grows with the tokens, not with their square") {
  skip_without_pool();
  const ScopedThreads threads(1);
  const auto bytes_for = [](Index tokens) {
    MultiHeadAttention layer(16, 1);
    const Tensor x = Tensor::randn({1, tokens, 16});
    Device::cpu().release_cached_memory();
    {
      Tape tape;
      layer.backward(layer.forward(x, tape), tape);
    }
    return Device::cpu().memory_stats().cached_bytes;  // all that the pass took
  };
  CHECK(bytes_for(2048) < 5 * bytes_for(512));
  CHECK(bytes_for(2048) < sizeof(float) * 2048 * 2048 / 2);
}

}  // namespace vit::test
