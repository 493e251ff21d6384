// Times whole models: inference, or the Trainer's step with its loss and AdamW.

#include <vit/train/training_step.hpp>

#include "common/program.hpp"
#include "presets.hpp"
#include "profiler.hpp"
#include "table.hpp"

namespace {

using namespace bench;

struct Options {
  Index batch = 1;
  std::string mode = "infer";
  int image_size = 224;
  double seconds = 2;
  bool profile = false;
  bool from_host = false;
  bool recompute = false;
  int lora_rank = 0;
  double patch_dropout = 0;
  double merge_share = 0;
  examples::DeviceFlags flags;
};

/// GFLOP/s of the fastest of a few GEMMs that stay in cache, on every thread at once.
double measure_peak(vit::Device device, vit::DType precision) {
  const vit::DType operands = device.driver().operand_type(precision);
  double best = 0;
  for (const Index k_size : {192, 384, 768}) {
    const Index rows = device.is_host() ? 192 : 8192;
    const Index outputs =
        device.is_host() ? 256 * 384 / k_size * (precision == vit::DType::f32 ? 1 : 4) : 8192;
    const vit::Parameter weight(Tensor::randn({outputs, k_size}).to(device));
    weight.set_precision(precision);
    Tensor x = Tensor::randn({rows, k_size}).to(device);
    x = x.backend().convert(x, operands);
    const int threads = device.is_host() ? vit::num_threads() : 1;
    constexpr int kRepeats = 20;
    const Timing timing = measure(device, 0.1, [&] {
      vit::run_parts(threads, [&](int /*thread*/) {
        for (int i = 0; i < kRepeats; ++i) device.backend().linear(x, weight.operand(true), {});
      });
    });
    best = std::max(best, 2e-6 * static_cast<double>(threads * kRepeats * rows * k_size * outputs) /
                              timing.least_ms);
  }
  return best;
}

void profile(vit::Device device, vit::DType precision, const Timing& timing,
             vit::FunctionRef<void()> work, Table& table) {
  const double peak = measure_peak(device, precision);
  const vit::DType operands = device.driver().operand_type(precision);
  const double attention_peak = operands == precision ? peak : measure_peak(device, operands);
  const Profiler profiler(device);
  const int calls = static_cast<int>(std::clamp(1000 / timing.median_ms, 1.0, 100.0));
  for (int call = 0; call < calls; ++call) work();
  double all_seconds = 0;
  for (const auto& [op, total] : profiler.totals()) all_seconds += total.seconds;
  table.say("");
  for (const auto& [op, total] : profiler.totals()) {
    const double speed = total.flops / 1e9 / total.seconds;
    const double limit = op.starts_with("attention") ? attention_peak : peak;
    table.add({word("op", op, "op                 "),
               number("ms", 1000 * total.seconds / calls, "      ms"),
               number("time_percent", 100 * total.seconds / all_seconds, "% of time", 1),
               number("gflops", speed, "GFLOP/s", 0),
               number("peak_percent", 100 * speed / limit, "% of peak", 0),
               number("peak_gflops", limit, "peak", 0)});
  }
  table.say("");
}

void time_model(const std::string& name, vit::ViTConfig config, const Options& options,
                Table& table) {
  config.dropout = 0;
  config.image_size = options.image_size;
  vit::VisionTransformer model(config);
  const Tensor images = Tensor::randn({options.batch, 3, config.image_size, config.image_size});
  const std::vector<float> expected =
      model.forward(images.slice(options.batch - 1, options.batch)).to_vector();
  if (options.lora_rank != 0) model.add_lora({.rank = options.lora_rank});
  options.flags.place(model);
  model.set_recomputation(options.recompute);
  model.set_patch_dropout(options.patch_dropout);
  const vit::Device device = model.device();
  const vit::DType precision = model.precision();

  // The last image's logits must be those that it gets alone, in fp32 on the CPU.
  const Tensor input = images.to(device);
  const auto logits_error = [&] {
    return relative_error(model.forward(input).slice(options.batch - 1, options.batch).to_vector(),
                          expected);
  };
  double difference = logits_error();
  vit::require(difference < (precision == vit::DType::f32    ? 1e-4
                             : precision == vit::DType::bf16 ? 0.05
                                                             : 0.2),
               "the logits are off by ", difference);
  if (options.merge_share != 0) {  // which changes the logits, so their error has no limit
    model.set_token_merging(options.merge_share);
    difference = logits_error();
    vit::require(std::isfinite(difference), "the logits are not finite with merged tokens");
  }

  const bool trains = options.mode == "train";
  const auto report = [&](vit::FunctionRef<void()> work) {
    Timing timing{};
    const std::size_t bytes =
        peak_bytes(device, [&] { timing = measure(device, options.seconds, work); });
    const double gflop =
        (trains ? 3 : 1) * static_cast<double>(options.batch) * vit::summarize(config).flops / 1e9;
    table.add({word("model", name, "model"), count("patch", config.patch_size, "patch"),
               count("tokens", config.num_tokens(), "tokens"),
               number("median_ms", timing.median_ms, "median ms"), spread("spread", timing),
               number("images_per_second",
                      1000 * static_cast<double>(options.batch) / timing.median_ms, "images/s"),
               number("gflop", gflop, "GFLOP", 1), memory(bytes), error(difference),
               word("mode", options.mode), count("batch", options.batch),
               number("merge_tokens", options.merge_share, ""), count("lora", options.lora_rank),
               number("patch_dropout", options.patch_dropout, "")});
  };
  if (!trains) {
    const auto infer = [&] { model.forward(options.from_host ? images : input); };
    report(infer);
    if (options.profile) profile(device, precision, measure(device, 0, infer), infer, table);
    return;
  }

  const vit::Recipe recipe{
      .batch_size = static_cast<int>(options.batch), .lr = 1e-5, .clip_norm = 0};
  const vit::TensorDataset data(images, std::vector<std::int32_t>(options.batch, 1));
  const vit::Epoch epoch(options.batch, 0, 0, false);
  vit::UpdateSamples samples(data, epoch.order, {});
  if (!device.is_host() && !options.from_host) samples.keep_on(device);
  vit::Optimizer optimizer = recipe.make_optimizer(model);
  vit::Classification task;
  task.prepare(model, recipe, data);
  vit::TrainingStep step(model, task, optimizer, recipe, data);
  const auto learn = [&] { step.run(samples, 0); };
  const auto loss_of_a_step = [&] {
    step.reset_totals({});
    learn();
    return step.totals()[0];
  };
  const double first_loss = loss_of_a_step();
  const double second_loss = loss_of_a_step();
  vit::require(second_loss < first_loss, "a step took the loss from ", first_loss, " to ",
               second_loss);
  report(learn);
  const auto learn_op_by_op = [&] {
    step.executor().pause();
    learn();
  };
  if (options.profile) profile(device, precision, measure(device, 0, learn), learn_op_by_op, table);
}

int run(CLI::App& app, int argc, char** argv) {
  using vit::ViTConfig;
  Options options;
  std::vector<std::string> models{"tiny", "small", "base"};
  std::vector<int> patches{16, 8};
  vit::Path config_file;
  bool json = false;
  CLI::Option* by_name =
      app.add_option("--model", models, "Default: tiny small base")->check(CLI::IsMember(kPresets));
  examples::add_path(app, "--config", config_file, "A JSON file that describes another model")
      ->excludes(by_name);
  app.add_option("--patch", patches, "Default: 16 8");
  app.add_option("--image-size", options.image_size, "Default: 224");
  app.add_option("--batch", options.batch, "Default: 1")->check(CLI::Range(1, 1 << 16));
  app.add_option("--mode", options.mode, "Default: infer")
      ->check(CLI::IsMember({"infer", "train"}));
  app.add_option("--seconds", options.seconds, "For each row; default: 2")
      ->check(CLI::Range(0.0, 600.0));
  app.add_flag("--profile", options.profile,
               "Show the time by op, and its speed as a share of the measured peak");
  app.add_flag("--from-host", options.from_host, "On a GPU, also gather and upload each batch");
  app.add_flag("--recompute", options.recompute, "In training, run each block again in backward");
  app.add_option("--lora", options.lora_rank, "Give the blocks LoRA adapters of this rank");
  app.add_option("--patch-dropout", options.patch_dropout,
                 "In training, the share of patches to leave out");
  examples::add_merging_option(app, options.merge_share);
  app.add_flag("--json", json, "Print a line of JSON for each row");
  options.flags.add_to(app);
  app.parse(argc, argv);
  options.flags.set_threads();

  vit::Linear trial(1, 1);  // so that a precision that cannot be had is refused first
  options.flags.place(trial);
  vit::require(options.mode == "infer" || trial.precision() != vit::DType::i8,
               "int8 is for inference; train in fp32 or bf16");
  vit::require(options.mode == "infer" || options.merge_share == 0,
               "--merge-tokens is for inference");
  Table table(json, trial.device(), trial.precision());
  table.introduce(
      vit::text(options.mode == "train" ? "a training step" : "inference", ": batch ",
                options.batch, ", ", options.image_size, " px",
                options.merge_share != 0
                    ? vit::text(", merging tokens to save ", options.merge_share, " of the work")
                    : ""));
  if (!config_file.empty()) models = {"config"};
  for (const std::string& name : models) {
    for (const int patch : patches) {
      ViTConfig config = config_file.empty()
                             ? kPresets.at(name)(patch)
                             : vit::TransformerBuilder::from_file(config_file).config();
      config.patch_size = patch;
      time_model(name, config, options, table);
      trial.device().release_cached_memory();
    }
  }
  table.say(
      "\nGFLOP is of the whole batch, with every token through every block. Memory includes the "
      "weights.\nThe error is that of the logits beside unmerged fp32 on the CPU, as a share of "
      "the "
      "largest.");
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program("model_bench", "Times Vision Transformers.", argc, argv, run);
}
