/// Images that a table lists, with their classes, tags or numbers.
#pragma once

#include "vit/data/image_folder.hpp"
#include "vit/io/table.hpp"

#ifdef VIT_DEFINE_IO
#include "vit/data/task_inference.hpp"
#endif

namespace vit {

/// The first column is the file, relative to the table's `source`. The others are a class, tags or
/// numbers, and perhaps a `split`. With no `options.task`, it throws if the cells leave a doubt.
/// Unusable images, duplicates and the validation share are treated as in folders.
VIT_API ImageSet load_image_set(const Table& table, const ImageSetOptions& options = {});

/// The rows of the split val, or else test, or else all, as the result's `validation`. Beside a
/// split, `train` has the training rows, whose images are not decoded.
VIT_API ImageSet load_images_to_score(const Table& table, const ImageSetOptions& options = {});

#ifdef VIT_DEFINE_IO
namespace detail {

/// Joins what the cells say with the files that can be read.
class TableImages {
 public:
  TableImages(const LabelSheet& sheet, const ImageSetOptions& options) : sheet_(sheet) {
    const LabelCells cells(sheet);
    task = options.task ? *options.task : infer_task(cells);
    if (task == TaskKind::regression) {
      numbers_ = cells.numbers();
    } else {
      names_ = task == TaskKind::multi_label ? cells.tags() : cells.classes();
    }
    if (task == TaskKind::regression || (task == TaskKind::multi_label && cells.are_flags())) {
      for (const LabelSheet::Column& column : sheet.columns) column_names_.push_back(column.name);
    }
    merge_repeated_rows();
  }

  LabelledImages read(Split split, const ImageSetOptions& options, Skipped& skipped) const {
    std::vector<std::size_t> rows;
    std::ranges::copy_if(distinct_, std::back_inserter(rows),
                         [&](std::size_t i) { return sheet_.entries[i].split == split; });
    std::vector<Path> files;
    files.reserve(rows.size());
    for (const std::size_t i : rows) files.push_back(sheet_.path(sheet_.entries[i]));
    std::vector<ItemOrError> found = try_items(files, options);

    LabelledImages images;
    std::vector<std::size_t> usable;
    for (std::size_t k = 0; k < rows.size(); ++k) {
      const LabelSheet::Entry& entry = sheet_.entries[rows[k]];
      if (!found[k].error.empty()) {
        skipped.unreadable.push_back(sheet_.place(entry) + found[k].error);
        continue;
      }
      images.items.emplace_back(std::move(found[k].item)).name = entry.file;
      usable.push_back(rows[k]);
    }
    add_targets(images, usable);
    return images;
  }

  /// `read`, for a split that must have images.
  LabelledImages read_some(Split split, const ImageSetOptions& options, Skipped& skipped) const {
    LabelledImages images = read(split, options, skipped);
    if (images.size() > 0) return images;
    fail("no ", split == Split::train ? "" : "held-out ",
         "image can be read, with names relative to the table's folder: ",
         skipped.unreadable.back());
  }

  TaskKind task;

 private:
  static constexpr Index kMostTargets = 250'000'000;

  /// An image may have a row for each of its tags. Otherwise its rows must agree. The result is in
  /// the order of the paths, as in folders, so that sorting the table changes no run.
  void merge_repeated_rows() {
    std::map<std::pair<Path, Split>, std::size_t> first_rows;
    for (std::size_t i = 0; i < sheet_.entries.size(); ++i) {
      const LabelSheet::Entry& entry = sheet_.entries[i];
      const std::size_t first =
          first_rows.try_emplace({path_of(entry.file), entry.split}, i).first->second;
      if (first == i) continue;
      if (task == TaskKind::multi_label && column_names_.empty()) {
        names_[first].merge(names_[i]);
      } else if (names_.empty() ? numbers_[first] != numbers_[i] : names_[first] != names_[i]) {
        fail(sheet_.place(entry), in_quotes(entry.file), " has another label in row ",
             sheet_.entries[first].row->number,
             task == TaskKind::classification ? "; for a row a tag, give --task multi-label" : "");
      }
    }
    for (const auto& [file, row] : first_rows) distinct_.push_back(row);
  }

  void add_targets(LabelledImages& images, const std::vector<std::size_t>& rows) const {
    images.class_names = column_names_;
    if (task == TaskKind::regression) {
      for (std::size_t k = 0; k < rows.size(); ++k) images.items[k].target = numbers_[rows[k]];
      return;
    }
    std::map<std::string, Index> counts;
    for (const std::size_t row : rows) {
      for (const std::string& name : names_[row]) ++counts[name];
    }
    if (column_names_.empty()) {
      for (const auto& [name, count] : counts) images.class_names.push_back(name);
    }
    const std::size_t width = images.class_names.size();
    require(width > 0 || rows.empty(), sheet_.table.source,
            " has a split in which no image has a tag");
    require(
        task == TaskKind::classification || std::cmp_less_equal(rows.size() * width, kMostTargets),
        sheet_.table.source, " has ", width, " tags for ", rows.size(),
        " images; their product may be ", kMostTargets, " at most");
    std::map<std::string_view, std::int32_t> labels;
    for (const std::string& name : images.class_names)
      labels.emplace(name, static_cast<std::int32_t>(labels.size()));

    for (std::size_t k = 0; k < rows.size(); ++k) {
      LabelledImages::Item& item = images.items[k];
      const Names& names = names_[rows[k]];
      // Holding out a share of each rarest tag puts rare tags on both sides.
      const auto rarest = std::ranges::min_element(names, {}, [&](auto& n) { return counts[n]; });
      item.label = names.empty() ? 0 : labels[*rarest];
      if (task == TaskKind::classification) continue;
      item.target.resize(width);
      for (const std::string& name : names) item.target[labels[name]] = 1;
    }
  }

  const LabelSheet& sheet_;
  std::vector<std::string> column_names_;  // if each column is an output
  std::vector<Names> names_;               // by entry, as is the next
  std::vector<std::vector<float>> numbers_;
  std::vector<std::size_t> distinct_;
};

/// Their cells need not make sense: a test set often has no labels.
inline void leave_out_test_rows(LabelSheet& sheet, Skipped& skipped) {
  const auto count = std::erase_if(sheet.entries, [](auto& e) { return e.split == Split::test; });
  if (count > 0) skipped.folders.push_back(text("the split test (", count, " rows) is not used"));
}

}  // namespace detail

VIT_API ImageSet load_image_set(const Table& table, const ImageSetOptions& options) {
  using namespace detail;
  expect_validation_share(options.validation_share);
  ImageSet set{.validation_source = table.source};
  LabelSheet sheet(table, set.skipped);
  require(sheet.has(Split::train), table.source, " has no row whose split is train");
  leave_out_test_rows(sheet, set.skipped);
  const TableImages images(sheet, options);
  set.task = images.task;
  set.train = images.read_some(Split::train, options, set.skipped);
  const bool has_split = sheet.has(Split::validation);
  if (has_split) {
    set.validation = images.read_some(Split::validation, options, set.skipped)
                         .relabelled(set.train.class_names,
                                     text("those of the training rows of ", table.source));
  }
  separate_validation(set, options, has_split ? "the split val" : nullptr);
  return set;
}

VIT_API ImageSet load_images_to_score(const Table& table, const ImageSetOptions& options) {
  using namespace detail;
  ImageSet set{.validation_source = table.source};
  LabelSheet sheet(table, set.skipped);
  if (sheet.has(Split::validation)) leave_out_test_rows(sheet, set.skipped);
  const Split scored = sheet.has(Split::validation) ? Split::validation
                       : sheet.has(Split::test)     ? Split::test
                                                    : Split::train;
  const TableImages images(sheet, options);
  set.task = images.task;
  set.validation = images.read_some(scored, options, set.skipped);
  if (scored == Split::train) return set;

  set.validation_split = scored == Split::test ? "test" : "val";
  Skipped ignored;
  set.train = images.read(Split::train, {.verify = false, .format = options.format}, ignored);
  drop_duplicates(set, set.train.items);
  require(set.validation.size() > 0, "nothing is left to score: each held-out image of ",
          table.source, " is a duplicate of a training image");
  return set;
}

#endif

}  // namespace vit
