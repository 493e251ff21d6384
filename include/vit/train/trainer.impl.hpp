#pragma once

#include <chrono>
#include <cmath>
#include <optional>

#include "vit/train/checkpoint.hpp"
#include "vit/train/metrics_file.hpp"
#include "vit/train/progress.hpp"
#include "vit/train/report.hpp"
#include "vit/train/run_folder.hpp"
#include "vit/train/scores.hpp"
#include "vit/train/trainer.hpp"
#include "vit/train/training_step.hpp"

namespace vit {
namespace detail {

/// One call of `Trainer::fit`.
class Run {
 public:
  Run(Layer& model, const Recipe& recipe, const Dataset& train, const Dataset* test,
      const FitOptions& options, Index classes)
      : model_(model),
        recipe_(recipe),
        train_(train),
        test_(test),
        options_(options),
        classes_(classes) {}

  FitResult run() {
    open_files();
    name_the_classes();
    introduce();
    if (state_.updates == 0) save_if_best();  // a run may have been killed just before it did
    model_.train();
    FitResult result{.folder = folder_ ? folder_->path() : Path{}};
    while (std::ssize(state_.history) < recipe_.epochs) {
      if (!train_epoch()) {
        save_checkpoint(state_);
        progress_.line(text("stopped in epoch ", epoch_number(),
                            folder_ ? "; the checkpoint can be resumed" : ""));
        return {state_.history, result.folder};
      }
      if (result.graph_obstacle != step_.graph_obstacle()) {
        result.graph_obstacle = step_.graph_obstacle();
        progress_.line("training without a graph, which is slower: " + result.graph_obstacle);
      }
      result.test = finish_epoch();
    }
    if (test_ != nullptr && !result.test)
      result.test = evaluate(model_, *test_, recipe_.batch_size);
    result.history = state_.history;
    result.finished = true;
    if (options_.keep_best && result.test) conclude(*result.test);
    if (folder_) save_results(*folder_, result);
    return result;
  }

 private:
  using Clock = std::chrono::steady_clock;

  int epoch_number() const { return static_cast<int>(state_.history.size()) + 1; }
  Index samples_done() const {
    return std::min(state_.updates * recipe_.samples_an_update(), train_.size());
  }
  VisionTransformer* transformer() const { return dynamic_cast<VisionTransformer*>(&model_); }

  void open_files() {
    MetricsFile::expect_replaceable(options_.metrics);
    if (!options_.out.empty()) {
      folder_.emplace(options_.numbered ? new_run_folder(options_.out) : options_.out,
                      options_.resume);
      checkpoint_.emplace(folder_->checkpoint(), model_, optimizer_, recipe_, train_,
                          options_.keep_best ? test_ : nullptr);
      if (folder_->has_checkpoint()) state_ = checkpoint_->load();
    }
    if (!options_.metrics.empty()) metrics_file_.emplace(options_.metrics, state_.history);
  }

  void name_the_classes() {
    VisionTransformer* const model = transformer();
    if (model == nullptr) return;
    if (class_names_.size() == model->labels().size()) model->set_labels(class_names_);
    class_names_ = model->labels();
  }

  Facts facts() const {
    const std::string size =
        with_commas(count_parameters(model_.parameters()).total) + " parameters";
    const char* purpose = options_.keep_best ? " for validation" : " for testing";
    Facts all{
        {"device", text(model_.device().description(), ", ", model_.precision(), ", ",
                        num_threads(), num_threads() == 1 ? " thread" : " threads")},
        {"model", transformer() != nullptr ? text(transformer()->config(), "; ", size) : size},
        {"recipe", text(recipe_)},
        {"data", with_commas(train_.size()) + " for training" +
                     (test_ != nullptr ? ", " + with_commas(test_->size()) + purpose : "")}};
    all.insert(all.end(), options_.facts.begin(), options_.facts.end());
    return all;
  }

  void introduce() {
    for (const auto& [name, value] : facts())
      progress_.line(text(std::left, std::setw(8), name, value));
    if (!state_.history.empty() || state_.updates > 0) {
      progress_.line(text("resuming after ", state_.history.size(), " epochs and ", state_.updates,
                          " updates"));
    }
  }

  /// Trains to the end of the epoch. False if the run was stopped first.
  bool train_epoch() {
    Clock::time_point noted = Clock::now();
    const auto note_progress = [&] {
      state_.totals = step_.totals();
      const Clock::time_point before = std::exchange(noted, Clock::now());
      state_.seconds += std::chrono::duration<double>(noted - before).count();
      expect_finite("loss", state_.totals.loss);
    };

    // Reading the totals empties a GPU's queue, so it is done less often there.
    const std::chrono::milliseconds interval(model_.device().is_host() ? 100 : 1000);
    step_.reset_totals(state_.totals);
    const Index epochs_done = std::ssize(state_.history);
    const Index updates = recipe_.updates_an_epoch(train_.size());
    const WarmupCosine learning_rate = recipe_.learning_rates(train_.size());
    const Epoch epoch(train_.size(), recipe_.seed, epochs_done, true);
    const auto samples_of = [&](Index batch) -> std::unique_ptr<UpdateSamples> {
      if (batch >= updates) return nullptr;
      const std::span<const Index> indices = epoch.batch(batch, recipe_.samples_an_update());
      const RandomKey mix_key =
          key_for(RandomUse::mix, recipe_.seed)[epochs_done * updates + batch];
      return std::make_unique<UpdateSamples>(
          train_, indices, Range{0, std::ssize(indices)},
          UpdateSamples::Options{epoch.augmentation, recipe_.mix, mix_key, classes_});
    };
    auto next = samples_of(state_.updates);
    while (state_.updates < updates && (options_.stop == nullptr || !*options_.stop)) {
      const Index update = epochs_done * updates + state_.updates;
      optimizer_.set_lr(learning_rate(update));
      step_.run(*std::exchange(next, samples_of(state_.updates + 1)), update);
      ++state_.updates;
      if (Clock::now() - noted > interval) {
        note_progress();
        progress_.during_epoch(metrics_so_far(), samples_done());
      }
    }
    note_progress();
    step_.forget_graph();
    return state_.updates == updates;
  }

  EpochMetrics metrics_so_far() const {
    const auto samples = static_cast<double>(samples_done());
    return {.epoch = epoch_number(),
            .train_loss = state_.totals.loss / samples,
            .train_accuracy = state_.totals.correct / samples,
            .seconds = state_.seconds};
  }

  std::optional<Evaluation> finish_epoch() {
    EpochMetrics metrics = metrics_so_far();
    std::optional<Evaluation> evaluation;
    if (test_ != nullptr) {
      evaluation = evaluate(model_, *test_, recipe_.batch_size);
      expect_finite("test loss", evaluation->loss);
      metrics.test_loss = evaluation->loss;
      metrics.test_accuracy = evaluation->accuracy;
      metrics.test_balanced_accuracy = evaluation->balanced_accuracy();
    }
    RunState next{state_.history};
    next.history.push_back(metrics);
    save_checkpoint(next);
    state_ = std::move(next);
    save_if_best();
    if (metrics_file_) metrics_file_->write(metrics);
    progress_.after_epoch(metrics, options_.keep_best);
    if (options_.on_epoch) options_.on_epoch(metrics);
    return evaluation;
  }

  void save_checkpoint(const RunState& state) {
    // The last update can spoil the weights before any loss shows it.
    const Tensor& weights = optimizer_.flat().values();
    expect_finite("norm of the weights", weights.backend().norm({&weights, 1}).item());
    if (checkpoint_) checkpoint_->save(state);
  }

  void expect_finite(const char* what, double value) const {
    if (std::isfinite(value)) return;
    const bool saved = folder_ && folder_->has_checkpoint();
    fail("the ", what, " is not finite (", value, ") in epoch ", epoch_number(),
         "; try a learning rate below ", recipe_.lr, ", and check the data",
         saved ? text("; the last good checkpoint is ", folder_->checkpoint()) : "");
  }

  void save_model(const Path& folder) const {
    if (transformer() != nullptr) return transformer()->save(folder);
    create_folder(folder);
    save_weights(model_, folder / kWeightsFile);
  }

  void save_if_best() const {
    const History& history = state_.history;
    if (options_.keep_best && folder_ && !history.empty() &&
        &best_epoch(history) == &history.back())
      save_model(folder_->best());
  }

  void conclude(const Evaluation& evaluation) {
    const EpochMetrics& best = best_epoch(state_.history);
    progress_.line(text("last    ", score_table(evaluation, class_names_), "best    epoch ",
                        best.epoch, ", balanced ", percent(best.test_balanced_accuracy.value_or(0)),
                        " (chosen on this set, so on the high side)",
                        folder_ ? ", in " + folder_->best().string() : ""));
  }

  void save_results(const RunFolder& folder, const FitResult& result) {
    save_model(folder.path());
    write_file(folder.report(), report_html({.facts = facts(),
                                             .history = result.history,
                                             .class_names = class_names_,
                                             .test = test_,
                                             .evaluation = result.test ? &*result.test : nullptr,
                                             .model = transformer(),
                                             .train = &train_,
                                             .validating = options_.keep_best}));
    progress_.line(text("saved the model and ", folder.report().filename().string(), " in ",
                        folder.path().string()));
  }

  Layer& model_;
  const Recipe& recipe_;
  const Dataset& train_;
  const Dataset* test_;
  const FitOptions& options_;
  Index classes_;
  Optimizer optimizer_ = recipe_.make_optimizer(model_);
  TrainingStep step_{model_, optimizer_, recipe_, train_};
  Progress progress_{options_.quiet, recipe_.epochs, train_.size()};
  std::optional<RunFolder> folder_;
  std::optional<Checkpoint> checkpoint_;
  std::optional<MetricsFile> metrics_file_;
  std::vector<std::string> class_names_ = train_.class_names();
  RunState state_;
};

}  // namespace detail

VIT_API FitResult Trainer::run(const Dataset& train, const Dataset* test,
                               const FitOptions& options) {
  require(!options.resume || (!options.out.empty() && !options.numbered),
          "Trainer: resume needs the folder `out`, not a new numbered one");
  require(count_parameters(model_.parameters()).trainable > 0,
          "Trainer: the model has no trainable parameter");
  require(model_.precision() != DType::i8, "Trainer: int8 is for inference; train in fp32 or bf16");
  require(!options.keep_best || test != nullptr, "Trainer: keep_best needs a set to validate on");
  const Index classes = check_data(model_, train, "the training set");
  expect_class_weights("Trainer", recipe_.class_weights, classes);
  if (test != nullptr) check_data(model_, *test, "the test set");
  return detail::Run(model_, recipe_, train, test, options, classes).run();
}

}  // namespace vit
