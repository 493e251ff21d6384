#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "vit/report/html.hpp"

namespace vit::html {

struct Series {
  std::string name;
  std::vector<double> values;  ///< at x = 1, 2, 3 and so on
};

namespace detail {

/// 1, 2 or 5 times a power of ten, such that about five steps cover the span.
inline double tick_step(double span) {
  const double power = std::pow(10, std::floor(std::log10(span / 5)));
  for (const double factor : {1, 2, 5}) {
    if (span <= 6 * factor * power) return factor * power;
  }
  return 10 * power;
}

/// Round ticks that cover `least` to `most`, and at least `least_span`.
struct Axis {
  Axis(double least, double most, double least_span)
      : step(tick_step(std::max(most - least, least_span))),
        low(std::floor(least / step) * step),
        ticks(std::max(static_cast<int>(std::ceil((most - low) / step)), 1)) {}

  double tick(int index) const { return (std::round(low / step) + index) * step; }
  double share(double value) const { return (value - low) / (ticks * step); }

  double step;
  double low;
  int ticks;
};

template <class Content>
std::string label(double x, double y, const std::string& style, const Content& content) {
  return text("<text x='", x, "' y='", y, "' class='", style, "'>", escape(text(content)),
              "</text>");
}

}  // namespace detail

/// An SVG chart of finite values. The page styles it: series i has the class "si".
inline std::string line_chart(const std::string& title, const std::string& x_name,
                              const std::vector<Series>& all) {
  constexpr double kLeft = 46;
  constexpr double kRight = 450;
  constexpr double kTop = 34;
  constexpr double kBottom = 250;

  std::vector<double> values;
  double count = 1;
  for (const Series& series : all) {
    values.insert(values.end(), series.values.begin(), series.values.end());
    count = std::max(count, static_cast<double>(series.values.size()));
  }
  if (values.empty()) return "";
  const auto [least, most] = std::minmax_element(values.begin(), values.end());
  const detail::Axis axis(*least, *most, 1e-3 * std::max(std::abs(*most), 1.0));
  const auto x = [&](double at) { return kLeft + (kRight - kLeft) * (at - 0.5) / count; };
  const auto y = [&](double value) { return kBottom - (kBottom - kTop) * axis.share(value); };
  using detail::label;

  std::string svg = "<svg viewBox='0 0 460 290' role='img'>" + label(kLeft, 16, "title", title) +
                    label((kLeft + kRight) / 2, 286, "middle", x_name);
  for (int tick = 0; tick <= axis.ticks; ++tick) {
    const double value = axis.tick(tick);
    svg += text("<path class='grid' d='M", kLeft, ' ', y(value), 'H', kRight, "'/>") +
           label(kLeft - 6, y(value) + 4, "end", value);
  }
  const int x_step = static_cast<int>(std::max(detail::tick_step(count), 1.0));
  for (int at = x_step; at <= count; at += x_step) svg += label(x(at), kBottom + 18, "middle", at);

  for (std::size_t i = 0; i < all.size(); ++i) {
    if (all[i].values.empty()) continue;
    std::string points;
    double at = 0;
    for (const double value : all[i].values) points += text(x(++at), ',', y(value), ' ');
    svg += text("<polyline class='s", i, "' points='", points, "'/><circle class='s", i,
                "' r='3' cx='", x(at), "' cy='", y(all[i].values.back()), "'/>") +
           label(kRight - 50 * static_cast<double>(all.size() - 1 - i), 16, text("end s", i),
                 all[i].name);
  }
  return svg + "</svg>";
}

}  // namespace vit::html
