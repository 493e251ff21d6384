// Times one piece of work on a device, for scripts/gpu_check.py to set beside PyTorch.
// It prints a JSON line with the median time and, for a pass over memory, the bytes moved.

#include <algorithm>
#include <chrono>
#include <iostream>

#include <vit/vit.hpp>

#include "common/program.hpp"

namespace {

using vit::Index;
using vit::Tensor;

struct Bench {
  vit::Device device;
  vit::DType precision;
  Index batch;

  Tensor random(const vit::Shape& shape) const {
    const Tensor x = Tensor::randn(shape);
    return (precision == x.dtype() ? x : x.backend().convert(x, precision)).to(device);
  }

  /// Several calls go between two waits, so that the device's queue stays full.
  void time(vit::FunctionRef<void()> work, std::size_t bytes = 0) const {
    const auto milliseconds_each = [&](int calls) {
      const auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < calls; ++call) work();
      device.synchronize();
      return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
                 .count() /
             calls;
    };
    milliseconds_each(1);
    const int calls = static_cast<int>(std::clamp(50 / milliseconds_each(1), 1.0, 1000.0));
    std::vector<double> times(7);
    for (double& each : times) each = milliseconds_each(calls);
    std::sort(times.begin(), times.end());
    std::cout << R"({"ms": )" << times[times.size() / 2] << R"(, "bytes": )" << bytes << "}\n";
  }

  void attention(Index tokens) const {
    const Tensor packed = random({batch, tokens, 3 * 768});
    const Tensor dy = random({batch, tokens, 768});
    const vit::Backend& ops = device.backend();
    time([&] {
      ops.attention_backward(dy, {packed, packed}, ops.attention({packed, packed}, 12, {}), {});
    });
  }

  /// The batch is on the device already. A training step is a graph, as it is in the Trainer.
  void model(vit::ViTConfig config, bool train) const {
    config.dropout = 0;
    vit::VisionTransformer model(config);
    model.to(device);
    model.set_precision(precision);
    const Tensor images = Tensor::randn({batch, 3, 224, 224}).to(device);
    if (!train) return time([&] { model.forward(images); });

    const Tensor labels = Tensor::zeros({batch}, vit::DType::i32, device);
    vit::AdamW optimizer(model.parameters(), {.lr = 1e-5});
    const auto step = [&] {
      vit::Tape tape;
      optimizer.zero_grad();
      const Tensor logits = model.forward(images, tape);
      model.backward(
          device.backend().cross_entropy(logits, labels, {}, 0, static_cast<float>(batch)).grad,
          tape);
      optimizer.apply_step({});
    };
    optimizer.prepare_step();
    step();
    const auto graph = device.driver().record(step);
    time([&] {
      optimizer.prepare_step();
      graph != nullptr ? graph->replay() : step();
    });
  }

  void memory_pass(const std::string& name) const {
    const vit::Backend& ops = device.backend();
    const Tensor x = random({batch, 197, 768});
    const Tensor other = random(x.shape());
    const Tensor ones = Tensor::full({768}, 1).to(device);
    if (name == "copy") return time([&] { other.copy_from(x); }, 2 * x.bytes());
    if (name == "gelu") return time([&] { ops.gelu(x, true); }, 3 * x.bytes());
    if (name == "layer_norm")
      return time([&] { ops.layer_norm({x, other}, ones, ones, 1e-6F); }, 4 * x.bytes());
    const vit::Parameter weights(Tensor::randn(x.shape()).to(device));
    vit::AdamW optimizer({weights});
    weights.grad().copy_from(weights.value());
    optimizer.prepare_step();
    time([&] { optimizer.apply_step({}); }, 7 * weights.value().bytes());
  }
};

int run(CLI::App& app, int argc, char** argv) {
  std::string work;
  std::string device_name = "auto";
  std::string model = "ViT-Base";
  Index batch = 1;
  Index tokens = 197;
  app.add_option("work", work)
      ->required()
      ->check(
          CLI::IsMember({"attention", "train", "infer", "copy", "gelu", "layer_norm", "adamw"}));
  app.add_option("--device", device_name, "It computes in bf16 if it can");
  app.add_option("--model", model)
      ->check(CLI::IsMember({"ViT-Tiny", "ViT-Small", "ViT-Base", "ViT-Large"}));
  app.add_option("--batch", batch)->check(CLI::PositiveNumber);
  app.add_option("--tokens", tokens, "Of attention, which has 12 heads of 64")
      ->check(CLI::PositiveNumber);
  app.parse(argc, argv);

  const vit::Device device = vit::Device::named(device_name);
  const Bench bench{
      device, device.computes_in(vit::DType::bf16) ? vit::DType::bf16 : vit::DType::f32, batch};
  if (work == "attention") {
    bench.attention(tokens);
  } else if (work == "train" || work == "infer") {
    for (const vit::Preset& preset : vit::presets()) {
      if (preset.name == model) bench.model(preset.config, work == "train");
    }
  } else {
    bench.memory_pass(work);
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program("device_bench", "Times one piece of work on a device.",
                               [&](CLI::App& app) { return run(app, argc, argv); });
}
