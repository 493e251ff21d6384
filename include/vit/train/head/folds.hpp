#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "vit/data/loader.hpp"

namespace vit::detail {

/// A training set, cut up for cross-validation.
struct Folds {
  std::vector<std::vector<Index>> samples;  ///< by fold; the last is never held out
  int held_out = 0;                         ///< how many of the first ones are held out in turn
};

/// Up to five folds, each with its share of every class. A class's only sample is never held out.
/// A large set holds out fewer of them, since some thousand samples estimate a loss well enough.
inline Folds make_folds(const Dataset& data, std::uint64_t seed) {
  constexpr Index kMostFolds = 5;
  constexpr Index kEnoughSamples = 4000;
  std::map<std::int32_t, std::vector<Index>> classes;
  const Epoch shuffled(data.size(), seed, 0, true);
  for (const Index i : shuffled.order)
    classes[data.target_shape() ? 0 : data.label(i)].push_back(i);

  std::vector<Index> dealt;
  std::vector<Index> only;
  std::vector<Index> sizes;
  for (const auto& [label, members] : classes) {
    std::vector<Index>& to = members.size() > 1 ? dealt : only;
    to.insert(to.end(), members.begin(), members.end());
    if (members.size() > 1) sizes.push_back(std::ssize(members));
  }
  if (dealt.empty()) return {{only}, 0};

  // With more folds than a class has samples, a fold would make its own classes the rarer ones.
  std::ranges::sort(sizes);
  const Index count = std::min(kMostFolds, sizes[sizes.size() / 2]);
  Folds folds{
      std::vector<std::vector<Index>>(count),
      static_cast<int>(std::min(count, ceil_div(count * kEnoughSamples, std::ssize(dealt))))};
  for (Index i = 0; i < std::ssize(dealt); ++i) folds.samples[i % count].push_back(dealt[i]);
  folds.samples.push_back(only);
  for (std::vector<Index>& fold : folds.samples) std::ranges::sort(fold);  // a file's order
  return folds;
}

}  // namespace vit::detail
