#pragma once

#include <chrono>
#include <cmath>
#include <optional>

#include "vit/nn/structure.hpp"
#include "vit/train/agreement.hpp"
#include "vit/train/run_files.hpp"
#include "vit/train/run_summary.hpp"
#include "vit/train/training_step.hpp"

namespace vit::detail {

/// One call of `Trainer::fit`, once its arguments are checked.
class Run {
 public:
  Run(Layer& model, Task& task, const Recipe& recipe, const KnownData& train, const KnownData& test,
      const FitOptions& options, Communicator& ranks)
      : model_(model),
        task_(task),
        recipe_(recipe),
        train_(*train.data),
        test_(test.data),
        options_(options),
        ranks_(ranks) {
    if (ranks.rank() == 0) files_.open(recipe, train, test);
    state_.share(ranks);
    Agreement(ranks).on_outputs(model, train_);
    result_.folder = path_of(ranks.gather(utf8(files_.folder()))[0]);
  }

  FitResult run() {
    introduce();
    try {
      if (state_.callback_due) call_back();
      while (!state_.is_over(recipe_)) {
        train_epoch();
        finish_epoch();
        call_back();
      }
      if (test_ != nullptr && !result_.test) result_.test = evaluate();
      conclude();
      if (ema_) ema_->exchange();  // the caller gets the model that was saved
    } catch (const Stopped&) {
      expect_finite_weights();
      files_.save_checkpoint();
      progress_.line(text("stopped in epoch ", std::min(epoch_number(), recipe_.epochs),
                          files_.has_checkpoint() ? "; the checkpoint can be resumed" : ""));
      result_.test.reset();
    }
    result_.history = state_.history;
    if (options_.keep_best && state_.best) result_.best_epoch = state_.history[*state_.best].epoch;
    return result_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Norms = std::map<const void*, float>;  // by a parameter's identity

  void train_epoch() {
    const Index epochs_done = std::ssize(state_.history);
    const Index updates = recipe_.updates_an_epoch(train_.size());
    const WarmupCosine learning_rate = recipe_.learning_rates(train_.size());
    noted_ = Clock::now();
    const Epoch epoch(train_.size(), recipe_.seed, epochs_done, true);
    model_.train();
    if (!step_) step_.emplace(model_, task_, optimizer_, recipe_, train_, ranks_);
    step_->reset_totals(state_.totals);

    auto next = start_loading(epoch, state_.updates);
    for (; state_.updates < updates && keep_going(); ++state_.updates) {
      const Index update = epochs_done * updates + state_.updates;
      optimizer_.set_lr(learning_rate(update));
      step_->run(*std::exchange(next, start_loading(epoch, state_.updates + 1)), update);
      if (ema_) ema_->update();
    }
    note_progress();
    step_->executor().pause();
    if (state_.updates < updates) throw Stopped();
  }

  void finish_epoch() {
    const std::string reason = step_->executor().graph_unsupported_reason();
    if (std::exchange(result_.graph_unsupported_reason, reason) != reason)
      progress_.line("training without a graph, which is slower: " + reason);

    expect_finite_weights();
    if (test_ != nullptr) result_.test = evaluate();
    state_.end_epoch(metrics_so_far(result_.test));
    state_.callback_due = options_.on_epoch != nullptr;
    files_.save_epoch();
    progress_.after_epoch(state_.history.back(), options_.keep_best);
  }

  /// What `on_epoch` does to the model becomes part of the run, or ends it.
  void call_back() {
    if (!std::exchange(state_.callback_due, false) || !options_.on_epoch) return;
    const Structure structure(model_);
    const Parameters parameters = model_.parameters();
    const std::set<std::string> frozen = frozen_names(model_);
    const Device device = model_.device();
    const std::uint64_t time = ChangeClock::now();
    const double norm = norm_of_weights();  // which shows a write through a pointer too
    const Norms norms = norms_of_averaged_weights();
    options_.on_epoch(state_.history.back());
    const bool changed_here =
        model_.changed_since(time) || frozen != frozen_names(model_) || norm != norm_of_weights();
    if (ranks_.any(changed_here ? 1 : 0) == 0) {
      if (state_.is_over(recipe_)) files_.save_checkpoint();  // no later one will say so
      return;
    }

    const std::string difference = Structure(model_).difference_from(structure);
    require(difference.empty(), "on_epoch has changed the model: ", difference);
    require(
        device == model_.device() && std::ranges::equal(parameters, model_.parameters(), {},
                                                        &Parameter::identity, &Parameter::identity),
        "on_epoch has replaced a layer of the model, or moved it to another device");
    restart_written_averages(time, norms);
    step_.reset();  // its plan depends on what is frozen
    result_.test.reset();
    files_.save_checkpoint();
  }

  Norms norms_of_averaged_weights() {
    Norms norms;
    if (!ema_) return norms;
    for (const Ema::Average& average : ema_->averages()) {
      const Tensor& weight = average.parameter;
      norms[average.parameter.identity()] = weight.backend().norm({&weight, 1}).item();
    }
    return norms;
  }

  /// Or what `on_epoch` wrote would hardly show in the model that is saved.
  void restart_written_averages(std::uint64_t time, Norms before) {
    if (!ema_) return;
    Norms now = norms_of_averaged_weights();
    for (const auto& [parameter, average] : ema_->averages()) {
      if (parameter.changed_at() > time ||
          now[parameter.identity()] != before[parameter.identity()])
        average.copy_from(parameter);
    }
  }

  void conclude() {
    Facts all;
    result_.stopped_early = state_.is_out_of_patience(recipe_);
    if (result_.stopped_early) {
      const std::string why = text("after epoch ", state_.history.size(), ": none of the last ",
                                   recipe_.patience, " was the best so far");
      all.emplace_back("stopped early", why);
      progress_.line("stopped early " + why);
    }
    if (result_.test) {
      const std::string scores = task_.describe(*result_.test);
      all.emplace_back("last epoch", scores.substr(0, scores.find('\n')));
      if (options_.keep_best) progress_.line("last    " + scores.substr(0, scores.rfind('\n')));
    }
    if (options_.keep_best && state_.best) {
      const EpochMetrics& best = state_.history[*state_.best];
      const std::string scores = text(best.epoch, task_.epoch_summary(best, true));
      all.emplace_back("best epoch", scores);
      progress_.line(text("best    epoch ", scores, " (chosen on this set, so on the high side)",
                          files_.best().empty() ? "" : ", in " + utf8(files_.best())));
    }
    files_.save_results([&] {
      for (auto& fact : facts()) all.push_back(std::move(fact));
      return run_report(
          task_, {all, state_.history, &train_, test_, result_.test ? &*result_.test : nullptr,
                  model_.image_model(), options_.keep_best});
    });
    result_.finished = true;
  }

  /// Null past the epoch's end.
  std::unique_ptr<UpdateSamples> start_loading(const Epoch& epoch, Index batch) const {
    const Index updates = recipe_.updates_an_epoch(train_.size());
    if (batch >= updates) return nullptr;
    const UpdateSamples::Options options{
        epoch.augmentation, recipe_.mix.active() ? &task_ : nullptr,
        key_for(RandomUse::mix, recipe_.seed)[std::ssize(state_.history) * updates + batch]};
    return std::make_unique<UpdateSamples>(train_, epoch.batch(batch, recipe_.samples_an_update()),
                                           options, ranks_);
  }

  /// The ranks must stop, and look at the loss, at the same update.
  bool keep_going() {
    // Reading the totals empties a GPU's queue, so it is done less often there.
    const std::chrono::milliseconds interval(model_.device().is_host() ? 100 : 1000);
    enum : std::uint8_t { kStop = 1, kLook = 2 };
    const unsigned due = ranks_.any((options_.stop != nullptr && *options_.stop ? kStop : 0) |
                                    (Clock::now() - noted_ > interval ? kLook : 0));
    if (due == kLook && state_.updates > 0) {
      note_progress();
      progress_.during_epoch(metrics_so_far({}), samples_done());
    }
    return (due & kStop) == 0;
  }

  void note_progress() {
    state_.totals = step_->totals();
    const Clock::time_point before = std::exchange(noted_, Clock::now());
    state_.seconds += std::chrono::duration<double>(noted_ - before).count();
    expect_finite("loss", state_.totals[0]);
    for (const double total : state_.totals) expect_finite("sum of a statistic", total);
  }

  /// An image that cannot be read must not cost the epoch's training.
  Evaluation evaluate() {
    Evaluation evaluation;
    try {
      state_.with_scored_model([&] {
        evaluation = task_.evaluate(model_, *test_, {recipe_.batch_size, &ranks_, options_.stop});
      });
    } catch (const Stopped&) {
      throw;
    } catch (...) {
      files_.save_checkpoint();
      ranks_.wait_for_all();  // a rank that exits would end the job first
      throw;
    }
    expect_finite("test loss", evaluation.loss);
    return evaluation;
  }

  int epoch_number() const { return static_cast<int>(state_.history.size()) + 1; }

  Index samples_done() const {
    return std::min(state_.updates * recipe_.samples_an_update(), train_.size());
  }

  EpochMetrics metrics_so_far(const std::optional<Evaluation>& test) const {
    return {.epoch = epoch_number(),
            .train_loss = state_.totals[0] / static_cast<double>(samples_done()),
            .test_loss = test ? std::optional(test->loss) : std::nullopt,
            .seconds = state_.seconds,
            .train = task_.metrics_of(std::span(state_.totals).subspan(1), samples_done()),
            .test = test ? test->metrics : Metrics{}};
  }

  Facts facts() const { return run_facts(model_, text(recipe_), train_, test_, options_, ranks_); }

  void introduce() {
    progress_.introduce(facts());
    if (!state_.history.empty() || state_.updates > 0) {
      progress_.line(text("resuming after ", state_.history.size(), " epochs and ", state_.updates,
                          " updates"));
    }
  }

  double norm_of_weights() {
    const Tensor& weights = optimizer_.flat().values();
    return weights.backend().norm({&weights, 1}).item();
  }

  /// The last update can spoil them before any loss shows it.
  void expect_finite_weights() { expect_finite("norm of the weights", norm_of_weights()); }

  void expect_finite(const char* what, double value) const {
    if (std::isfinite(value)) return;
    // Every rank gets here at the same update.
    const std::string hint = ranks_.gather(
        files_.has_checkpoint() ? text("; the last good checkpoint is ", files_.checkpoint())
                                : "")[0];
    fail("the ", what, " is not finite (", value, ") in epoch ", epoch_number(),
         "; try a learning rate below ", recipe_.lr, ", and check the data", hint);
  }

  Layer& model_;
  Task& task_;
  const Recipe& recipe_;
  const Dataset& train_;
  const Dataset* test_;
  const FitOptions& options_;
  Communicator& ranks_;

  Optimizer optimizer_ = recipe_.make_optimizer(model_);
  std::unique_ptr<Ema> ema_ = recipe_.ema > 0 ? std::make_unique<Ema>(optimizer_, recipe_.ema)
                                              : nullptr;
  RunState state_{model_, task_, optimizer_, ema_.get()};
  Progress progress_{task_, options_.quiet || ranks_.rank() != 0, &ranks_ != &Communicator::alone(),
                     recipe_.epochs, train_.size()};
  RunFiles files_{state_, options_, progress_};
  std::optional<TrainingStep> step_;
  Clock::time_point noted_;
  FitResult result_;
};

}  // namespace vit::detail
