#pragma once

#include <algorithm>
#include <vector>

#include "vit/models/config.hpp"
#include "vit/models/merge_schedule.hpp"

namespace vit {

/// A stack of blocks over tokens [B, N, D]. It knows nothing of images.
class Encoder final : public PerSampleLayer {
 public:
  explicit Encoder(const ViTConfig& config) {
    blocks.reserve(config.depth);
    for (int i = 0; i < config.depth; ++i) {
      blocks.emplace_back(config.embed_dim, config.num_heads, config.mlp_ratio, config.dropout,
                          BlockOptions{.mlp_dim = config.mlp_dim,
                                       .layer_norm_eps = config.layer_norm_eps,
                                       .layer_scale = config.layer_scale,
                                       .activation = config.activation,
                                       .gated_mlp = config.gated_mlp,
                                       .mlp_norm = config.mlp_norm,
                                       .attention_norm = config.attention_norm});
    }
    set_dropout(config.dropout, config.drop_path);
  }

  /// Stochastic depth rises evenly from 0 in the first block to `drop_path` in the last.
  void set_dropout(double dropout, double drop_path) {
    const int last = static_cast<int>(blocks.size()) - 1;
    for (int i = 0; i <= last; ++i)
      blocks[i].set_dropout(dropout, drop_path * i / std::max(last, 1));
  }

  /// Gives every block's attention a rotary position embedding, or a causal mask.
  void set_attention(const Rope& rope, bool causal = false) {
    context_ = {rope, causal};
    on_precision();
    note_change();
  }

  using Layer::forward;

  /// The caller needs only the first `num_queries` tokens, so the last block may compute no others.
  /// If the input is detached, backward ends at the first block that is not frozen.
  Tokens forward(const Tokens& input, Index num_queries, Tape& tape) const {
    if (!takes_as_is(input.x)) return {forward(input.sum(), tape)};
    Tokens output;
    run_forward(input.x, tape, [&](const Tensor& x) {
      output = encode({x, input.branch, input.mask}, num_queries, tape);
      return output.x.borrowed();
    });
    return output;
  }

  using Layer::flops;

  /// Of that `forward`, if each block merges so many tokens.
  double flops(Index tokens, Index num_queries, const std::vector<Index>& merges) const {
    double total = 0;
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const Index queries = i + 1 == blocks.size() ? std::min(num_queries, tokens) : tokens;
      total += blocks[i].flops(tokens, queries, merges[i]);
      tokens -= merges[i];
    }
    return total;
  }

  std::vector<TransformerBlock> blocks;
  /// Forward then saves only each block's input, and backward runs the block again.
  bool recomputes = false;
  /// Token merging, for inference. The output still has every token that the caller needs.
  MergeSchedule merging;

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    expect_tokens("Encoder", x, x.dim(-1));
    return encode({x}, x.dim(1), tape).sum();
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    auto saved = tape.restore<Saved>();
    require(saved.frozen == 0 || saved.frozen <= frozen_blocks(),
            "backward: a block was unfrozen after this tape's forward; run forward again");
    Tensor dx = dy;
    for (std::size_t i = blocks.size(); i-- > saved.frozen;) {
      if (!saved.inputs.empty()) {
        recompute(blocks[i], saved.inputs.back(), tape);
        saved.inputs.pop_back();
      }
      dx = blocks[i].backward(dx, tape);
      tape.report_finished(*this, blocks[i]);
    }
    return saved.frozen == 0 ? dx : Tensor{};
  }

  void list_members(const Members& members) override {
    for (std::size_t i = 0; i < blocks.size(); ++i)
      members.add("blocks." + std::to_string(i), blocks[i]);
  }

  /// It is called for a new device too.
  void on_precision() override {
    if (Tensor& table = context_.rope.table; table.defined()) table = table.to(device());
  }

 private:
  /// What it takes to run a block again.
  struct BlockInput {
    Tokens tokens;
    Index num_queries;
    std::uint64_t dropout_sites;
    DropoutMask last_mask;  // that the block drew
  };

  struct Saved {
    std::size_t frozen = 0;            // the first blocks, which backward does not reach
    std::vector<BlockInput> inputs{};  // of the others, if they are to be recomputed
  };

  Tokens encode(Tokens x, Index num_queries, Tape& tape) const {
    if (merging.active()) return encode_merging(std::move(x), num_queries, tape);
    Saved saved{.frozen = x.x.is_detached() && tape.records() ? frozen_blocks() : 0};
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const Index queries = i + 1 == blocks.size() ? num_queries : x.count();
      const bool again = recomputes && tape.records() && i >= saved.frozen;
      if (again) saved.inputs.push_back({x, queries, tape.dropout_sites(), {}});
      using enum Tape::Mode;
      const auto mode = tape.in_mode(i < saved.frozen ? paused : again ? deferred : saving);
      x = blocks[i].forward(x, queries, tape, context_);
      if (again) saved.inputs.back().last_mask = x.mask;
    }
    tape.save(std::move(saved));
    return x;
  }

  Tokens encode_merging(Tokens x, Index num_queries, Tape& tape) const {
    require(tape.is_inference(),
            "forward: token merging is for inference; call set_token_merging(0) to train");
    const bool prefix_only = num_queries <= merging.prefix && tape.attention_maps() == nullptr;
    TokenMerger merger(merging.prefix);
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const Index queries = i + 1 == blocks.size() && prefix_only ? num_queries : x.count();
      merger.begin_block(merging.merges.at(i), blocks[i].device());
      x = blocks[i].forward(x, queries, tape, {.merger = &merger});
    }
    // A mean over the unmerged tokens is the size-weighted mean of the merged ones.
    return prefix_only ? x : merger.unmerge(x);
  }

  void recompute(const TransformerBlock& block, const BlockInput& input, Tape& tape) const {
    const auto same_masks = tape.rewound(input.dropout_sites);
    const DropoutMask mask = block.forward(input.tokens, input.num_queries, tape, context_).mask;
    require(mask.rate == input.last_mask.rate && mask.path_rate == input.last_mask.path_rate,
            "backward: dropout has changed since this tape's forward; run forward again");
  }

  std::size_t frozen_blocks() const {
    const auto is_frozen = [](const Layer& block) { return block.is_frozen(); };
    return std::find_if_not(blocks.begin(), blocks.end(), is_frozen) - blocks.begin();
  }

  AttentionContext context_;
};

/// True if token merging is on anywhere in the model.
inline bool merges_tokens(const Layer& model) {
  bool merges = false;
  model.visit([&](Layer& layer) {
    const auto* encoder = dynamic_cast<const Encoder*>(&layer);
    merges |= encoder != nullptr && encoder->merging.active();
  });
  return merges;
}

}  // namespace vit
