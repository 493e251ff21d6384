#pragma once

#include "vit/train/checkpoint.hpp"
#include "vit/train/fit.hpp"
#include "vit/train/progress.hpp"
#include "vit/train/run_folder.hpp"

namespace vit::detail {

/// All that a run reads and writes. On a rank other than 0, and with no `out`, most of it does
/// nothing.
class RunFiles {
 public:
  RunFiles(RunState& state, const FitOptions& options, Progress& progress)
      : state_(state), options_(options), progress_(progress) {}

  /// Loads the checkpoint, if there is one to resume.
  void open(const Recipe& recipe, const KnownData& train, const KnownData& test) {
    if (!options_.resume) MetricsFile::expect_start_of("", options_.metrics);
    if (!options_.out.empty()) {
      folder_.emplace(options_.numbered ? new_run_folder(options_.out) : options_.out,
                      options_.resume);
      checkpoint_.emplace(folder_->checkpoint(), folder_->history(), state_, recipe, train,
                          options_.keep_best || recipe.patience > 0 ? test : KnownData{},
                          options_.settings);
    }
    const bool comparable = !has_checkpoint() || checkpoint_->load(state_);
    if (!options_.metrics.empty()) metrics_.emplace(options_.metrics, state_.history);
    if (!comparable && !state_.history.empty() && !state_.is_over(recipe)) choose_the_best_afresh();
    // A run may have been killed just before it saved its best model.
    const bool as_scored = state_.callback_due || !options_.on_epoch;
    if (state_.updates == 0 && (as_scored || !std::filesystem::exists(best()))) save_if_best();
  }

  Path folder() const { return folder_ ? folder_->path() : Path{}; }
  bool has_checkpoint() const { return folder_ && folder_->has_checkpoint(); }
  Path checkpoint() const { return folder_ ? folder_->checkpoint() : Path{}; }
  Path best() const { return folder_ ? folder_->best() : Path{}; }

  void save_checkpoint() {
    if (checkpoint_) checkpoint_->save(state_);
  }

  void save_epoch() {
    save_checkpoint();
    save_if_best();
    if (metrics_) metrics_->append(to_lines({&state_.history.back(), 1}));
  }

  void save_results(FunctionRef<std::string()> report) const {
    if (!folder_) return;
    state_.with_scored_model([&] {
      save_model(folder_->path());
      write_file(folder_->report(), report());
    });
    progress_.saved(folder_->report());
  }

 private:
  /// Scores on two validation sets cannot be compared. The best model on the first one is kept.
  void choose_the_best_afresh() {
    if (std::filesystem::exists(best())) {
      Path kept;
      for (std::size_t n = 1; kept.empty() || std::filesystem::exists(kept); ++n)
        kept = best() += text("-earlier-", n);
      std::filesystem::rename(best(), kept);
      progress_.line("the validation set has changed; the best model so far is now in " +
                     utf8(kept));
    }
    state_.first_comparable = state_.history.size();
    state_.best.reset();
    save_checkpoint();
  }

  /// The model must be that of the history's last epoch.
  void save_if_best() const {
    if (folder_ && options_.keep_best && state_.best && *state_.best + 1 == state_.history.size())
      state_.with_scored_model([&] { save_model(best()); });
  }

  void save_model(const Path& folder) const {
    state_.task.as_finished(state_.model, [&] {
      if (const ImageModel* whole = state_.model.image_model()) return whole->save(folder);
      create_folder(folder);
      save_weights(state_.model, folder / kWeightsFile);
    });
  }

  RunState& state_;
  const FitOptions& options_;
  Progress& progress_;
  std::optional<RunFolder> folder_;
  std::optional<Checkpoint> checkpoint_;
  std::optional<MetricsFile> metrics_;
};

}  // namespace vit::detail
