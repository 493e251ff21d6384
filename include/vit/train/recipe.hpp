#pragma once

#include <cstdint>
#include <ostream>
#include <vector>

#include "vit/core/named_enum.hpp"
#include "vit/data/mix.hpp"
#include "vit/optim/ema.hpp"
#include "vit/optim/optimizer.hpp"
#include "vit/optim/schedule.hpp"

namespace vit {

enum class Schedule : std::uint8_t { constant, cosine };
constexpr std::array<std::string_view, 2> names_of(Schedule /*type*/) {
  return {"constant", "cosine"};
}

/// Everything that decides a run's result, besides the model and the data.
struct Recipe {
  int epochs = 10;
  int batch_size = 64;
  int accumulation_steps = 1;  ///< the batches that make one update
  OptimizerKind optimizer = OptimizerKind::adamw;
  double lr = 1e-3;
  double weight_decay = 0.05;  ///< of the weight matrices alone
  Schedule schedule = Schedule::cosine;
  double warmup = 0.1;  ///< the share of the run in which the rate rises
  double min_lr = 0;    ///< where the cosine ends
  double layer_decay = 1;
  double clip_norm = 1;  ///< 0 for no clipping
  double label_smoothing = 0;
  std::vector<float> class_weights{};
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  std::uint64_t seed = 0;  ///< of the order, the augmentation and dropout
  Mix mix{};
  /// The head's own peak rate, if not 0: a new head must learn faster than trained layers.
  double head_lr = 0;
  /// If not 0, the decay of a moving average of the weights, which is what is scored and saved.
  double ema = 0;
  /// If not 0, the run ends after so many epochs in a row that were no better than the best.
  int patience = 0;

  /// Calls `visit(name, field)` for each field of a recipe, const or not.
  template <class Self, class Visit>
  static void for_each_field(Self& recipe, const Visit& visit) {
    visit("epochs", recipe.epochs);
    visit("batch_size", recipe.batch_size);
    visit("accumulation_steps", recipe.accumulation_steps);
    visit("optimizer", recipe.optimizer);
    visit("lr", recipe.lr);
    visit("weight_decay", recipe.weight_decay);
    visit("schedule", recipe.schedule);
    visit("warmup", recipe.warmup);
    visit("min_lr", recipe.min_lr);
    visit("layer_decay", recipe.layer_decay);
    visit("clip_norm", recipe.clip_norm);
    visit("label_smoothing", recipe.label_smoothing);
    visit("class_weights", recipe.class_weights);
    visit("beta1", recipe.beta1);
    visit("beta2", recipe.beta2);
    visit("eps", recipe.eps);
    visit("seed", recipe.seed);
    visit("mixup", recipe.mix.mixup);
    visit("cutmix", recipe.mix.cutmix);
    visit("head_lr", recipe.head_lr);
    visit("ema", recipe.ema);
    visit("patience", recipe.patience);
  }

  const char* optimizer_name() const { return optimizer == OptimizerKind::adam ? "Adam" : "AdamW"; }
  Index samples_an_update() const { return Index{batch_size} * accumulation_steps; }
  Index updates_an_epoch(Index samples) const { return ceil_div(samples, samples_an_update()); }

  WarmupCosine learning_rates(Index samples) const {
    const Index updates = epochs * updates_an_epoch(samples);
    return {.peak = lr,
            .warmup_updates = std::llround(warmup * static_cast<double>(updates)),
            .total_updates = updates,
            .floor = schedule == Schedule::constant ? lr : min_lr};
  }

  Optimizer make_optimizer(const Layer& model) const {
    return {optimizer,
            parameter_groups(model, {.layer_decay = layer_decay,
                                     .head_lr_scale = head_lr != 0 ? head_lr / lr : 1}),
            {lr, weight_decay, beta1, beta2, eps}};
  }

  /// This recipe, or an error. The optimizer checks its own fields.
  const Recipe& checked() const {
    require_between("Recipe: epochs", epochs, 1, 50'000);
    require_between("Recipe: batch_size", batch_size, 1, 1e9);
    require_between("Recipe: accumulation_steps", accumulation_steps, 1, 1e9);
    require(lr > 0 && std::isfinite(lr), "Recipe: lr must be positive and finite, not ", lr);
    require_between("Recipe: min_lr", min_lr, 0, lr);
    require_between("Recipe: head_lr", head_lr, 0, 1e6 * lr);
    require_between("Recipe: warmup", warmup, 0, 1);
    require_between("Recipe: clip_norm", clip_norm, 0, 1e30);
    require_between("Recipe: label_smoothing", label_smoothing, 0, 1);
    require(ema >= 0 && ema < 1, "Recipe: ema must be at least 0 and below 1, not ", ema);
    require_between("Recipe: patience", patience, 0, 50'000);
    mix.checked();
    return *this;
  }

  bool operator==(const Recipe&) const = default;

  friend std::ostream& operator<<(std::ostream& out, const Recipe& r) {
    out << r.epochs << (r.epochs == 1 ? " epoch" : " epochs") << ", batch " << r.batch_size;
    if (r.accumulation_steps > 1) out << " x " << r.accumulation_steps;
    out << ", " << r.optimizer_name() << ' ' << r.lr;
    if (r.head_lr != 0) out << " and " << r.head_lr << " for the head";
    if (r.warmup > 0) out << ", " << 100 * r.warmup << "% warm-up";
    if (r.schedule == Schedule::cosine) out << ", cosine to " << r.min_lr;
    if (r.weight_decay > 0) out << ", decay " << r.weight_decay;
    if (r.layer_decay < 1) out << ", layer decay " << r.layer_decay;

    if (r.clip_norm > 0) out << ", clip " << r.clip_norm;
    if (r.label_smoothing > 0) out << ", smoothing " << r.label_smoothing;
    if (r.mix.mixup > 0) out << ", mixup " << r.mix.mixup;
    if (r.mix.cutmix > 0) out << ", CutMix " << r.mix.cutmix;
    if (r.ema > 0) out << ", EMA " << r.ema;
    if (r.patience > 0) out << ", patience " << r.patience;
    if (!r.class_weights.empty()) out << ", weighted classes";
    return out << ", seed " << r.seed;
  }
};

/// Class weights under which every class that has samples counts alike.
inline std::vector<float> balanced_class_weights(const Dataset& data, Index classes) {
  std::vector<Index> counts(classes);
  for (Index i = 0; i < data.size(); ++i)
    ++counts[checked_index("balanced_class_weights: label", data.label(i), classes)];
  std::vector<float> weights;
  weights.reserve(classes);
  for (const Index count : counts)
    weights.push_back(
        count == 0 ? 0 : static_cast<float>(data.size()) / static_cast<float>(classes * count));
  return weights;
}

}  // namespace vit
