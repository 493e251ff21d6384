// Runs a Vision Transformer on images: labels, embeddings and attention maps.

#include <csignal>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include <vit/text.hpp>
#include <vit/vit.hpp>

#include "classify_output.hpp"
#include "common/hub.hpp"
#include "common/interrupt.hpp"
#include "common/labels.hpp"
#include "common/operands.hpp"
#include "common/problems.hpp"
#include "common/program.hpp"
#include "common/run_on_files.hpp"

namespace {

using vit::Index;
using vit::Path;
using vit::Tensor;

struct Flags {
  std::string model;
  std::vector<std::string> images;
  std::vector<std::string> labels;
  std::string prompt{vit::TextEncoder::kDefaultPrompt};
  Path save;
  Path npy_file;
  bool normalize = false;
  Path attention;
  vit::ImageSize size;
  double merge_share = 0;
  examples::AnswerFormat format;
  examples::DeviceFlags device;
};

Flags parse_flags(CLI::App& app, int argc, char** argv) {
  Flags flags;
  Path labels_file;
  app.add_option("--model", flags.model, "A model's folder, or its name on the Hugging Face hub")
      ->required();
  app.add_option("--top", flags.format.top, "How many classes to print; default: 5")
      ->check(CLI::Range(1, vit::ViTConfig::kLargestSize));
  app.add_flag("--json", flags.format.json, "Print a line of JSON for each image");
  app.add_flag("--logits", flags.format.logits, "Print the logits too");
  app.add_flag("--embed", flags.format.embedding, "Print the embedding too: what the head sees");
  examples::add_path(app, "--embed-out", flags.npy_file,
                     "NAME.npy gets each printed image's embedding, and NAME.files.txt its path");
  app.add_flag("--normalize", flags.normalize, "Scale the embeddings to a length of 1");
  examples::add_path(app, "--attention", flags.attention,
                     "A folder that gets heat maps of the attention");
  examples::add_size_option(app, flags.size, "Another input size than the model's own");
  examples::add_merging_option(app, flags.merge_share);

  CLI::App& zero_shot = *app.add_option_group("Zero-shot", "Your own classes, with CLIP or SigLIP");
  auto* file = examples::add_path(zero_shot, "--labels", labels_file, "A file with a label a line");
  // Not bound to a vector, for which CLI11 would split `[a,b]`.
  auto* label = zero_shot.add_option("--label")
                    ->description("One label; repeat it for each")
                    ->type_name("TEXT")
                    ->take_all()
                    ->excludes(file);
  auto* prompt = zero_shot.add_option("--template", flags.prompt,
                                      "The text for a label; default: " + flags.prompt);
  auto* save = examples::add_path(zero_shot, "--save", flags.save,
                                  "A folder that gets the classifier, as a model of its own");
  flags.device.add_to(app);
  flags.images = examples::parse_with_operands(app, argc, argv, "image files, or folders of them");

  flags.labels = file->count() > 0 ? examples::read_labels(labels_file)
                                   : examples::distinct_labels(label->results());
  vit::require(label->count() == 0 || !flags.labels.empty(), "--label is empty");
  for (const CLI::Option* option : {prompt, save}) {
    vit::require(option->count() == 0 || !flags.labels.empty(), option->get_name(),
                 " needs --labels or --label");
  }
  vit::require(flags.prompt.find("{}") != std::string::npos, "--template: ", flags.prompt,
               " has no {} for the label");
  vit::require(!flags.images.empty() || !flags.save.empty(), "images is required");
  vit::require(flags.npy_file.empty() || flags.npy_file.extension() == ".npy",
               "--embed-out: ", flags.npy_file, " does not end in .npy");
  vit::require(!flags.normalize || flags.format.embedding || !flags.npy_file.empty(),
               "--normalize needs --embed or --embed-out");
  for (const char* name : {vit::kConfigFile, vit::kWeightsFile}) {
    vit::require(flags.save.empty() || !exists(flags.save / name), "--save: ", flags.save,
                 " already holds a ", name, "; choose another folder");
  }
  return flags;
}

vit::VisionTransformer load_model(const Flags& flags, const examples::DeviceFlags& device) {
  const Path folder = examples::find_model(
      flags.model, flags.labels.empty() ? vit::fetch_model_files : vit::fetch_text_model_files);
  auto model = device.load_for_files(flags.model, folder, examples::find_base_model(folder));
  if (flags.size != 0) model.set_image_size(flags.size);
  if (!flags.labels.empty()) {
    vit::TextEncoder::load(folder, {.device = model.device(), .map_weights = true})
        .set_zero_shot_head(model, flags.labels, flags.prompt);
  }
  return model;
}

std::vector<Path> expand_folders(const std::vector<std::string>& arguments,
                                 examples::Problems& problems) {
  std::vector<Path> files;
  for (const std::string& argument : arguments) {
    try {
      const Path path = vit::path_of(argument);
      std::error_code ignored;
      vit::Skipped skipped;
      auto found = std::filesystem::is_directory(path, ignored) ? vit::find_images(path, skipped)
                                                                : std::vector{path};
      for (const std::string& problem : skipped.unreadable) problems.report(problem);
      if (found != std::vector{path}) std::erase_if(found, examples::AttentionWriter::is_a_map);
      vit::require(!found.empty(), "there are no images in ", path);
      files.insert(files.end(), found.begin(), found.end());
    } catch (const vit::Error& error) {
      problems.report(error.what());
    }
  }
  return files;
}

int classify_images(const vit::VisionTransformer& model, const Flags& flags) {
  std::optional<examples::InterruptFlag> interrupt;  // so that no half-written file stays
  std::optional<examples::EmbeddingWriter> embeddings;
  if (!flags.npy_file.empty()) {
    interrupt.emplace();
#ifdef SIGPIPE
    std::signal(SIGPIPE, SIG_IGN);  // a closed pipe is then a failed write
#endif
    embeddings.emplace(flags.npy_file);
  }
  examples::Problems problems("classify");
  const std::vector<Path> files = expand_folders(flags.images, problems);
  std::optional<examples::AttentionWriter> attention;
  if (!flags.attention.empty()) attention.emplace(flags.attention, model, files);

  const auto print = [&](const Path& file, examples::FileOutput& output) {
    if (!output.problem.empty()) return problems.report(output.problem);
    if (flags.normalize) examples::normalize(output.embedding);
    std::vector<float> scores;
    if (const Index classes = std::ssize(output.logits); classes > 0)
      scores = model.scores(Tensor::wrap(output.logits.data(), {1, classes})).to_vector();
    examples::Answer answer{file, output.embedding, output.logits, scores};
    try {
      if (attention) answer.maps = attention->write(file);
    } catch (const vit::Error& error) {
      problems.report(error.what());
    }
    std::cout << flags.format(answer, model);
    if (embeddings) embeddings->add(file, output.embedding);
  };
  const auto is_interrupted = [&] { return interrupt && interrupt->raised(); };
  examples::FileRunner runner(model, {.logits = !model.labels().empty(),
                                      .stop = interrupt ? &interrupt->raised() : nullptr});
  runner.run(files, [&](Index first, std::span<examples::FileOutput> outputs) {
    for (Index i = 0; i < std::ssize(outputs) && !is_interrupted(); ++i)
      print(files[first + i], outputs[i]);
    return std::cout.flush().good();
  });
  if (is_interrupted()) return examples::InterruptFlag::kExitStatus;
  if (embeddings && std::cout) embeddings->commit();
  return problems.exit_status();
}

int classify(CLI::App& app, int argc, char** argv) {
  const Flags flags = parse_flags(app, argc, argv);
  flags.device.set_threads();
  if (!flags.save.empty()) {  // with exact weights, whatever precision the images then get
    auto exact = load_model(flags, {.device = flags.device.device, .precision = "fp32"});
    exact.set_token_merging(flags.merge_share);  // only to refuse a bad share before any writing
    exact.set_token_merging(0);
    exact.save(flags.save);
    if (flags.images.empty()) return 0;
  }
  auto model = flags.save.empty() ? load_model(flags, flags.device)
                                  : flags.device.load(vit::utf8(flags.save), flags.save);
  const bool wants_features =
      flags.format.embedding || !flags.npy_file.empty() || !flags.attention.empty();
  vit::require(!model.labels().empty() || (wants_features && !flags.format.logits), flags.model,
               " has no head, so no classes and no logits; use --embed, give CLIP or SigLIP "
               "--labels, or train a head with image_train");
  model.set_token_merging(flags.merge_share);
  return classify_images(model, flags);
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program("classify", "Runs a Vision Transformer on images.", argc, argv,
                               classify);
}
