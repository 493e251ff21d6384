/// The two passes of a resize.
#pragma once

#include <cstring>

#include "vit/image/image.hpp"
#include "vit/image/resampling.hpp"
#include "vit/image/vectorized.hpp"

namespace vit::detail {

/// Resampling across lines of bytes, in Pillow's fixed point. It vectorises along the lines.
class LineMixer {
 public:
  static constexpr Index kRun = 64;  // bytes at a time

  explicit LineMixer(Taps taps) : taps_(std::move(taps)) {
    for (const double weight : taps_.weights())
      weights_.push_back(
          static_cast<std::int32_t>(weight * (1 << kBits) + (weight < 0 ? -0.5 : 0.5)));
  }

  Range inputs() const { return taps_.inputs(); }
  Index outputs() const { return std::ssize(taps_.runs()); }

  /// `from` is the first line of `inputs()`.
  void mix(const std::uint8_t* from, Index from_stride, std::uint8_t* to, Index to_stride,
           Index bytes) const {
    vectorized([=, this] { mix_lines(from, from_stride, to, to_stride, bytes); });
  }

 private:
  static constexpr int kBits = 22;

  void mix_lines(const std::uint8_t* from, Index from_stride, std::uint8_t* to, Index to_stride,
                 Index bytes) const {
    for (const Taps::Run& run : taps_.runs()) {
      const std::uint8_t* first = from + (run.first - inputs().begin) * from_stride;
      if (bytes < kRun) {
        for (Index at = 0; at < bytes; ++at) mix_run<1>(run, first + at, from_stride, to + at);
      } else {
        for (Index next = 0; next < bytes; next += kRun) {
          const Index at = std::min(next, bytes - kRun);  // the last run overlaps
          mix_run<kRun>(run, first + at, from_stride, to + at);
        }
      }
      to += to_stride;
    }
  }

  template <Index Bytes>
  void mix_run(const Taps::Run& run, const std::uint8_t* from, Index stride,
               std::uint8_t* __restrict to) const {
    std::int32_t sums[Bytes];
    for (std::int32_t& sum : sums) sum = 1 << (kBits - 1);
    for (Index tap = 0; tap < run.count; ++tap, from += stride) {
      const std::int32_t weight = weights_[run.offset + tap];
      for (Index i = 0; i < Bytes; ++i) sums[i] += weight * from[i];
    }
    for (Index i = 0; i < Bytes; ++i)
      to[i] = static_cast<std::uint8_t>(std::clamp(sums[i] >> kBits, 0, 255));
  }

  Taps taps_;
  std::vector<std::int32_t> weights_;
};

/// to[x][y] = from[y][x], for pixels of `Channels` bytes.
template <int Channels>
void transpose_pixels(const std::uint8_t* from, Index from_stride, std::uint8_t* __restrict to,
                      Index to_stride, Index rows, Index columns) {
  constexpr int kWord = Channels == 1 ? 1 : 4;  // one move; its spare byte is overwritten
  for (Index x = 0; x < columns; ++x, to += to_stride, from += Channels) {
    Index y = 0;
    if (x + 1 < columns) {
      for (; y + 1 < rows; ++y) std::memcpy(to + y * Channels, from + y * from_stride, kWord);
    }
    for (; y < rows; ++y) std::memcpy(to + y * Channels, from + y * from_stride, Channels);
  }
}

inline void resize_columns(const ImageView& from, const LineMixer& mixer, std::uint8_t* to,
                           Index to_stride) {
  mixer.mix(from.row(0), from.stride(), to, to_stride, from.row_bytes());
}

/// Resizes along the rows by turning bands of them into lines, which `mixer` can take.
inline void resize_rows(const ImageView& from, const LineMixer& mixer, std::uint8_t* to,
                        Index to_stride) {
  const Index band = std::min(LineMixer::kRun, from.height());
  const Index line = band * from.channels();
  std::vector<std::uint8_t> before(from.width() * line);
  std::vector<std::uint8_t> after(mixer.outputs() * line);
  with_channels(from.channels(), [&]<int Channels>() {
    for (Index top = 0; top < from.height(); top += band) {
      const Index rows = std::min(band, from.height() - top);
      transpose_pixels<Channels>(from.row(top), from.stride(), before.data(), line, rows,
                                 from.width());
      mixer.mix(before.data(), line, after.data(), line,
                std::min(round_up(rows * Channels, LineMixer::kRun), line));
      transpose_pixels<Channels>(after.data(), line, to + top * to_stride, to_stride,
                                 mixer.outputs(), rows);
    }
  });
}

/// Both passes in floats, a row at a time. `to` is the first output, in planes of `size`.
inline void mix_as_floats(const ImageView& from, const Taps& down, const Taps& across, float* to,
                          ImageSize size) {
  const int channels = from.channels();
  const Range columns = across.inputs();
  std::vector<float> line(columns.size() * channels);
  for (const Taps::Run& rows : down.runs()) {
    std::fill(line.begin(), line.end(), 0.0F);
    for (Index tap = 0; tap < rows.count; ++tap) {
      const auto weight = static_cast<float>(down.weights()[rows.offset + tap] / 255);
      const std::uint8_t* row = from.row(rows.first + tap) + columns.begin * channels;
      vectorized([=, sums = line.data(), count = std::ssize(line)] {
        for (Index i = 0; i < count; ++i) sums[i] += weight * static_cast<float>(row[i]);
      });
    }
    for (Index x = 0; const Taps::Run& run : across.runs()) {
      const float* first = &line[(run.first - columns.begin) * channels];
      for (int channel = 0; channel < channels; ++channel) {
        double sum = 0;
        for (Index tap = 0; tap < run.count; ++tap)
          sum += across.weights()[run.offset + tap] * first[tap * channels + channel];
        to[channel * size.height * size.width + x] = static_cast<float>(sum);
      }
      ++x;
    }
    to += size.width;
  }
}

}  // namespace vit::detail
