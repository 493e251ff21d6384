/// Image files through a model: in order, on every thread, and in bounded memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include <vit/vit.hpp>

namespace examples {

/// What a model made of one file.
struct FileOutput {
  std::string problem{};  ///< why there is nothing else; it names the file
  std::vector<float> embedding{};
  std::vector<float> logits{};
};

/// Scales to a length of 1. Zeros stay zeros.
inline void normalize(std::span<float> embedding) {
  double squares = 0;
  for (const double value : embedding) squares += value * value;
  if (squares == 0) return;
  for (float& value : embedding) value = static_cast<float>(value / std::sqrt(squares));
}

/// Each thread decodes a micro-batch and takes it through the model, so no thread waits for another
/// to decode. On a GPU they take turns at the model, and the others decode meanwhile.
class FileRunner {
 public:
  /// Gets the outputs of the files from `first` on, every few seconds at most, on the caller's
  /// thread. It returns false to stop.
  using Take = vit::FunctionRef<bool(vit::Index first, std::span<FileOutput>)>;

  struct Options {
    bool logits = false;
    const std::atomic<bool>* stop = nullptr;  ///< files that were begun are still handed over
    /// Sees each file's index and the model's input for it, on the thread that decoded it.
    vit::FunctionRef<void(vit::Index, const vit::Tensor&)> on_input{};
  };

  FileRunner(const vit::VisionTransformer& model, Options options)
      : model_(model), options_(options) {}

  void run(std::span<const vit::Path> files, Take take) {
    using namespace std::chrono_literals;
    const vit::Index threads = vit::num_threads();
    const vit::Index micro_batch = micro_batch_size();
    // The files after these are too few to go round, so the threads share each op on them.
    const vit::Index even = std::ssize(files) / (threads * micro_batch) * (threads * micro_batch);
    // Threads wait for each other at a round's end. So rounds grow, after quick first answers.
    Clock::duration length = 250ms;
    for (vit::Index done = 0; done < std::ssize(files) && !is_stopped();) {
      const vit::Index most = std::min(even - done, 64 * threads * micro_batch);
      std::vector<FileOutput> outputs = done < even ? run_round(files.subspan(done, most), done,
                                                                micro_batch, Clock::now() + length)
                                                    : run_batch(files.subspan(done), done);
      if (!take(done, outputs)) return;
      done += std::ssize(outputs);
      length = std::min<Clock::duration>(2 * length, 8s);
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool is_stopped() const { return options_.stop != nullptr && *options_.stop; }

  vit::Index micro_batch_size() const {
    constexpr vit::Index kTokens = 400;  // enough to pay for reading the weights
    const vit::Index wanted = model_.device().is_host() ? kTokens / model_.config().num_tokens()
                                                        : 256 / vit::num_threads();
    return std::clamp<vit::Index>(wanted, 1, 16);
  }

  /// The outputs of the first files: as many micro-batches as are begun by the deadline.
  std::vector<FileOutput> run_round(std::span<const vit::Path> files, vit::Index first,
                                    vit::Index micro_batch, Clock::time_point deadline) {
    std::vector<FileOutput> outputs(files.size());
    std::atomic<vit::Index> next = 0;
    vit::run_parts(vit::num_threads(), [&](int /*thread*/) {
      while (Clock::now() < deadline && !is_stopped()) {
        const vit::Index at = next.fetch_add(micro_batch);
        if (at >= std::ssize(files)) return;
        std::vector<FileOutput> own = run_batch(files.subspan(at, micro_batch), first + at);
        std::move(own.begin(), own.end(), outputs.begin() + at);
      }
    });
    outputs.resize(std::min(next.load(), std::ssize(files)));
    return outputs;
  }

  /// `first` is the index of `files[0]` among all the files.
  std::vector<FileOutput> run_batch(std::span<const vit::Path> files, vit::Index first) {
    std::vector<FileOutput> outputs(files.size());
    std::vector<vit::Tensor> inputs(files.size());
    vit::parallel_each(std::ssize(files), [&](vit::Index i) {
      try {
        inputs[i] = model_.preprocess(files[i]);
        if (options_.on_input) options_.on_input(first + i, inputs[i]);
      } catch (const vit::Error& error) {
        outputs[i].problem = error.what();
      }
    });
    std::erase_if(inputs, [](const vit::Tensor& input) { return !input.defined(); });
    if (inputs.empty()) return outputs;

    const auto [embeddings, logits] = infer(vit::concatenate(inputs));
    vit::Index row = 0;
    for (std::size_t i = 0; i < files.size(); ++i) {
      FileOutput& output = outputs[i];
      if (!output.problem.empty()) continue;
      output.embedding = embeddings.slice(row, row + 1).to_vector();
      if (logits.defined()) output.logits = logits.slice(row, row + 1).to_vector();
      if (!is_finite(output.embedding) || !is_finite(output.logits))
        output = {.problem = vit::text("the model's output for ", files[i], " is not finite")};
      ++row;
    }
    return outputs;
  }

  /// The embeddings and any logits, on the host.
  vit::VisionTransformer::Outputs infer(const vit::Tensor& images) {
    std::unique_lock turn(gpu_, std::defer_lock);
    if (!model_.device().is_host()) turn.lock();
    const vit::Device host = vit::Device::cpu();
    if (!options_.logits) return {model_.embed(images).to(host), {}};
    const auto [embeddings, logits] = model_.embed_and_forward(images);
    return {embeddings.to(host), logits.to(host)};
  }

  static bool is_finite(const std::vector<float>& values) {
    return std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); });
  }

  const vit::VisionTransformer& model_;
  Options options_;
  std::mutex gpu_;
};

}  // namespace examples
