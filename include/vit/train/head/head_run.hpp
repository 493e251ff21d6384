#pragma once

#include <chrono>
#include <deque>

#include "vit/train/checkpoint.hpp"
#include "vit/train/head/embeddings.hpp"
#include "vit/train/head/solver.hpp"
#include "vit/train/progress.hpp"
#include "vit/train/run_folder.hpp"
#include "vit/train/run_summary.hpp"

namespace vit::detail {

/// Fits `head` with the memory that the store has left.
inline HeadFit solve_head(Linear& head, Task& task, const Dataset& embeddings,
                          const EmbeddingStore& store, HeadOptions options) {
  options.memory_bytes -= store.bytes_in_memory();
  return HeadSolver(head, task, embeddings, options).solve();
}

/// One call of `HeadTrainer::fit`, once its arguments are checked. The work so far is the file of
/// embeddings, and the head is solved for anew.
class HeadRun {
 public:
  HeadRun(VisionTransformer& model, Task& task, const Recipe& recipe, const HeadOptions& head,
          const Dataset& train, const Dataset* test, const FitOptions& options)
      : model_(model),
        task_(task),
        recipe_(recipe),
        head_(head),
        train_(train),
        test_(test),
        options_(options),
        ranks_(*head.ranks) {}

  FitResult run() {
    on_rank_0([&] { open_folder(); });
    result_.folder = path_of(ranks_.gather(folder_ ? utf8(folder_->path()) : "")[0]);
    try {
      sets_.emplace_back(model_, train_, 0, head_);
      if (test_ != nullptr) sets_.emplace_back(model_, *test_, 1, head_);
      on_rank_0([&] { open_checkpoint(); });
      result_.history = from_lines(ranks_.gather(to_lines(result_.history))[0], "rank 0");
      progress_.introduce(facts());
      result_.history.empty() ? fit() : load_finished();
    } catch (const Stopped&) {
      progress_.line(folder_ ? "stopped; the embeddings so far are kept for resuming" : "stopped");
      return {.folder = result_.folder};
    }
    result_.finished = true;
    result_.best_epoch = options_.keep_best ? 1 : 0;
    return result_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static double seconds_since(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  }

  void on_rank_0(FunctionRef<void()> work) const {
    fail_together(ranks_, [&] {
      if (ranks_.rank() == 0) work();
    });
  }

  void fit() {
    const Clock::time_point start = Clock::now();
    embed();
    const HeadFit chosen = solve_head(model_.head(), task_, sets_[0], *store_, head_);
    progress_.line(text("head    ", chosen));
    const double seconds = seconds_since(start);

    const EvaluationOptions scoring{1024, &ranks_, head_.stop};
    const Evaluation trained = task_.evaluate(model_.head(), sets_[0], scoring);
    if (test_ != nullptr) result_.test = task_.evaluate(model_.head(), sets_[1], scoring);
    result_.history = {
        {.epoch = 1,
         .train_loss = trained.loss,
         .test_loss = result_.test ? std::optional(result_.test->loss) : std::nullopt,
         .seconds = seconds,
         .train = trained.metrics,
         .test = result_.test ? result_.test->metrics : Metrics{}}};
    progress_.after_epoch(result_.history[0], options_.keep_best);
    Facts all{{"head", text(chosen)}};
    if (result_.test) {
      const std::string scores = task_.describe(*result_.test);
      all.emplace_back("scores", scores.substr(0, scores.find('\n')));
      if (options_.keep_best) progress_.line("last    " + scores.substr(0, scores.rfind('\n')));
    }
    for (auto& fact : facts()) all.push_back(std::move(fact));
    store_.reset();
    on_rank_0([&] { save_results(all); });
  }

  void embed() {
    fail_together(ranks_, [&] {
      store_.emplace(model_.head().in_features(),
                     train_.size() + (test_ != nullptr ? test_->size() : 0), head_,
                     folder_ ? folder_->embeddings() : Path{});
      for (const Embeddings& set : sets_) {
        require(set.agrees_with(*store_), "cannot resume ", result_.folder,
                ", whose data was another: the same image now has another embedding");
      }
    });
    store_->share(ranks_);
    if (store_->size() > 0)
      progress_.line(text("resuming with ", with_commas(store_->size()), " embeddings"));
    for (Embeddings& set : sets_) {
      const Clock::time_point start = Clock::now();
      set.fill(*store_, [&](Index done, Index all) {
        progress_.during("embedding", done, all, seconds_since(start));
      });
    }
  }

  void open_folder() {
    if (!options_.resume) MetricsFile::expect_start_of("", options_.metrics);
    if (options_.out.empty()) return;
    folder_.emplace(options_.numbered ? new_run_folder(options_.out) : options_.out,
                    options_.resume);
  }

  /// Embeddings depend on the backbone alone, so until it has finished a run may be resumed with
  /// other samples, classes or options.
  void open_checkpoint() {
    if (folder_ && folder_->has_checkpoint()) {
      const Path path = folder_->checkpoint();
      const Json json = read_checkpoint_json(SafetensorsFile(path));
      const JsonValue saved(json, text(path));
      require(saved.has("head_fit"), "cannot resume ", path,
              ": it trains by gradient steps, and this run fits the head alone");
      for (const JsonValue& epoch : saved["history"].elements())
        result_.history.push_back(read_epoch(epoch));
      const Json now = describe();
      const auto expect_same = [&](const char* part) {
        // A setting that the file lacks is left to the digests and the embeddings to check.
        identity::expect_same(path, part, saved[part], now[part], now[part]);
      };
      expect_same("backbone");
      for (const auto& [name, digest] : now["start_digests"].items()) {
        require(identity::same_weight(saved["start_digests"][name].as<double>(), digest),
                "cannot resume ", path, ", which started from another model: its ", name,
                " had other values");
      }
      if (!result_.history.empty())
        std::ranges::for_each(std::array{"recipe", "head_fit", "data"}, expect_same);
    }
    if (!options_.metrics.empty()) metrics_.emplace(options_.metrics, result_.history);
    if (folder_ && result_.history.empty()) save_checkpoint();
  }

  Json describe() const {
    Json json = {{"format_version", kCheckpointFormat},
                 {"backbone", identity::describe(model_)},
                 {"recipe", identity::describe(task_, recipe_)},
                 {"head_fit", {{"l2", head_.l2 ? Json(*head_.l2) : Json()}}},
                 {"data", identity::describe(train_)},
                 {"history", Json::array()}};
    json["backbone"].erase("num_classes");
    json["backbone"].erase("trainable_parameters");
    json["backbone"]["precision"] = text(model_.precision());
    if (const auto settings = model_.info().preprocessing)
      json["backbone"]["resize"] = text(settings->resize, ' ', settings->crop_share);
    json["data"]["hash_of_samples"] = text(sets_[0].hash());
    json["data"]["validation"] = test_ != nullptr ? identity::describe(*test_) : Json();
    json["data"]["hash_of_validation_samples"] = test_ != nullptr ? text(sets_[1].hash()) : "";
    for (const Parameter& parameter : model_.parameters()) {
      if (!parameter.name().starts_with("head."))
        json["start_digests"][parameter.name()] = identity::weight_digest(parameter);
    }
    for (const EpochMetrics& epoch : result_.history) json["history"].push_back(to_json(epoch));
    return json;
  }

  /// Once the run has finished, it has the head.
  void save_checkpoint() const {
    AtomicFile file(folder_->checkpoint());
    write_safetensors(
        file,
        result_.history.empty() ? NamedTensors{} : named_weights(model_.head(), "model.head."),
        {{kCheckpointKey, to_text(describe())}});
    file.commit();
  }

  /// The checkpoint says that the run has finished only once the model and the report are there.
  void save_results(const Facts& all) {
    if (folder_) {
      task_.as_finished(model_, [&] {
        model_.save(folder_->path());
        if (options_.keep_best) model_.save(folder_->best());
      });
      write_file(folder_->report(), run_report(task_, {all, result_.history, &train_, test_,
                                                       result_.test ? &*result_.test : nullptr,
                                                       &model_, options_.keep_best}));
      save_checkpoint();
      std::filesystem::remove(folder_->embeddings());
      progress_.saved(folder_->report());
    }
    if (metrics_) metrics_->append(to_lines(result_.history));
  }

  void load_finished() {
    const NamedTensors head = named_weights(model_.head(), "model.head.");
    on_rank_0([&] {
      SafetensorsFile(folder_->checkpoint()).read_into(head);
      std::filesystem::remove(folder_->embeddings());
    });
    broadcast(head, ranks_);
    progress_.line("this run has already finished");
  }

  Facts facts() const {
    return run_facts(
        model_,
        text("the head alone, by L-BFGS on embeddings",
             recipe_.class_weights.empty() ? "" : ", weighted classes", ", seed ", recipe_.seed),
        train_, test_, options_, ranks_);
  }

  VisionTransformer& model_;
  Task& task_;
  const Recipe& recipe_;
  const HeadOptions& head_;
  const Dataset& train_;
  const Dataset* test_;
  const FitOptions& options_;
  Communicator& ranks_;

  Progress progress_{task_, options_.quiet || ranks_.rank() != 0, &ranks_ != &Communicator::alone(),
                     1, train_.size()};
  std::optional<RunFolder> folder_;
  std::optional<MetricsFile> metrics_;
  std::optional<EmbeddingStore> store_;
  std::deque<Embeddings> sets_;  // the training set, then any test set
  FitResult result_;
};

}  // namespace vit::detail
