// What only the emulator can see: its own faults, and what the back end asks of the card.

#include "emulator.hpp"

#include <vit/train/training_step.hpp>

#include "support/support.hpp"

namespace vit::test {

using emulator::counters;

TEST_CASE("the emulator refuses kernels that a card would hang or fault on", "[device]") {
  using namespace emulator;
  const auto run = [](const std::function<void()>& kernel) { run_grid(kernel, 1, 64, 1024); };
  CHECK_FAILS(run([] {
                if (thread_index() != 7) sync_block();
              }),
              "others wait at a barrier");
  CHECK_FAILS(run([] {
                if (thread_index() != 7) shuffle(1, 0);
              }),
              "only part of a warp");
  CHECK_FAILS(run([] { shared_memory()[1024] = {}; }), "wrote past its shared memory");

  const auto load_rows_at = [&](int stride, int offset) {
    run([=] {
      std::uint32_t registers[4];
      load_matrices(registers, shared_memory() + thread_index() % 8 * stride + offset, false);
    });
  };
  CHECK_FAILS(load_rows_at(16, 8), "misaligned");
  CHECK_FAILS(load_rows_at(16, 1024), "outside the block's shared memory");
  const std::size_t before = counters().bank_conflicts;
  load_rows_at(128, 0);
  CHECK(counters().bank_conflicts - before == 2 * 4 * 7);  // warps, matrices, extra cycles
}

TEST_CASE("attention has no bank conflicts", "[device]") {
  const Index size = GENERATE(16, 32, 64, 80, 128);
  const Tensor packed = on_device(Tensor::randn({1, 70, 3 * size}), test_precision());
  test_device().synchronize();
  counters() = {};
  const Attended out = packed.backend().attention({packed, packed}, 1, {});
  packed.backend().attention_backward(out.y, {packed, packed}, out, {});
  test_device().synchronize();
  CHECK(counters().wide_shared_accesses > 0);
  CHECK(counters().bank_conflicts == 0);
}

TEST_CASE("a steady step is one graph launch, with no allocation and no wait", "[device]") {
  VisionTransformer model(small_config(0.1));
  place(model);
  const TensorDataset data = small_dataset(4);
  const Recipe recipe{.batch_size = 2, .accumulation_steps = 2, .class_weights = {1, 2, 3, 4, 5}};
  Optimizer optimizer = recipe.make_optimizer(model);
  TrainingStep step(model, optimizer, recipe, data);
  const Epoch epoch(4, 0, 0, true);
  for (Index update = 0; update < 8; ++update) {
    if (update == 2) counters() = {};
    step.run(UpdateSamples(data, epoch.order, {}), update);
  }
  CHECK(counters().graph_launches == 6);
  CHECK(counters().launches == 6 * 4);  // which bring the labels, class weights, key and rates
  CHECK(counters().allocations == 0);
  CHECK(counters().host_waits == 0);
  CHECK(std::isfinite(step.totals().loss));
}

TEST_CASE("steady inference of a small batch is one graph, whatever the depth", "[device]") {
  VisionTransformer model(small_config());
  place(model);
  const Tensor images = on_device(Tensor::randn({1, 2, 12, 12}));
  for (int call = 0; call < 5; ++call) {
    counters() = {};
    model.embed(images);
  }
  CHECK(counters().graph_launches == 1);
  CHECK(counters().launches <= 2);  // to bf16 and back
  CHECK(counters().allocations == 0);
  CHECK(counters().host_waits == 0);
}

TEST_CASE("inference goes on where there is no room for its graph", "[device]") {
  VisionTransformer model(small_config());
  place(model);
  const Tensor images = Tensor::randn({1, 2, 12, 12});
  const std::vector<float> expected = model.forward(images).to_vector();
  std::vector<void*> all_the_rest;
  for (std::size_t bytes = 1 << 30; bytes > 0; bytes /= 2) {
    if (void* block = nullptr; cudaMalloc(&block, bytes) == cudaSuccess)
      all_the_rest.push_back(block);
  }
  for (int call = 0; call < 4; ++call) CHECK(model.forward(images).to_vector() == expected);
  for (void* block : all_the_rest) cudaFree(block);
}

TEST_CASE("too little memory gives the sizes, after the cache has made room", "[device]") {
  const auto megabytes = [](Index count) {
    return Tensor::empty({count, 1 << 18}, DType::f32, test_device());
  };
  megabytes(512);
  CHECK_NOTHROW(megabytes(576));
  CHECK_THROWS_WITH(megabytes(2048),
                    Catch::Matchers::Matches("cuda: out of memory: 2048 MiB are needed, and [0-9]+ "
                                             "of the card's 1024 MiB are free.*"));
}

TEST_CASE("an unusable card is named, and the CPU is the best device", "[no-card]") {
  CHECK(Device::best() == Device::cpu());
  CHECK_FAILS(Device::named("cuda"),
              emulator::capability() == 0
                  ? "cuda: cannot find a card"
                  : "the emulated card is too old: it is sm_70, and sm_75 is needed");
}

TEST_CASE("a card before sm_80 refuses bf16", "[sm_75]") {
  Linear layer(1, 1);
  layer.to(Device::best());
  CHECK_FAILS(layer.set_precision(DType::bf16),
              "cuda (emulated card, sm_75) cannot compute in bf16");
}

}  // namespace vit::test
