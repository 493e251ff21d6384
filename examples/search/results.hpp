/// What `image_search` prints, and its contact sheet.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <vit/vit.hpp>

namespace examples {

struct Result {
  std::string file;
  std::optional<float> score{};  ///< a query's own image has none
  vit::Index row = 0;
  std::string nearest{};  ///< of a duplicate: the file that the score is to
};

/// A query's results, or one group of duplicates.
struct Section {
  std::string heading;
  std::vector<Result> results{};
  vit::Index group = 0;  ///< from 1, for duplicates
};

inline std::string as_text(const Section& section) {
  std::string out = section.group > 1 ? "\n" : "";
  for (const Result& result : section.results) {
    out += vit::text(std::setw(7), vit::decimals(result.score.value_or(1), 4), "  ",
                     vit::printable(result.file), '\n');
  }
  return out;
}

inline std::string as_json(const Section& section) {
  std::string out;
  for (const Result& result : section.results) {
    out += vit::text(R"({"file": )", vit::json_string(result.file), R"(, "score": )",
                     vit::decimals(result.score.value_or(1), 6), R"(, "row": )", result.row);
    if (section.group > 0) {
      out += vit::text(R"(, "group": )", section.group, R"(, "nearest": )",
                       vit::json_string(result.nearest));
    }
    out += "}\n";
  }
  return out;
}

namespace detail {

inline constexpr const char* kSheetStyle = R"(
:root { color-scheme: light dark; font: 15px system-ui, sans-serif }
body { margin: 24px }
h1 { font-size: 1.4em; overflow-wrap: anywhere }
h2 { font-size: 1em; margin: 24px 0 8px }
section { display: grid; grid-template-columns: repeat(auto-fill, 200px); gap: 16px }
figure { margin: 0 }
figure img, figure p { display: grid; place-content: center; width: 200px; height: 200px; margin: 0;
  object-fit: contain; background: #8882; border-radius: 4px }
figcaption { margin-top: 4px; font-size: 0.85em; overflow-wrap: anywhere }
small { display: block; opacity: 0.7 }
)";

inline std::string thumbnail(const vit::Path& file) {
  constexpr vit::Index kSide = 256;
  const auto shrunk = [&](vit::ImageSize size) {
    const vit::Index longest = std::max({size.height, size.width, kSide});
    return vit::ImageSize(vit::ceil_div(size.height * kSide, longest),
                          vit::ceil_div(size.width * kSide, longest));
  };
  try {
    const vit::Image image = vit::decode_reduced(vit::read_file(file, vit::kMostImageFileBytes),
                                                 shrunk, vit::PixelFormat::rgb, vit::text(file))
                                 .pixels;
    return vit::html::image(vit::resize(image, shrunk(image.size())), vit::utf8(file.filename()));
  } catch (const vit::Error& error) {  // its disk may not be mounted
    return vit::text("<p title=\"", vit::html::escape(error.what()), "\">cannot be read</p>");
  }
}

inline std::string figure(const Result& result) {
  const auto shown = [](const vit::Path& path) {
    return vit::html::escape(vit::printable(vit::utf8(path)));
  };
  const vit::Path file = vit::path_of(result.file);
  std::error_code unreadable;
  const auto bytes = static_cast<vit::Index>(file_size(file, unreadable));
  return vit::text("<figure><a href=\"", vit::html::file_url(file), "\">", thumbnail(file),
                   "</a><figcaption><b>", result.score ? vit::decimals(*result.score, 4) : "",
                   "</b> ", shown(file.filename()), "<small>",
                   unreadable ? "" : vit::with_commas(vit::ceil_div(bytes, 1000)) + " kB ", "in ",
                   shown(file.parent_path()), "</small></figcaption></figure>\n");
}

}  // namespace detail

/// A page that holds its own thumbnails, of the first thousand results.
inline void write_contact_sheet(const vit::Path& path, const std::string& title,
                                const std::vector<Section>& sections) {
  constexpr std::size_t kMostImages = 1000;
  std::vector<const Result*> all;
  for (const Section& section : sections) {
    for (const Result& result : section.results) all.push_back(&result);
  }
  std::vector<std::string> figures(std::min(all.size(), kMostImages));
  vit::parallel_each(std::ssize(figures),
                     [&](vit::Index i) { figures[i] = detail::figure(*all[i]); });

  const std::string heading = vit::html::escape(vit::printable(title));
  std::string page =
      vit::text(R"(<!DOCTYPE html><html lang="en"><meta charset="utf-8">)",
                R"(<meta name="viewport" content="width=device-width"><title>)", heading,
                "</title><style>", detail::kSheetStyle, "</style><h1>", heading, "</h1>\n");
  if (all.empty()) page += "<p>Nothing was found.</p>";
  if (all.size() > figures.size())
    page += vit::text("<p>The first ", figures.size(), " of ", all.size(), " images.</p>");
  auto next = figures.begin();
  for (const Section& section : sections) {
    if (next == figures.end()) break;
    page += "<h2>" + vit::html::escape(section.heading) + "</h2><section>\n";
    for (std::size_t i = 0; i < section.results.size() && next != figures.end(); ++i)
      page += *next++;
    page += "</section>\n";
  }
  vit::write_file(path, page + "</html>\n");
}

}  // namespace examples
