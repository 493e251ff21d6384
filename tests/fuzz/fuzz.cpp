// libFuzzer's targets for the parsers that the project wrote; VIT_FUZZ names one. Whatever the
// bytes, the only way out is a result or a vit::Error.

#include <cstdlib>
#include <fstream>

#include <vit/data/idx.hpp>
#include <vit/image/codecs/checks.hpp>
#include <vit/image/codecs/exif.hpp>
#include <vit/io/csv.hpp>
#include <vit/io/npy.hpp>
#include <vit/text/tokenizer.hpp>
#include <vit/vit.hpp>

#include "../../examples/common/labels.hpp"
#include "../support/format_1_run.hpp"
#include "json_mutator.hpp"
#include "vit/train/head/embedding_store.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): the name is libFuzzer's
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace vit::fuzz {
namespace {

const Path kFixtures = VIT_SOURCE_DIR "/tests/fixtures";

void may_fail(FunctionRef<void()> work) {
  try {
    work();
  } catch (const Error&) {
    return;
  }
}

Path as_file(const Path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

std::string with_length(std::string_view header) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(header);
}

void idx(std::string_view bytes) { read_idx(as_file("input.idx", bytes)); }

void npy(std::string_view bytes) { NpyHeader::read(InputFile("input", bytes)).encode(); }

void labels(std::string_view bytes) { examples::read_labels(InputFile("input", bytes)); }

/// A whole file, or a header alone for 64 bytes of data.
void safetensors(std::string_view bytes) {
  may_fail([&] { SafetensorsFile(InputFile("input", bytes)).read_all(); });
  const std::string file = with_length(bytes) + std::string(64, 'x');
  SafetensorsFile(InputFile("input", file)).read_all();
}

/// In place of the file of a small model that its keys "model" and "file" name, or else as a
/// builder's document.
void configs(std::string_view bytes) {
  static const auto models = [] {
    std::map<Json, std::map<std::string, std::string>> all;
    const auto add = [&](const std::string& name, const Path& folder) {
      for (const auto& file : std::filesystem::directory_iterator(folder))
        all[name][utf8(file.path().filename())] = read_file(file, kMostJsonBytes);
    };
    for (const auto& folder : std::filesystem::directory_iterator(kFixtures / "models")) {
      if (folder.is_directory()) add(utf8(folder.path().filename()), folder);
    }
    add("format_1", kFixtures / "format_1/model");
    add("int8", kFixtures / "format_2/int8_model");
    return all;
  }();
  Json document = parse_json(bytes, "input");
  if (!document.is_object() || !document["file"].is_string() ||
      !models.contains(document["model"])) {
    text(TransformerBuilder::from_json(bytes).get_model_summary());
    return;
  }
  const auto& model = models.at(document["model"]);
  FilesInMemory files(model.begin(), model.end());
  files[document["file"].get<std::string>()] = bytes;
  const VisionTransformer loaded = VisionTransformer::from_memory(files);
  const Image image({9, 7});
  if (loaded.config().num_tokens() < 100) loaded.embed(loaded.preprocess(image.view()));
}

/// As the config of a PEFT adapter.
void adapter(std::string_view bytes) {
  static const std::string weights =
      read_file(kFixtures / "adapters/patterns" / kAdapterWeightsFile, 1 << 20);
  VisionTransformer::from_memory({{kAdapterConfigFile, bytes}, {kAdapterWeightsFile, weights}},
                                 {.base_model = kFixtures / "models/vit"});
}

/// As a text, as CLIP's merges, and in place of the JSON file that its keys "folder" and "file"
/// name.
void tokenizer(std::string_view bytes) {
  static const auto folders = [] {
    std::map<Json, std::map<std::string, std::string>> all;
    for (const auto& folder : std::filesystem::directory_iterator(kFixtures / "tokenizers")) {
      for (const auto& file : std::filesystem::directory_iterator(folder))
        all[utf8(folder.path().filename())][utf8(file.path().filename())] =
            read_file(file, kMostJsonBytes);
    }
    return all;
  }();
  const auto load = [&](const Json& model, const std::string& replaced) {
    FilesInMemory files(folders.at(model).begin(), folders.at(model).end());
    if (replaced != "tokenizer.json") files.erase("tokenizer.json");
    if (!replaced.empty()) files[replaced] = bytes;
    return Tokenizer(ModelFiles(files));
  };
  static const Tokenizer intact[] = {load("clip", ""), load("siglip", ""), load("gemma", "")};
  for (const Tokenizer& one : intact) may_fail([&] { one.encode(bytes, 64); });
  if (bytes.starts_with("#version")) load("clip", "merges.txt").encode(bytes, 64);
  Json document = parse_json(bytes, "input");
  if (!document.is_object()) return;
  const std::string file = document["file"].is_string() ? document["file"] : "";
  if (folders.contains(document["folder"]) && file.ends_with(".json"))
    load(document["folder"], file).encode("A cat's <b> </s> <|endoftext|>", 64);
}

/// All that is read of an image before its decoder gets it.
void exif(std::string_view bytes) {
  detail::exif::upright({Image({2, 3})}, detail::exif::orientation(bytes));
  detail::exif::orientation(bytes, bytes);
  detail::opaque_gif(bytes);
  may_fail([&] { decode_mask(bytes); });
  detail::expect_decodable(bytes, "input");
}

/// The unpacking of a TIFF's samples. The first bytes are the values of the tags, so that the image
/// stays small, and each strip or tile holds the rest.
void tiff(std::string_view bytes) {
  // Width, height, bits, compression, photometric, orientation, samples, rows a strip, planes, a
  // tile's width and height, extra samples, sample format. One whose value is 0 is left out.
  constexpr std::array kTags{256, 257, 258, 259, 262, 274, 277, 278, 284, 322, 323, 338, 339};
  constexpr int kChunks = 64;
  const detail::Bytes input{bytes};
  const std::string_view samples = input.part(kTags.size(), 0xffff);
  const auto words = [](std::initializer_list<std::uint64_t> values) {
    std::string packed;
    for (const std::uint64_t value : values)
      packed += {static_cast<char>(value), static_cast<char>(value >> 8)};
    return packed;
  };
  constexpr std::uint64_t kOffsets = 8;
  constexpr std::uint64_t kCounts = kOffsets + 2 * kChunks;
  constexpr std::uint64_t kSamples = kCounts + 2 * kChunks;
  // Type (16 bits), count and value, by tag. Any bytes will do for a palette.
  std::map<std::uint64_t, std::string> entries{
      {273, words({3, kChunks, 0, kOffsets, 0})},
      {279, words({3, kChunks, 0, kCounts, 0})},
      {320, words({3, 3U << (input.number(2, 1) & 7), 0, kOffsets, 0})}};
  for (std::size_t i = 0; i < kTags.size(); ++i) {
    if (input.number(i, 1) != 0) entries[kTags[i]] = words({3, 1, 0, input.number(i, 1), 0});
  }
  std::string file = "II" + words({42, kSamples + samples.size(), 0});
  for (int i = 0; i < 2 * kChunks; ++i) file += words({i < kChunks ? kSamples : samples.size()});
  file.append(samples).append(words({entries.size()}));
  for (const auto& [tag, entry] : entries) file += words({tag}) + entry;
  decode_image(file + words({0, 0}), PixelFormat::rgba);
}

/// As the labels of the fixtures' images, for each task and for none.
void csv(std::string_view bytes) {
  const Table table = parse_csv(bytes, kFixtures / "pictures/labels.csv");
  for (const std::string_view name : {"", "classification", "multi-label", "regression"}) {
    const ImageSetOptions options{.verify = false, .task = from_name<TaskKind>(name)};
    may_fail([&] { load_image_set(table, options); });
    may_fail([&] { load_images_to_score(table, options); });
  }
}

/// As the JSON of a checkpoint whose tensors are right, and the run then goes on.
void checkpoint(std::string_view bytes) {
  static const NamedTensors tensors =
      SafetensorsFile(kFixtures / "format_1/checkpoint.safetensors").read_all();
  std::filesystem::remove_all("run");
  create_folder("run");
  AtomicFile file("run/checkpoint.safetensors");
  write_safetensors(file, tensors, {{"vit.checkpoint", std::string(bytes)}});
  file.commit();
  may_fail([&] { read_saved_run("run"); });
  may_fail([&] {
    test::Format1Run run;
    HeadTrainer(run.model).fit(run.data, {.out = "run", .resume = true, .quiet = true});
  });
  may_fail([&] { detail::EmbeddingStore(4, 0, {}, as_file("embeddings", bytes)); });
  test::Format1Run().fit({.out = "run", .resume = true, .quiet = true});
}

}  // namespace
}  // namespace vit::fuzz

// NOLINTBEGIN(readability-identifier-naming): these names are libFuzzer's

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace vit::fuzz;
  static const std::map<std::string, void (*)(std::string_view)> targets{
      {"idx", idx},
      {"safetensors", safetensors},
      {"configs", configs},
      {"exif", exif},
      {"tiff", tiff},
      {"tokenizer", tokenizer},
      {"checkpoint", checkpoint},
      {"npy", npy},
      {"labels", labels},
      {"csv", csv},
      {"adapter", adapter}};
  static const auto target = (vit::set_num_threads(1), targets.at(std::getenv("VIT_FUZZ")));
  may_fail([&] { target({reinterpret_cast<const char*>(data), size}); });
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t most, unsigned seed) {
  vit::Random random(vit::RandomKey{seed});
  std::string changed;
  if (random.below(2) == 0) {
    vit::fuzz::may_fail([&] {
      vit::Json document = vit::parse_json({reinterpret_cast<const char*>(data), size}, "input");
      vit::fuzz::change_one_value(document, random);
      changed = vit::to_text(document);
    });
  }
  if (changed.empty() || changed.size() > most) return LLVMFuzzerMutate(data, size, most);
  return changed.copy(reinterpret_cast<char*>(data), most);
}

// NOLINTEND(readability-identifier-naming)
