/// The flags of a training run, and the run itself.
#pragma once

#include "interrupt.hpp"
#include "program.hpp"

namespace examples {

inline CLI::App& add_model_flags(CLI::App& app, vit::ViTConfig& model) {
  CLI::App& group = *app.add_option_group("Model", "These override the preset and --config.");
  group.add_option("--patch", model.patch_size, "Pixels along a patch's side");
  group.add_option("--embed-dim", model.embed_dim, "The width of a token");
  group.add_option("--depth", model.depth, "Blocks");
  group.add_option("--heads", model.num_heads, "Attention heads");
  group.add_option("--mlp-dim", model.mlp_dim, "The MLP's hidden width");
  group.add_option("--dropout", model.dropout, "The dropout rate");
  group.add_option("--drop-path", model.drop_path, "Stochastic depth in the last block");
  return group;
}

inline void add_recipe_flags(CLI::App& app, vit::Recipe& recipe) {
  CLI::App& group = *app.add_option_group("Recipe", "These override the preset.");
  group.add_option("--epochs", recipe.epochs, "Passes over the training set");
  group.add_option("--batch-size", recipe.batch_size, "Images in a batch, of all ranks together");
  group.add_option("--accumulate", recipe.accumulation_steps, "Batches in an update");
  add_choice(group, "--optimizer", recipe.optimizer, "How the weights decay");
  group.add_option("--lr", recipe.lr, "The peak learning rate");
  group.add_option("--warmup", recipe.warmup, "The share of the run in which the rate rises");
  add_choice(group, "--schedule", recipe.schedule, "The rate after the warm-up");
  group.add_option("--min-lr", recipe.min_lr, "Where the cosine ends");
  group.add_option("--layer-decay", recipe.layer_decay,
                   "Each block's rate, as a share of the next one's");
  group.add_option("--head-lr", recipe.head_lr, "The head's own peak rate; 0 for that of --lr");
  group.add_option("--weight-decay", recipe.weight_decay, "Of the weight matrices");
  group.add_option("--beta1", recipe.beta1, "Adam's decay of the gradients' mean");
  group.add_option("--beta2", recipe.beta2, "Adam's decay of their squares");
  group.add_option("--eps", recipe.eps, "Adam's epsilon");
  group.add_option("--clip", recipe.clip_norm, "The gradients' largest norm; 0 for no clipping");
  group.add_option("--label-smoothing", recipe.label_smoothing,
                   "The share of a target spread over all classes");
  group.add_option("--mixup", recipe.mix.mixup, "Mixup's alpha, such as 0.8; 0 for none");
  group.add_option("--cutmix", recipe.mix.cutmix, "CutMix's alpha, such as 1; 0 for none");
  group.add_option("--ema", recipe.ema,
                   "Score and save a moving average of the weights with this decay, such as 0.999");
  group.add_option("--patience", recipe.patience,
                   "Stop after so many epochs with no better score; 0 never stops early");
  group.add_option("--seed", recipe.seed, "Of the weights, the order, augmentation and dropout")
      ->check(CLI::NonNegativeNumber);
}

/// Where a run computes, and what it writes.
struct RunFlags : DeviceFlags {
  vit::Path out;
  vit::Path metrics;
  bool resume = false;
  bool distributed = false;

  void add_to(CLI::App& app) {
    DeviceFlags::add_to(app);
    CLI::App& group = *app.add_option_group("Run");
    CLI::Option* folder =
        add_path(group, "--out", out, "Default: a new numbered folder under runs/");
    group.add_flag("--resume", resume, "Go on from the checkpoint in --out, if there is one")
        ->needs(folder);
    add_path(group, "--metrics", metrics, "A file that gets a JSON line an epoch");
    group.add_flag("--distributed", distributed,
                   "Train one model on all the ranks that mpirun or srun has started");
  }

  /// Call it once the flags are parsed.
  void start() const {
    if (distributed) join_ranks();
    set_threads();
  }

  /// How the run that `--resume` goes on with was started, if there is one.
  std::optional<vit::SavedRun> resumed() const {
    return resume ? vit::read_saved_run(out, ranks()) : std::nullopt;
  }

  /// Trains, and returns the program's exit status. `test` may be null.
  int fit(vit::Layer& model, const vit::Recipe& recipe, const vit::Dataset& train,
          const vit::Dataset* test, const vit::FitOptions& options = {}) const {
    return fit_with(vit::Trainer(model, recipe, ranks()), train, test, options);
  }

  /// The same with a `Trainer` or a `HeadTrainer`.
  template <class Trainer>
  int fit_with(Trainer trainer, const vit::Dataset& train, const vit::Dataset* test,
               vit::FitOptions options) const {
    const InterruptFlag interrupt("\nstopping as soon as the checkpoint is saved\n");
    options.out = out.empty() ? "runs" : out;
    options.numbered = out.empty();
    options.resume = resume;
    options.metrics = metrics;
    options.stop = &interrupt.raised();
    const vit::FitResult result =
        test != nullptr ? trainer.fit(train, *test, options) : trainer.fit(train, options);
    if (result.finished) return 0;
    std::cout << "to go on, run the same command with: --out " << result.folder << " --resume\n";
    return InterruptFlag::kExitStatus;
  }
};

}  // namespace examples
