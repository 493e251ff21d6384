/// Exact search by cosine. Rows have length 1, so a cosine is a dot product.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <numeric>
#include <vector>

#include <vit/core/backend.hpp>

#include "image_index.hpp"

namespace examples {

struct Match {
  vit::Index row = -1;
  float score = -2;  ///< a cosine; this default is below any

  /// The better one comes first. Rows break ties, so no order depends on the threads.
  bool operator<(const Match& other) const {
    return score != other.score ? score > other.score : row < other.row;
  }
};

/// The `count` rows that are nearest to a query of length 1, best first.
inline std::vector<Match> nearest(const ImageIndex& index, std::vector<float> query,
                                  vit::Index count) {
  constexpr vit::Index kRows = 4096;  // enough to pay for mapping them
  vit::require(index.size() == 0 || std::ssize(query) == index.width(), "the index has rows of ",
               index.width(), " numbers, and the query has ", query.size());
  const vit::Tensor x = vit::Tensor::wrap(query.data(), {1, std::ssize(query)});
  std::vector<Match> matches(index.size());
  vit::parallel_each(index.blocks(kRows), [&](vit::Index number) {
    const vit::Range rows = index.block(number, kRows);
    const vit::Tensor cosines = x.backend().linear(x, index.embeddings(rows), {});
    vit::Index row = rows.begin;
    for (const float cosine : cosines.values()) {
      vit::require(std::abs(cosine) < 1.01F, "the index is damaged: row ", row,
                   " is not of length 1");
      matches[row] = {row, std::clamp(cosine, -1.0F, 1.0F)};
      ++row;
    }
  });
  const auto last = matches.begin() + std::min(count, index.size());
  std::partial_sort(matches.begin(), last, matches.end());
  return {matches.begin(), last};
}

struct Duplicate {
  vit::Index row;
  Match nearest;  ///< another row of its group
};

/// Joins pairs of rows into groups, in memory that does not grow with the number of pairs.
class DuplicateGroups {
 public:
  explicit DuplicateGroups(vit::Index rows) : parent_(rows), nearest_(rows) {
    std::iota(parent_.begin(), parent_.end(), 0);
  }

  void join(vit::Index a, vit::Index b, float score) {
    nearest_[a] = std::min(nearest_[a], Match{b, score});
    nearest_[b] = std::min(nearest_[b], Match{a, score});
    const vit::Index first = root(a);
    const vit::Index second = root(b);
    parent_[std::max(first, second)] = std::min(first, second);
  }

  /// The group with the closest pair comes first, and within a group the closest rows.
  std::vector<std::vector<Duplicate>> sorted() {
    std::vector<Match> members;
    for (vit::Index row = 0; row < std::ssize(nearest_); ++row) {
      if (nearest_[row].row >= 0) members.push_back({row, nearest_[row].score});
    }
    std::sort(members.begin(), members.end());
    std::vector<std::vector<Duplicate>> groups;
    std::map<vit::Index, std::size_t> group_of_root;
    for (const Match& member : members) {
      const auto [group, is_new] = group_of_root.emplace(root(member.row), groups.size());
      if (is_new) groups.emplace_back();
      groups[group->second].push_back({member.row, nearest_[member.row]});
    }
    return groups;
  }

 private:
  /// Union-find, with path halving.
  vit::Index root(vit::Index row) {
    while (parent_[row] != row) row = parent_[row] = parent_[parent_[row]];
    return row;
  }

  std::vector<vit::Index> parent_;
  std::vector<Match> nearest_;
};

/// What links two rows. The default finds resized and recompressed copies.
struct DuplicateRule {
  float threshold = 0.8F;  ///< the least cosine
  bool same_layout = true;
};

/// The groups of linked rows. Each pair of blocks is one GEMM. `progress` gets the GEMMs done and
/// their number, on one thread at a time.
inline std::vector<std::vector<Duplicate>> find_duplicates(
    const ImageIndex& index, DuplicateRule rule, const std::vector<bool>& left_out,
    vit::FunctionRef<void(vit::Index, vit::Index)> progress) {
  constexpr vit::Index kRows = 768;
  const float least = rule.threshold - 1e-5F;  // so that 1 finds identical rows, however they round
  std::vector<Layout> layouts(index.size());   // blank ones all match
  if (rule.same_layout)
    vit::parallel_each(index.size(),
                       [&](vit::Index row) { layouts[row] = index.file(row).layout; });
  const vit::Index blocks = index.blocks(kRows);
  DuplicateGroups groups(index.size());
  std::mutex mutex;
  vit::Index done = 0;
  vit::parallel_each(blocks, [&](vit::Index first) {
    const vit::Range rows = index.block(first, kRows);
    const vit::Tensor own = index.embeddings(rows);
    for (vit::Index second = first; second < blocks; ++second) {
      const vit::Range columns = index.block(second, kRows);
      const vit::Tensor cosines = own.backend().linear(own, index.embeddings(columns), {});
      for (vit::Index a = rows.begin; a < rows.end; ++a) {
        const float* row = cosines.data() + (a - rows.begin) * columns.size();
        int hits = 0;  // counted first, since this loop vectorises and most rows have none
        for (vit::Index i = 0; i < columns.size(); ++i) hits += row[i] >= least ? 1 : 0;
        if (hits == 0 || left_out[a]) continue;
        for (vit::Index b = std::max(columns.begin, a + 1); b < columns.end; ++b) {
          const float cosine = row[b - columns.begin];
          if (!(cosine >= least && !left_out[b] && layouts[a].matches(layouts[b]))) continue;
          const std::lock_guard lock(mutex);
          groups.join(a, b, std::min(cosine, 1.0F));
        }
      }
      const std::lock_guard lock(mutex);
      progress(++done, blocks * (blocks + 1) / 2);
    }
  });
  return groups.sorted();
}

}  // namespace examples
