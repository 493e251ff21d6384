#pragma once

#include "vit/train/fit.hpp"
#include "vit/train/recipe.hpp"
#include "vit/train/run_folder.hpp"
#include "vit/train/scores.hpp"

namespace vit::detail {

/// What a run says about itself, and the models and the report that it leaves. For
/// `.impl.hpp` files alone.
class RunResults {
 public:
  /// A `VisionTransformer` takes the data's class names as its labels.
  RunResults(Layer& model, const Recipe& recipe, const Dataset& train, const Dataset* test,
             const FitOptions& options, int ranks)
      : model_(model),
        transformer_(dynamic_cast<VisionTransformer*>(&model)),
        recipe_(recipe),
        train_(train),
        test_(test),
        options_(options),
        ranks_(ranks),
        class_names_(train.class_names()) {
    if (transformer_ == nullptr) return;
    std::vector<std::string> labels = transformer_->labels();  // which may be more
    std::copy_n(class_names_.begin(), std::min(class_names_.size(), labels.size()), labels.begin());
    transformer_->set_labels(labels);
    class_names_ = std::move(labels);
  }

  Facts facts() const {
    const std::string size =
        with_commas(count_parameters(model_.parameters()).total) + " parameters";
    const char* purpose = options_.keep_best ? " for validation" : " for testing";
    Facts all{{"device", text(model_.device().description(), ", ", model_.precision(), ", ",
                              num_threads(), num_threads() == 1 ? " thread" : " threads",
                              ranks_ > 1 ? text(" on each of ", ranks_, " ranks") : "")},
              {"model", transformer_ != nullptr ? text(transformer_->config(), "; ", size) : size},
              {"recipe", text(recipe_)},
              {"data", with_commas(train_.size()) + " for training" +
                           (test_ != nullptr ? ", " + with_commas(test_->size()) + purpose : "")}};
    all.insert(all.end(), options_.facts.begin(), options_.facts.end());
    return all;
  }

  std::string scores(const Evaluation& last, const History& history,
                     const Path& best_folder) const {
    const EpochMetrics& best = best_epoch(history);
    return text("last    ", score_table(last, class_names_), "best    epoch ", best.epoch,
                ", balanced ", percent(best.test_balanced_accuracy.value_or(0)),
                " (chosen on this set, so on the high side)",
                best_folder.empty() ? "" : ", in " + utf8(best_folder));
  }

  /// The model must be that of the history's last epoch.
  void save_if_best(const RunFolder& folder, const History& history) const {
    if (options_.keep_best && !history.empty() && &best_epoch(history) == &history.back())
      save_model(folder.best());
  }

  void save(const RunFolder& folder, const FitResult& result) const {
    save_model(folder.path());
    write_file(folder.report(), report_html({.facts = facts(),
                                             .history = result.history,
                                             .class_names = class_names_,
                                             .test = test_,
                                             .evaluation = result.test ? &*result.test : nullptr,
                                             .model = transformer_,
                                             .train = &train_,
                                             .validating = options_.keep_best}));
  }

 private:
  void save_model(const Path& folder) const {
    if (transformer_ != nullptr) return transformer_->save(folder);
    create_folder(folder);
    save_weights(model_, folder / kWeightsFile);
  }

  Layer& model_;
  VisionTransformer* transformer_;
  const Recipe& recipe_;
  const Dataset& train_;
  const Dataset* test_;
  const FitOptions& options_;
  int ranks_;
  std::vector<std::string> class_names_;
};

}  // namespace vit::detail
