#pragma once

#include <cmath>

#include "vit/nn/init.hpp"

namespace vit {

struct LoraOptions {
  int rank = 8;
  /// The update is B·A × alpha / rank. With a fixed alpha, one learning rate suits most ranks.
  double alpha = 16;

  bool operator==(const LoraOptions&) const = default;

  friend std::ostream& operator<<(std::ostream& out, const LoraOptions& options) {
    return out << "rank " << options.rank << ", alpha " << options.alpha;
  }
};

/// A trained update of low rank to a weight [out, in] (Hu et al., 2021). It starts as zero.
struct LoraAdapter {
  static constexpr std::string_view kNameOfA = "lora_a";
  static constexpr std::string_view kNameOfB = "lora_b";

  LoraAdapter(Index inputs, Index outputs, const LoraOptions& given)
      : options(checked(given, std::min(inputs, outputs))),
        a(uniform({options.rank, inputs}, 1 / std::sqrt(static_cast<float>(inputs)))),
        b(constant({outputs, options.rank}, 0)) {}

  static bool is_name(std::string_view name) { return name == kNameOfA || name == kNameOfB; }

  /// Of these rows of the weight.
  LowRank update(Range rows) const {
    return {a.value().borrowed(), b.value().borrowed().slice(rows.begin, rows.end),
            static_cast<float>(options.alpha / options.rank)};
  }

  static const LoraOptions& checked(const LoraOptions& given, Index full_rank) {
    require(given.rank >= 1 && given.rank <= full_rank, "add_lora: rank must be between 1 and ",
            full_rank, ", not ", given.rank);
    require(given.alpha > 0 && given.alpha <= 1e6,
            "add_lora: alpha must be above 0 and at most 1e6, not ", given.alpha);
    return given;
  }

  LoraOptions options;
  Parameter a;  ///< [rank, in]
  Parameter b;  ///< [out, rank]
};

}  // namespace vit
