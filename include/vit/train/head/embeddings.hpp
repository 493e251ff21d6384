#pragma once

#include <unordered_set>

#include "vit/models/vision_transformer.hpp"
#include "vit/train/head/embedding_store.hpp"

namespace vit::detail {

/// A data set whose samples are what the model's head sees of another's.
class Embeddings final : public Subset {
 public:
  /// Sets with another `number` share no embeddings, since they may transform an image otherwise.
  Embeddings(const VisionTransformer& model, const Dataset& images, int number,
             const HeadOptions& options)
      : Subset(images, 0, images.size()),
        model_(model),
        images_(images),
        options_(options),
        ranks_(*options.ranks),
        keys_(images.size()) {
    fail_together(ranks_, [&] {
      if (ranks_.rank() != 0) return;
      parallel_each(size(), [&](Index i) { keys_[i] = RandomKey{hash_of(i)}[number].bits; });
    });
    stop_if_asked(options.stop, ranks_);
    ranks_.broadcast(std::as_writable_bytes(std::span(keys_)));
  }

  Shape sample_shape() const override { return {model_.head().in_features()}; }
  bool streams() const override { return false; }
  void prefetch(Index /*index*/) const override {}
  void read(Index index, Random& /*random*/, std::span<float> sample) const override {
    store_->read(keys_[checked(index)], sample);
  }

  /// Stands for all the samples.
  std::uint64_t hash() const { return hash_bytes(keys_.data(), keys_.size() * sizeof keys_[0]); }

  /// False if the store has one of these samples, and the model now embeds that otherwise.
  bool agrees_with(const EmbeddingStore& store) const {
    const Index index =
        std::ranges::find_if(keys_, [&](std::uint64_t key) { return store.has(key); }) -
        keys_.begin();
    if (index == size()) return true;
    const Tensor now = embed(load_batch(images_, {&index, 1}).images);
    const Tensor stored = now.empty_like();
    store.read(keys_[index], stored.values());
    const Backend& ops = now.backend();
    const Tensor difference = ops.add(now, ops.scale(stored, -1));
    const double rounding = model_.precision() == DType::f32 ? 1e-3 : 0.1;
    return ops.norm({&difference, 1}).item() <= rounding * ops.norm({&now, 1}).item();
  }

  /// Embeds the samples that the store lacks, and from then on reads from it. The ranks share out
  /// the work, and each gets it all.
  void fill(EmbeddingStore& store, FunctionRef<void(Index done, Index all)> show = {}) {
    store_ = &store;
    std::vector<Index> missing;
    std::unordered_set<std::uint64_t> seen;
    for (Index i = 0; i < size(); ++i) {
      if (!store.has(keys_[i]) && seen.insert(keys_[i]).second) missing.push_back(i);
    }
    // Few enough on the CPU that a stop is heard soon.
    Index round = Index{model_.device().is_host() ? 8 * num_threads() : 128} * ranks_.size();
    ranks_.broadcast(std::as_writable_bytes(std::span(&round, 1)));
    const Index count = std::ssize(missing);
    const auto own_from = [&](Index first) {
      const Range own = Range{std::min(first, count), std::min(first + round, count)}.piece(
          ranks_.rank(), ranks_.size());
      return std::span(missing).subspan(own.begin, own.size());
    };
    const auto start_loading = [&](Index first) {
      return std::make_unique<PendingBatch>(images_, own_from(first), RandomKey{});
    };

    auto next = start_loading(0);
    for (Index first = 0; first < count; first += round) {
      stop_if_asked(options_.stop, ranks_);
      const auto present = std::exchange(next, start_loading(first + round));
      std::string records;
      fail_together(ranks_, [&] { records = records_of(own_from(first), present->get().images); });
      store.append(join(ranks_.gather(records), ""));
      if (show) show(std::min(first + round, count), count);
    }
  }

 private:
  std::uint64_t hash_of(Index index) const {
    if (options_.stop != nullptr && *options_.stop) return 0;
    if (const std::optional<std::uint64_t> hash = images_.content_hash(index)) return *hash;
    const Tensor sample = load_batch(images_, {&index, 1}).images;
    return hash_bytes(sample.raw(), sample.bytes());
  }

  /// [B, feature_dim], on the host.
  Tensor embed(const Tensor& images) const {
    const Tensor x = model_.embed(images);
    return (model_.config().cosine_head ? x.backend().l2_normalize(x) : x).to(Device::cpu());
  }

  std::string records_of(std::span<const Index> indices, const Tensor& images) const {
    if (indices.empty()) return "";
    const Tensor all = embed(images);
    std::string records;
    for (std::size_t i = 0; i < indices.size(); ++i) {
      const std::span<const float> row = all.values().subspan(i * all.dim(1), all.dim(1));
      require(std::ranges::all_of(row, [](float value) { return std::isfinite(value); }),
              "the embedding of ", name(indices[i]), " is not finite");
      records += EmbeddingStore::record_of(keys_[indices[i]], row);
    }
    return records;
  }

  const VisionTransformer& model_;
  const Dataset& images_;
  const HeadOptions& options_;
  Communicator& ranks_;
  std::vector<std::uint64_t> keys_;  // by sample
  const EmbeddingStore* store_ = nullptr;
};

}  // namespace vit::detail
