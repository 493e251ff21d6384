#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "vit/nn/layer.hpp"

namespace vit {

struct ParameterGroup {
  Parameters parameters{};
  double lr_scale = 1;                   ///< its learning rate, as a share of the optimizer's
  std::optional<double> weight_decay{};  ///< in place of the optimizer's
};

struct GroupOptions {
  /// Of L blocks, block i learns at layer_decay^(L - i) of the rate. What comes before the blocks
  /// is one step lower, and what comes after them has the full rate.
  double layer_decay = 1;
  /// Whether biases, norms, the class token and the position table have weight decay too.
  bool decay_all = false;
  /// The rate of the sublayer named "head", as a multiple of the full one.
  double head_lr_scale = 1;
};

namespace detail {

/// The i of a name with "blocks.i." in it.
inline std::optional<int> block_number(std::string_view name) {
  constexpr std::string_view kMarker = "blocks.";
  const std::size_t at = name.find(kMarker);
  if (at == std::string_view::npos) return std::nullopt;
  int number = 0;
  const auto result =
      std::from_chars(name.data() + at + kMarker.size(), name.data() + name.size(), number);
  return result.ec == std::errc{} ? std::optional(number) : std::nullopt;
}

inline bool is_weight_matrix(const Parameter& parameter) {
  return parameter.shape().rank() > 1 && !parameter.name().ends_with("_token") &&
         !parameter.name().ends_with("pos_embed") &&
         !parameter.name().ends_with("attn_pool.latent");
}

}  // namespace detail

/// The groups that ViT recipes use.
inline std::vector<ParameterGroup> parameter_groups(const Layer& model,
                                                    const GroupOptions& options = {}) {
  require(options.layer_decay > 0 && options.layer_decay <= 1,
          "parameter_groups: layer_decay must be above 0 and at most 1, not ", options.layer_decay);
  require_between("parameter_groups: head_lr_scale", options.head_lr_scale, 0, 1e6);
  const Parameters parameters = model.parameters();
  int blocks = 0;
  for (const Parameter& parameter : parameters) {
    blocks = std::max(blocks, detail::block_number(parameter.name()).value_or(-1) + 1);
  }
  require(blocks > 0 || options.layer_decay == 1,
          "parameter_groups: layer_decay needs a model with sublayers named blocks.0, blocks.1 and "
          "so on");

  const auto is_of_head = [](const Parameter& parameter) {
    return parameter.name().starts_with("head.") || parameter.name().starts_with("head_dist.");
  };
  require(
      options.head_lr_scale == 1 || std::any_of(parameters.begin(), parameters.end(), is_of_head),
      "parameter_groups: a rate for the head needs a model with a sublayer named head");

  std::map<std::pair<double, bool>, Parameters> by_rate_and_decay;
  bool before_the_blocks = true;
  for (const Parameter& parameter : parameters) {
    const std::optional<int> block = detail::block_number(parameter.name());
    if (block) before_the_blocks = false;
    const int steps_down = blocks - block.value_or(before_the_blocks ? -1 : blocks);
    const bool decays = options.decay_all || detail::is_weight_matrix(parameter);
    const double rate =
        is_of_head(parameter) ? options.head_lr_scale : std::pow(options.layer_decay, steps_down);
    by_rate_and_decay[{rate, decays}].push_back(parameter);
  }

  std::vector<ParameterGroup> groups;
  groups.reserve(by_rate_and_decay.size());
  for (auto& [key, members] : by_rate_and_decay) {
    groups.push_back(
        {std::move(members), key.first, key.second ? std::nullopt : std::optional(0.0)});
  }
  return groups;
}

}  // namespace vit
