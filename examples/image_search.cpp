// Searches folders of photos by text or by example, and finds duplicates.

#include <algorithm>
#include <iostream>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include <vit/text.hpp>
#include <vit/vit.hpp>

#include "common/hub.hpp"
#include "common/interrupt.hpp"
#include "common/operands.hpp"
#include "common/problems.hpp"
#include "common/program.hpp"
#include "common/run_on_files.hpp"
#include "search/changes.hpp"
#include "search/copies.hpp"
#include "search/index_writer.hpp"
#include "search/progress.hpp"
#include "search/results.hpp"
#include "search/search.hpp"

namespace {

using examples::ImageIndex;
using examples::Section;
using vit::Index;
using vit::Path;

struct Flags {
  std::string model;
  Path index;
  std::vector<Path> folders;
  std::optional<std::string> text;
  Path like;
  bool duplicates = false;
  examples::DuplicateRule rule;
  std::optional<Index> top;
  bool json = false;
  Path html;
  examples::DeviceFlags device;

  bool has_query() const { return text || !like.empty() || duplicates; }
};

Flags parse_flags(CLI::App& app, int argc, char** argv) {
  Flags flags;
  app.add_option("--model", flags.model, "A model's folder, or its name on the Hugging Face hub")
      ->required();
  examples::add_path(app, "--index", flags.index, "The index's folder")->required();
  auto* text = app.add_option("--text", flags.text, "Find images that this text describes");
  auto* like = examples::add_path(app, "--like", flags.like, "Find images like this one");
  auto* duplicates = app.add_flag("--duplicates", flags.duplicates, "Find groups of copies");
  duplicates->excludes(text->excludes(like), like);
  auto* threshold =
      app.add_option("--threshold", flags.rule.threshold,
                     "Group all images with this cosine or more, and not copies alone")
          ->needs(duplicates);
  app.add_option("--top", flags.top, "How many images, or groups, to print; default: 10, or all")
      ->check(CLI::Range(1, std::numeric_limits<int>::max()));
  app.add_flag("--json", flags.json, "Print a line of JSON for each image");
  examples::add_path(app, "--html", flags.html, "An .html file that gets a contact sheet");
  flags.device.add_to(app);
  const std::vector<std::string> folders = examples::parse_with_operands(
      app, argc, argv, "folders or images, to bring the index up to date with");
  flags.rule.same_layout = threshold->count() == 0;
  for (const std::string& folder : folders) flags.folders.push_back(vit::path_of(folder));

  vit::require(!flags.index.empty(), "--index: the path is empty");
  vit::require(like->count() == 0 || !flags.like.empty(), "--like: the path is empty");
  vit::require(text->count() == 0 || (flags.text && !flags.text->empty()), "--text is empty");
  vit::require(flags.has_query() || !folders.empty(),
               "name a folder to index, or a query: --text, --like or --duplicates");
  vit::require_between("--threshold", flags.rule.threshold, 0, 1);
  if (!flags.html.empty()) {
    vit::require(flags.has_query(), "--html needs a query: --text, --like or --duplicates");
    vit::require(flags.html.extension() == ".html" || flags.html.extension() == ".htm",
                 "--html: ", flags.html, " does not end in .html");
    const vit::AtomicFile can_be_written(flags.html);  // better known before hours of indexing
  }
  return flags;
}

class ImageSearch {
 public:
  explicit ImageSearch(const Flags& flags)
      : flags_(flags),
        model_folder_(examples::find_model(
            flags.model, flags.text ? vit::fetch_text_model_files : vit::fetch_model_files)),
        identity_(examples::ModelIdentity::of(flags.model, model_folder_)) {}

  int run() {
    // Whatever can be refused comes before the indexing.
    const bool has_index = open_index().width() > 0;
    vit::require(has_index || !flags_.folders.empty(), "there is no index in ", flags_.index,
                 "; name the folders to index");
    const std::vector<float> query = embed_query();
    if (!flags_.folders.empty() && !update_index()) return examples::InterruptFlag::kExitStatus;
    if (flags_.has_query()) answer(open_index(), query);
    return problems_.exit_status();
  }

 private:
  ImageIndex open_index() const { return {{flags_.index}, identity_}; }

  /// The image tower is loaded only if there is an image to embed.
  const vit::VisionTransformer& model() {
    if (!model_) model_ = flags_.device.load_for_files(flags_.model, model_folder_);
    return *model_;
  }

  std::vector<float> embed_query() {
    std::vector<float> query;
    if (flags_.text) {
      // For one text, converting the weights or moving them to a GPU would take longer than using
      // them.
      query =
          vit::TextEncoder::load(model_folder_, {.precision = vit::DType::f32, .map_weights = true})
              .embed({*flags_.text})
              .to_vector();
    } else if (!flags_.like.empty()) {
      query = model().embed(model().preprocess(flags_.like)).to_vector();
    }
    for (const float value : query)
      vit::require(std::isfinite(value), "the model's output for the query is not finite");
    examples::normalize(query);
    return query;
  }

  /// Returns false if it was interrupted.
  bool update_index() {
    examples::IndexWriter index({flags_.index}, identity_);
    auto [to_embed, to_drop, deleted] =
        examples::FolderScan(flags_.folders, problems_).changes_to(index.read());
    if (!to_embed.empty()) model();  // so that a run that is refused drops no row
    if (std::count(to_drop.begin(), to_drop.end(), true) > 0) index.drop(to_drop);
    const Index before = index.size();
    const bool finished = to_embed.empty() || embed_into(index, to_embed);
    std::cerr << vit::text(vit::with_commas(index.size() - before), " embedded, ",
                           vit::with_commas(deleted), " dropped, ", vit::with_commas(index.size()),
                           " in the index", finished ? "" : "; run again to go on", '\n');
    return finished;
  }

  bool embed_into(examples::IndexWriter& index, std::vector<examples::IndexedFile>& files) {
    std::vector<Path> paths;
    paths.reserve(files.size());
    for (const examples::IndexedFile& file : files) paths.push_back(vit::path_of(file.path));
    const vit::VisionTransformer& loaded = model();
    const examples::InterruptFlag interrupt;
    examples::Progress progress("embedding images");
    const auto take = [&](Index next, std::span<examples::FileOutput> outputs) {
      for (examples::FileOutput& output : outputs) {
        const examples::IndexedFile& file = files[next++];
        if (output.problem.empty()) {
          examples::normalize(output.embedding);
          index.add(file, output.embedding);
        } else {
          progress.clear();
          problems_.report(output.problem);
        }
      }
      index.commit_if_due();
      progress.show(next, std::ssize(files));
      return true;
    };
    const auto note_layout = [&](Index i, const vit::Tensor& input) {
      files[i].layout = examples::Layout::of(input);
    };
    examples::FileRunner(loaded, {.stop = &interrupt.raised(), .on_input = note_layout})
        .run(paths, take);
    index.commit();
    return !interrupt.raised();
  }

  void answer(const ImageIndex& index, const std::vector<float>& query) const {
    std::vector<Section> sections =
        flags_.duplicates ? duplicates(index) : std::vector{matches(index, query)};
    for (const Section& section : sections)
      std::cout << (flags_.json ? as_json(section) : as_text(section));
    std::cout.flush();
    if (sections.empty()) std::cerr << "no duplicates\n";
    if (!flags_.duplicates) mention_missing_files(sections.front().results);
    if (flags_.html.empty()) return;

    std::string title = flags_.text.value_or("Duplicates");
    if (!flags_.rule.same_layout) title += vit::text(" at a cosine of ", flags_.rule.threshold);
    if (!flags_.like.empty()) {
      title = "Images like " + vit::utf8(flags_.like.filename());
      sections.insert(sections.begin(), {"The example", {{vit::utf8(absolute(flags_.like))}}});
    }
    write_contact_sheet(flags_.html, title, sections);
  }

  static void mention_missing_files(const std::vector<examples::Result>& results) {
    const Index missing = std::count_if(results.begin(), results.end(), [](const auto& result) {
      return examples::is_missing(result.file);
    });
    if (missing == 0) return;
    std::cerr << vit::text("missing files: ", vit::with_commas(missing), " of these ",
                           vit::with_commas(std::ssize(results)), " results\n");
  }

  Section matches(const ImageIndex& index, const std::vector<float>& query) const {
    Section section{vit::text("The nearest of ", vit::with_commas(index.size()), ", by cosine")};
    for (const auto [row, score] : nearest(index, query, flags_.top.value_or(10)))
      section.results.push_back({index.file(row).path, score, row});
    return section;
  }

  std::vector<Section> duplicates(const ImageIndex& index) const {
    examples::Progress progress("comparing blocks");
    const auto show = [&](Index done, Index total) { progress.show(done, total); };
    const auto [groups, missing] = find_copies(index, flags_.rule, show);
    progress.clear();
    if (missing > 0)
      std::cerr << vit::text("missing files: ", vit::with_commas(missing), " left out\n");
    std::vector<Section> sections;
    for (const auto& group : groups) {
      const Index number = std::ssize(sections) + 1;
      if (number > flags_.top.value_or(number)) break;
      Section section{.heading = vit::text("Group ", number), .group = number};
      for (const auto& [row, other] : group) {
        section.results.push_back(
            {index.file(row).path, other.score, row, index.file(other.row).path});
      }
      sections.push_back(std::move(section));
    }
    return sections;
  }

  const Flags& flags_;
  Path model_folder_;
  examples::ModelIdentity identity_;
  std::optional<vit::VisionTransformer> model_;
  examples::Problems problems_{"image_search"};
};

int image_search(CLI::App& app, int argc, char** argv) {
  const Flags flags = parse_flags(app, argc, argv);
  flags.device.set_threads();
  return ImageSearch(flags).run();
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      "image_search", "Searches folders of photos by text or by example, and finds duplicates.",
      argc, argv, image_search);
}
