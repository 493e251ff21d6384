#pragma once

#include <atomic>
#include <cstring>
#include <string>
#include <vector>

#include "vit/core/communicator.hpp"
#include "vit/data/loader.hpp"
#include "vit/nn/layer.hpp"

namespace vit {

struct EvaluationOptions {
  Index batch_size = 64;
  Communicator* ranks = &Communicator::alone();
  const std::atomic<bool>* stop = nullptr;  ///< on any rank, it makes all throw `Stopped`
};

/// Work has ended early, because its `stop` flag was raised.
struct Stopped : Error {
  Stopped() : Error("stopped") {}
};

/// Throws `Stopped` on all ranks if the flag of one is raised. `stop` may be null.
inline void stop_if_asked(const std::atomic<bool>* stop, Communicator& ranks) {
  if (ranks.any(stop != nullptr && *stop ? 1 : 0) != 0) throw Stopped();
}

/// Runs work that does not involve the other ranks. If it throws on one rank, all throw.
inline void fail_together(Communicator& ranks, FunctionRef<void()> work) {
  std::exception_ptr error;
  std::string reason;
  try {
    work();
  } catch (const std::exception& caught) {
    error = std::current_exception();
    reason = text("rank ", ranks.rank(), ": ", caught.what());
  }
  const std::vector<std::string> reasons = ranks.gather(reason);
  if (error) std::rethrow_exception(error);
  for (const std::string& other : reasons) require(other.empty(), other);
}

/// Into how many slices to cut a batch, for one thread each to take through the whole model.
/// A small model's ops are over in microseconds, too soon to share; a slice needs no hand-over
/// until the update, and its activations stay in one core's cache. 1 leaves threading to the ops.
inline int batch_slices(const Layer& model, Index batch_size) {
  constexpr Index kLeastSamples = 4;
  constexpr Index kSmallModel = 1 << 20;        // parameters
  constexpr Index kMostGradients = 16'000'000;  // floats, of all slices together
  if (!model.keeps_samples_apart() || !model.device().is_host()) return 1;

  const Index parameters = count_parameters(model.parameters()).total;
  const Index slices = std::clamp<Index>(batch_size / kLeastSamples, 1, num_threads());
  const bool uses_all_threads = slices == num_threads() && slices * parameters <= kMostGradients;
  return parameters <= kSmallModel || uses_all_threads ? static_cast<int>(slices) : 1;
}

/// Runs the model on every sample with no dropout, and joins what `score(outputs, targets)` gives
/// for each batch, in the data's order. Ranks share out the samples, and all get the whole result.
/// If one rank fails, all throw.
template <class Record>
std::vector<Record> score_batches(
    const Layer& model, const Dataset& data, const EvaluationOptions& options,
    FunctionRef<std::vector<Record>(const Tensor&, const Tensor&)> score) {
  Communicator& ranks = *options.ranks;
  const Range own = ranks.piece_of(data.size());
  const int slices = batch_slices(model, ceil_div(options.batch_size, ranks.size()));
  const Index batch_size = ceil_div(options.batch_size, Index{slices} * ranks.size());
  const Epoch pass(data.size(), 0, 0, false);

  std::vector<std::string> bytes(slices);
  std::atomic<bool> stopped = false;
  fail_together(ranks, [&] {
    run_parts(slices, [&](int slice) {
      const Range batches = Range{0, ceil_div(own.size(), batch_size)}.piece(slice, slices);
      for (Index batch = batches.begin; batch < batches.end; ++batch) {
        if (options.stop != nullptr && *options.stop) return stopped.store(true);
        const Index first = own.begin + batch * batch_size;
        const auto [images, targets] = load_batch(
            data, std::span(pass.order).subspan(first, std::min(batch_size, own.end - first)),
            pass.augmentation);
        const std::vector<Record> records = score(model.forward(images), targets);
        bytes[slice].append(reinterpret_cast<const char*>(records.data()),
                            records.size() * sizeof(Record));
      }
    });
  });
  stop_if_asked(&stopped, ranks);

  const std::string all = join(ranks.gather(join(bytes, "")), "");
  std::vector<Record> records(all.size() / sizeof(Record));
  all.copy(reinterpret_cast<char*>(records.data()), all.size());
  return records;
}

}  // namespace vit
