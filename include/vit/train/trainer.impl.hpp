#pragma once

#include <chrono>
#include <cmath>
#include <optional>

#include "vit/train/checkpoint.hpp"
#include "vit/train/progress.hpp"
#include "vit/train/report.hpp"
#include "vit/train/run_folder.hpp"
#include "vit/train/trainer.hpp"
#include "vit/train/training_step.hpp"

namespace vit {
namespace detail {

/// One call of `Trainer::fit`.
class Run {
 public:
  Run(Layer& model, const Recipe& recipe, const Dataset& train, const Dataset* test,
      const FitOptions& options)
      : model_(model), recipe_(recipe), train_(train), test_(test), options_(options) {}

  FitResult run() {
    open_files();
    introduce();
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

  /// A slip in the path of the metrics must not cost a model or a data set.
  static void expect_replaceable_metrics(const Path& path) {
    if (!std::filesystem::is_regular_file(path)) return;
    InputFile file(path);
    constexpr std::string_view kStart = R"({"epoch":)";
    std::string start(std::min<std::uint64_t>(file.size(), kStart.size()), ' ');
    file.read(start.data(), 0, start.size());
    require(kStart.starts_with(start), path,
            " holds something other than metrics; choose another file");
  }

  void open_files() {
    expect_replaceable_metrics(options_.metrics);
    if (!options_.out.empty()) {
      folder_.emplace(options_.numbered ? new_run_folder(options_.out) : options_.out,
                      options_.resume);
      checkpoint_.emplace(folder_->checkpoint(), model_, optimizer_, recipe_, train_);
      if (folder_->has_checkpoint()) state_ = checkpoint_->load();
    }
    if (options_.metrics.empty()) return;
    metrics_file_ = os::open(options_.metrics, "w");
    require_io(metrics_file_ != nullptr, "write", options_.metrics);
    for (const EpochMetrics& metrics : state_.history) write_metrics(metrics);
  }

  void write_metrics(const EpochMetrics& metrics) const {
    if (metrics_file_ == nullptr) return;
    const std::string line = to_text(to_json(metrics)) + '\n';
    const bool written =
        std::fputs(line.c_str(), metrics_file_.get()) >= 0 && std::fflush(metrics_file_.get()) == 0;
    require_io(written, "write", options_.metrics);
  }

  Facts facts() const {
    const std::string size =
        with_commas(count_parameters(model_.parameters()).total) + " parameters";
    return {
        {"device", text(model_.device().description(), ", ", model_.precision(), ", ",
                        num_threads(), num_threads() == 1 ? " thread" : " threads")},
        {"model", transformer() != nullptr ? text(transformer()->config(), "; ", size) : size},
        {"recipe", text(recipe_)},
        {"data", with_commas(train_.size()) + " for training" +
                     (test_ != nullptr ? ", " + with_commas(test_->size()) + " for testing" : "")}};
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
    while (state_.updates < updates && (options_.stop == nullptr || !*options_.stop)) {
      const Index update = epochs_done * updates + state_.updates;
      optimizer_.set_lr(learning_rate(update));
      step_.run(epoch.batch(state_.updates, recipe_.samples_an_update()), epoch.augmentation,
                update);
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
    }
    RunState next{state_.history};
    next.history.push_back(metrics);
    save_checkpoint(next);
    state_ = std::move(next);
    write_metrics(metrics);
    progress_.after_epoch(metrics);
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

  void save_results(const RunFolder& folder, const FitResult& result) {
    std::vector<std::string> names = train_.class_names();
    if (VisionTransformer* const model = transformer()) {
      if (names.size() == model->labels().size()) model->set_labels(names);
      names = model->labels();
      model->save(folder.path());
    } else {
      save_weights(model_, folder.path() / kWeightsFile);
    }
    write_file(folder.report(), report_html({.facts = facts(),
                                             .history = result.history,
                                             .class_names = names,
                                             .test = test_,
                                             .evaluation = result.test ? &*result.test : nullptr,
                                             .model = transformer()}));
    progress_.line(text("saved the model and ", folder.report().filename().string(), " in ",
                        folder.path().string()));
  }

  Layer& model_;
  const Recipe& recipe_;
  const Dataset& train_;
  const Dataset* test_;
  const FitOptions& options_;
  Optimizer optimizer_ = recipe_.make_optimizer(model_);
  TrainingStep step_{model_, optimizer_, recipe_, train_};
  Progress progress_{options_.quiet, recipe_.epochs, train_.size()};
  std::optional<RunFolder> folder_;
  std::optional<Checkpoint> checkpoint_;
  os::File metrics_file_;
  RunState state_;
};

}  // namespace detail

VIT_API FitResult Trainer::run(const Dataset& train, const Dataset* test,
                               const FitOptions& options) {
  require(!options.resume || (!options.out.empty() && !options.numbered),
          "Trainer: resume needs the folder `out`, not a new numbered one");
  require(count_parameters(model_.parameters()).trainable > 0,
          "Trainer: the model has no trainable parameter");
  expect_class_weights("Trainer", recipe_.class_weights,
                       check_data(model_, train, "the training set"));
  if (test != nullptr) check_data(model_, *test, "the test set");
  return detail::Run(model_, recipe_, train, test, options).run();
}

}  // namespace vit
