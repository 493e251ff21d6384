/// What the example programs share: errors, Ctrl-C, and the flags of a training run.
#pragma once

#include <atomic>
#include <csignal>
#include <exception>
#include <iostream>
#include <string>

#include <CLI/CLI.hpp>

#include <vit/vit.hpp>

namespace examples {

/// Runs a program's body. Any failure becomes one line on standard error and a non-zero status.
inline int run_program(const char* name, const char* description,
                       vit::FunctionRef<int(CLI::App&)> body) {
  try {
    CLI::App app(description, name);
    try {
      return body(app);
    } catch (const CLI::Success& help) {
      return app.exit(help);
    }
  } catch (const std::exception& error) {
    std::cout.flush();
    std::cerr << name << ": " << error.what() << '\n';
    return 1;
  }
}

/// Becomes true at the first Ctrl-C or SIGTERM. A second one ends the process at once.
inline const std::atomic<bool>& stop_on_interrupt() {
  static std::atomic<bool> stop = false;
  for (const int signal : {SIGINT, SIGTERM}) {
    std::signal(signal, [](int received) {
      stop = true;
      std::signal(received, SIG_DFL);
    });
  }
  return stop;
}

inline void add_model_flags(CLI::App& app, vit::ViTConfig& model) {
  CLI::App& group = *app.add_option_group("Model", "These override the preset and --config.");
  group.add_option("--image-size", model.image_size, "A size above the data's pads the images");
  group.add_option("--patch", model.patch_size, "Pixels along a patch's side");
  group.add_option("--embed-dim", model.embed_dim, "The width of a token");
  group.add_option("--depth", model.depth, "Blocks");
  group.add_option("--heads", model.num_heads, "Attention heads");
  group.add_option("--mlp-dim", model.mlp_dim, "The MLP's hidden width");
  group.add_option("--dropout", model.dropout, "The dropout rate");
  group.add_option("--drop-path", model.drop_path, "Stochastic depth in the last block");
}

inline void add_recipe_flags(CLI::App& app, vit::Recipe& recipe) {
  CLI::App& group = *app.add_option_group("Recipe", "These override the preset.");
  group.add_option("--epochs", recipe.epochs, "Passes over the training set");
  group.add_option("--batch-size", recipe.batch_size, "Images in a batch");
  group.add_option("--accumulate", recipe.accumulation_steps, "Batches in an update");
  group.add_option("--lr", recipe.lr, "The peak learning rate");
  group.add_option("--warmup", recipe.warmup, "The share of the run in which the rate rises");
  group.add_option("--weight-decay", recipe.weight_decay, "Of the weight matrices");
  group.add_option("--clip", recipe.clip_norm, "The gradients' largest norm; 0 for no clipping");
  group.add_option("--label-smoothing", recipe.label_smoothing,
                   "The share of a target spread over all classes");
  group.add_option("--seed", recipe.seed, "Of the weights, the order, augmentation and dropout")
      ->check(CLI::NonNegativeNumber);
}

/// Where a run computes, and what it writes.
struct RunFlags {
  int threads = vit::num_threads();
  std::string device = "auto";
  std::string precision = "auto";
  std::string out;
  std::string metrics;
  bool resume = false;

  void add_to(CLI::App& app) {
    CLI::App& group = *app.add_option_group("Run");
    group.add_option("--threads", threads, "Default: every core")
        ->check(CLI::Range(1, vit::kMaxThreads));
    group.add_option("--device", device, "Default: auto")
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
    group.add_option("--precision", precision, "Default: bf16 on a card that has it, else fp32")
        ->check(CLI::IsMember({"auto", "fp32", "bf16"}));
    CLI::Option* folder =
        group.add_option("--out", out, "Default: a new numbered folder under runs/");
    group.add_flag("--resume", resume, "Go on from the checkpoint in --out, if there is one")
        ->needs(folder);
    group.add_option("--metrics", metrics, "A file that gets a JSON line an epoch");
  }

  /// Puts the model on the chosen device, in the chosen precision.
  void place(vit::Layer& model) const {
    model.to(vit::Device::named(device));
    const bool bf16 =
        precision == "auto" ? model.device().computes_in(vit::DType::bf16) : precision == "bf16";
    model.set_precision(bf16 ? vit::DType::bf16 : vit::DType::f32);
  }

  /// Trains, and returns the program's exit status.
  int fit(vit::Layer& model, const vit::Recipe& recipe, const vit::Dataset& train,
          const vit::Dataset& test) const {
    const vit::FitOptions options{.out = out.empty() ? "runs" : out,
                                  .numbered = out.empty(),
                                  .resume = resume,
                                  .metrics = metrics,
                                  .stop = &stop_on_interrupt()};
    const vit::FitResult result = vit::Trainer(model, recipe).fit(train, test, options);
    if (result.finished) return 0;
    std::cout << "to go on, run the same command with: --out " << result.folder << " --resume\n";
    return 128 + SIGINT;
  }
};

}  // namespace examples
