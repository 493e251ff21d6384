/// For `.impl.hpp` files alone.
#pragma once

#include <chrono>
#include <cmath>
#include <optional>

#include "vit/train/agreement.hpp"
#include "vit/train/checkpoint.hpp"
#include "vit/train/metrics_file.hpp"
#include "vit/train/progress.hpp"
#include "vit/train/run_results.hpp"
#include "vit/train/training_step.hpp"

namespace vit::detail {

/// One call of `Trainer::fit`.
class Run {
 public:
  Run(Layer& model, const Recipe& recipe, const Dataset& train, const Dataset* test,
      const FitOptions& options, Index classes, Communicator& ranks)
      : model_(model),
        recipe_(recipe),
        train_(train),
        test_(test),
        options_(options),
        classes_(classes),
        ranks_(ranks) {}

  FitResult run() {
    if (ranks_.rank() == 0) open_files();
    state_.share(ranks_);
    Agreement(ranks_).on_outputs(model_, train_);
    FitResult result{.folder = path_of(ranks_.gather(folder_ ? utf8(folder_->path()) : "")[0])};

    introduce();
    // A run may have been killed just before it saved its best model.
    if (folder_ && state_.updates == 0) results_.save_if_best(*folder_, state_.history);
    model_.train();

    while (std::ssize(state_.history) < recipe_.epochs) {
      if (!train_epoch()) {
        expect_finite_weights();
        if (checkpoint_) checkpoint_->save(state_);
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
      result.test = evaluate(model_, *test_, recipe_.batch_size, ranks_);
    result.history = state_.history;
    result.finished = true;
    if (options_.keep_best && result.test)
      progress_.line(
          results_.scores(*result.test, result.history, folder_ ? folder_->best() : Path{}));
    if (folder_) {
      results_.save(*folder_, result);
      progress_.line(text("saved the model and ", utf8(folder_->report().filename()), " in ",
                          utf8(folder_->path())));
    }
    return result;
  }

 private:
  using Clock = std::chrono::steady_clock;

  int epoch_number() const { return static_cast<int>(state_.history.size()) + 1; }
  Index samples_done() const {
    return std::min(state_.updates * recipe_.samples_an_update(), train_.size());
  }

  void open_files() {
    MetricsFile::expect_replaceable(options_.metrics);
    if (!options_.out.empty()) {
      folder_.emplace(options_.numbered ? new_run_folder(options_.out) : options_.out,
                      options_.resume);
      checkpoint_.emplace(folder_->checkpoint(), model_, recipe_, train_,
                          options_.keep_best ? test_ : nullptr);
      if (folder_->has_checkpoint()) checkpoint_->load(state_);
    }
    if (!options_.metrics.empty()) metrics_file_.emplace(options_.metrics, state_.history);
  }

  void introduce() {
    for (const auto& [name, value] : results_.facts())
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
          train_, indices,
          UpdateSamples::Options{epoch.augmentation, recipe_.mix, mix_key, classes_}, ranks_);
    };
    auto next = samples_of(state_.updates);
    while (state_.updates < updates) {
      // The ranks must stop, and look at the loss, at the same update.
      enum : std::uint8_t { kStop = 1, kLook = 2 };
      const unsigned due = ranks_.any((options_.stop != nullptr && *options_.stop ? kStop : 0) |
                                      (Clock::now() - noted > interval ? kLook : 0));
      if ((due & kStop) != 0) break;
      if ((due & kLook) != 0 && state_.updates > 0) {
        note_progress();
        progress_.during_epoch(metrics_so_far(), samples_done());
      }
      const Index update = epochs_done * updates + state_.updates;
      optimizer_.set_lr(learning_rate(update));
      step_.run(*std::exchange(next, samples_of(state_.updates + 1)), update);
      ++state_.updates;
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
      evaluation = evaluate_or_save(*test_);
      expect_finite("test loss", evaluation->loss);
      metrics.test_loss = evaluation->loss;
      metrics.test_accuracy = evaluation->accuracy;
      metrics.test_balanced_accuracy = evaluation->balanced_accuracy();
    }
    expect_finite_weights();
    state_.end_epoch(metrics);
    if (checkpoint_) checkpoint_->save(state_);
    if (folder_) results_.save_if_best(*folder_, state_.history);
    if (metrics_file_) metrics_file_->write(metrics);
    progress_.after_epoch(metrics, options_.keep_best);
    if (options_.on_epoch) options_.on_epoch(metrics);
    return evaluation;
  }

  /// A test picture that cannot be read must not cost the epoch's training.
  Evaluation evaluate_or_save(const Dataset& test) try {
    return evaluate(model_, test, recipe_.batch_size, ranks_);
  } catch (...) {
    if (checkpoint_ && std::isfinite(norm_of_weights())) checkpoint_->save(state_);
    throw;
  }

  double norm_of_weights() {
    const Tensor& weights = optimizer_.flat().values();
    return weights.backend().norm({&weights, 1}).item();
  }

  /// The last update can spoil them before any loss shows it.
  void expect_finite_weights() { expect_finite("norm of the weights", norm_of_weights()); }

  void expect_finite(const char* what, double value) const {
    if (std::isfinite(value)) return;
    const bool saved = folder_ && folder_->has_checkpoint();
    // Every rank gets here at the same update.
    const std::string hint = ranks_.gather(
        saved ? text("; the last good checkpoint is ", folder_->checkpoint()) : "")[0];
    fail("the ", what, " is not finite (", value, ") in epoch ", epoch_number(),
         "; try a learning rate below ", recipe_.lr, ", and check the data", hint);
  }

  Layer& model_;
  const Recipe& recipe_;
  const Dataset& train_;
  const Dataset* test_;
  const FitOptions& options_;
  Index classes_;
  Communicator& ranks_;
  Optimizer optimizer_ = recipe_.make_optimizer(model_);
  TrainingStep step_{model_, optimizer_, recipe_, train_, ranks_};
  Progress progress_{options_.quiet || ranks_.rank() != 0, &ranks_ != &Communicator::alone(),
                     recipe_.epochs, train_.size()};
  std::optional<RunFolder> folder_;
  std::optional<Checkpoint> checkpoint_;
  std::optional<MetricsFile> metrics_file_;
  RunResults results_{model_, recipe_, train_, test_, options_, ranks_.size()};
  RunState state_{model_, optimizer_};
};

}  // namespace vit::detail
