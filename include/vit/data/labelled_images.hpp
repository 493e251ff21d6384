#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "vit/core/named_enum.hpp"
#include "vit/core/random.hpp"
#include "vit/image/image.hpp"

namespace vit {

/// What is known of each image: its class, its tags, or numbers.
enum class TaskKind : std::uint8_t { classification, multi_label, regression };
constexpr std::array<std::string_view, 3> names_of(TaskKind /*type*/) {
  return {"classification", "multi-label", "regression"};
}

/// Images of any sizes with their classes or targets. Each is loaded when it is asked for.
struct LabelledImages {
  struct Item {
    std::string name;  ///< for messages, and to decide its side of a split
    std::int32_t label;
    std::function<Image()> load;
    std::optional<std::uint64_t> content_hash{};  ///< `hash_bytes` of its file, if it has one
    /// A value for each of `class_names`, for `MultiLabel` or `Regression`. The label then only
    /// says which images `split_off` takes its share of together.
    std::vector<float> target{};
  };

  std::vector<Item> items{};
  std::vector<std::string> class_names{};

  Index size() const { return std::ssize(items); }

  /// The same images, with the labels that their classes have among `names`. Targets are put in
  /// that order, with 0 for a name that is new.
  LabelledImages relabelled(const std::vector<std::string>& names, std::string_view whose) const {
    std::map<std::string_view, std::vector<std::int32_t>> labels;
    for (std::int32_t label = 0; label < std::ssize(names); ++label)
      labels[names[label]].push_back(label);
    LabelledImages result{items, names};
    const auto new_label = [&](Index old) {
      const std::string& name = class_names.at(old);
      const std::vector<std::int32_t>& found = labels[name];
      require(!found.empty(), "the class \"", name, "\" is not among ", whose);
      require(found.size() == 1, "the class \"", name, "\" is more than once among ", whose);
      return found.front();
    };
    for (Item& item : result.items) {
      item.label = new_label(class_of(item));
      if (item.target.empty()) continue;
      const std::vector<float> old = std::exchange(item.target, std::vector<float>(names.size()));
      for (Index k = 0; k < std::ssize(old); ++k) {
        if (old[k] != 0) item.target[new_label(k)] = old[k];
      }
    }
    return result;
  }

  /// Moves this share of each class to the result, chosen by the images' names. A class of two or
  /// more is on both sides. With `group_duplicates`, images with one `content_hash` count as one
  /// and go together; if they are in several classes, none has a label to trust, and they stay.
  LabelledImages split_off(double share, bool group_duplicates = true) {
    require(share > 0 && share < 1, "split_off: the share must be above 0 and below 1, not ",
            share);
    std::map<std::uint64_t, Index> first_with_hash;
    std::vector<Index> original(items.size());
    std::vector<bool> stays(items.size());
    for (Index i = 0; i < size(); ++i) {
      const std::optional<std::uint64_t>& hash = items[i].content_hash;
      original[i] = group_duplicates && hash ? first_with_hash.emplace(*hash, i).first->second : i;
      if (class_of(items[i]) != items[original[i]].label) stays[original[i]] = true;
    }
    std::vector<std::vector<std::pair<std::uint64_t, Index>>> by_class(class_names.size() + 1);
    for (Index i = 0; i < size(); ++i) {
      if (original[i] != i || stays[i]) continue;
      RandomKey hash;
      for (const unsigned char letter : items[i].name) hash = hash[letter];
      // Images with no tag are a group of their own.
      const std::vector<float>& target = items[i].target;
      const bool has_no_tag =
          !target.empty() && std::ranges::count(target, 0.0F) == std::ssize(target);
      (has_no_tag ? by_class.back() : by_class[class_of(items[i])]).emplace_back(hash.bits, i);
    }
    std::vector<bool> leaves(items.size());
    for (auto& members : by_class) {
      const Index count = std::ssize(members);
      if (count < 2) continue;
      std::sort(members.begin(), members.end());
      members.resize(
          std::clamp<Index>(std::llround(share * static_cast<double>(count)), 1, count - 1));
      for (const auto& [hash, index] : members) leaves[index] = true;
    }
    LabelledImages split{.class_names = class_names};
    std::vector<Item> all = std::exchange(items, {});
    for (std::size_t i = 0; i < all.size(); ++i)
      (leaves[original[i]] ? split.items : items).push_back(std::move(all[i]));
    return split;
  }

 private:
  Index class_of(const Item& item) const {
    require(item.label >= 0 && item.label < std::ssize(class_names), item.name, " has the label ",
            item.label, ", but there are ", class_names.size(), " class_names");
    return item.label;
  }
};

}  // namespace vit
