#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <span>

#include "vit/core/error.hpp"

namespace vit {

using Index = std::int64_t;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index step) { return ceil_div(value, step) * step; }

inline Index checked_index(const char* what, Index index, Index count) {
  require(index >= 0 && index < count, what, ' ', index, " is out of range; there are ", count);
  return index;
}

/// The sizes of a tensor's dimensions, outermost first. A negative axis counts from the end.
class Shape {
 public:
  static constexpr int kMaxRank = 6;
  static constexpr Index kMaxElements = Index{1} << 40;

  Shape() = default;
  Shape(std::initializer_list<Index> sizes) : Shape(std::span(sizes.begin(), sizes.size())) {}

  explicit Shape(std::span<const Index> sizes) {
    require(sizes.size() <= kMaxRank, "Shape: ", sizes.size(), " dimensions are too many");
    for (const Index size : sizes) sizes_[rank_++] = size;
    check();
  }

  int rank() const { return rank_; }
  const Index* begin() const { return sizes_.data(); }
  const Index* end() const { return sizes_.data() + rank_; }
  Index operator[](int axis) const { return sizes_[position(axis)]; }

  Index elements() const {
    Index count = 1;
    for (const Index size : *this) count *= size;
    return count;
  }

  /// This shape with one size replaced.
  Shape with(int axis, Index size) const {
    Shape changed = *this;
    changed.sizes_[position(axis)] = size;
    changed.check();
    return changed;
  }

  Shape without_last() const { return Shape(std::span(begin(), position(-1))); }

  /// The shape of `count` such tensors, stacked.
  Shape stacked(Index count) const {
    std::array<Index, kMaxRank + 1> sizes{count};
    for (int axis = 0; axis < rank_; ++axis) sizes[axis + 1] = sizes_[axis];
    return Shape(std::span(sizes.data(), rank_ + 1));
  }

  bool operator==(const Shape&) const = default;

  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    return out << '[' << join(shape) << ']';
  }

 private:
  int position(int axis) const {
    require(axis >= -rank_ && axis < rank_, "Shape: ", *this, " has no axis ", axis);
    return axis < 0 ? axis + rank_ : axis;
  }

  /// Keeps every product of sizes far from overflow.
  void check() const {
    double count = 1;
    for (const Index size : *this) {
      require(size >= 0, "Shape: ", *this, " has a negative size");
      if (size > 0) count *= static_cast<double>(size);
    }
    require(count <= kMaxElements, "Shape: ", *this, " has more than 2^40 elements");
  }

  std::array<Index, kMaxRank> sizes_{};
  int rank_ = 0;
};

}  // namespace vit
