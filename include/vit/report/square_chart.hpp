#pragma once

#include "vit/core/format.hpp"
#include "vit/report/line_chart.hpp"

namespace vit::html {

/// An SVG chart whose two axes have the same finite range.
class SquareChart {
 public:
  struct Point {
    double x, y;
  };

  SquareChart(double least, double most)
      : axis_(least, most, std::max(1e-5 * std::abs(most), 1e-30)) {}

  /// A dashed line.
  void add_guide(Point from, Point to) {
    marks_ += text("<path class='guide' d='M", at(from), 'L', at(to), "'/>");
  }

  void add_line(const std::vector<Point>& points) {
    marks_ += "<polyline class='s0' points='";
    for (const Point& point : points) marks_ += at(point) + ' ';
    marks_ += "'/>";
  }

  /// `name` shows under the pointer.
  void add_dot(Point point, const char* style, std::string_view name) {
    marks_ += text("<circle class='", style, "' r='3' cx='", x(point.x), "' cy='", y(point.y),
                   "'><title>", escape(name), "</title></circle>");
  }

  std::string svg(const std::string& title, const char* x_name, const char* y_name) const {
    using detail::label;
    std::string out = "<svg class='square' viewBox='0 0 310 320' role='img'>" +
                      label(4, 16, "title", title) + label(4, 34, "", y_name) +
                      label(kLeft + kSide / 2, kBottom + 36, "middle", x_name);
    for (int tick = 0; tick <= axis_.ticks; ++tick) {
      const double value = axis_.tick(tick);
      out += text("<path class='grid' d='M", kLeft, ' ', y(value), 'h', kSide, 'M', x(value), ' ',
                  kBottom, 'v', -kSide, "'/>") +
             label(kLeft - 6, y(value) + 4, "end", value);
      if (tick % 2 == 0 || text(axis_.tick(1)).size() < 5)
        out += label(x(value), kBottom + 18, "middle", value);
    }
    return out + marks_ + "</svg>\n";
  }

 private:
  static constexpr double kLeft = 58;
  static constexpr double kBottom = 276;
  static constexpr double kSide = 228;

  double x(double value) const { return kLeft + kSide * axis_.share(value); }
  double y(double value) const { return kBottom - kSide * axis_.share(value); }
  std::string at(Point point) const {
    return decimals(x(point.x), 1) + ',' + decimals(y(point.y), 1);
  }

  detail::Axis axis_;
  std::string marks_;
};

}  // namespace vit::html
