#include "tokenizer_files.hpp"

#include <map>

#include "unicode.hpp"
#include "vit/io/json.hpp"
#include "vit/text/tokenizer.hpp"

namespace vit::tokenizers {
namespace {

constexpr const char* kConfigFile = "tokenizer_config.json";
constexpr std::uint64_t kMostVocabularyBytes = std::uint64_t{64} << 20;

using Open = FunctionRef<std::optional<InputFile>(const std::string&)>;

/// Opens the files that transformers would use, and reads only those that decide which they are.
class Folder {
 public:
  Folder(std::string name, Open open) : name_(std::move(name)), open_(open) {
    if (const auto file = open(kConfigFile)) config_.emplace(*file);
    class_name_ = find_class_name();
    if (class_name_.ends_with("Fast")) class_name_.resize(class_name_.size() - 4);

    if (class_name_ == "CLIPTokenizer") {
      kind_ = Kind::clip;
      require(add("tokenizer.json") || (add("vocab.json") && add("merges.txt")), name_,
              " has neither tokenizer.json nor vocab.json and merges.txt");
    } else if (class_name_ == "SiglipTokenizer") {
      kind_ = Kind::siglip;
      require(add("spiece.model"), name_, " has no spiece.model");
    } else if (class_name_ == "GemmaTokenizer" || class_name_ == "Siglip2Tokenizer") {
      kind_ = Kind::gemma;
      // transformers 5 saves all of this in tokenizer.json alone, at twice our limit for JSON.
      require(config().gives("add_bos_token") && config().gives("add_eos_token") &&
                  config().has("added_tokens_decoder") && add("tokenizer.model"),
              name_, ": vit does not read Gemma's tokenizer.json; copy tokenizer.model and ",
              kConfigFile, " from the published SigLIP 2 model");
    } else {
      fail(name_, ": the tokenizer ", to_text(class_name_), " is not supported; CLIPTokenizer, ",
           "SiglipTokenizer, Siglip2Tokenizer and GemmaTokenizer are");
    }
    if (config().has("added_tokens_decoder")) return;
    add("special_tokens_map.json");
    add("added_tokens.json");
  }

  Kind kind() const { return kind_; }
  const std::string& class_name() const { return class_name_; }
  JsonValue config() const { return config_ ? config_->root() : JsonValue(empty_, kConfigFile); }
  bool has(const std::string& name) const { return files_.contains(name); }
  const InputFile& operator[](const std::string& name) const { return files_.at(name); }

 private:
  bool add(const std::string& name) {
    if (auto file = open_(name)) files_.emplace(name, std::move(*file));
    return has(name);
  }

  /// Early folders leave it to the model's type.
  std::string find_class_name() const {
    if (config().gives("tokenizer_class")) return config()["tokenizer_class"].as<std::string>();
    const auto file = open_("config.json");
    require(file.has_value(), name_, " has no ", kConfigFile, " that gives a tokenizer_class");
    const JsonFile model(*file);
    const auto type = model.root().value_or<std::string>("model_type", "");
    require(type == "clip" || type == "siglip", name_, " has no ", kConfigFile,
            " that gives a tokenizer_class");
    return type == "clip" ? "CLIPTokenizer" : "SiglipTokenizer";
  }

  std::string name_;
  Open open_;
  Json empty_ = Json::object();
  std::optional<JsonFile> config_;
  std::string class_name_;
  Kind kind_ = Kind::clip;
  std::map<std::string, InputFile> files_;
};

int read_id(const JsonValue& value) {
  const int id = value.as<int>();
  value.expect(id >= 0, "a token's id");
  return id;
}

/// From a string, or an object with options.
AddedToken read_token(const JsonValue& token, Kind kind) {
  const JsonValue content = token.json().is_object() ? token["content"] : token;
  content.expect(!content.as<std::string>().empty(), "a token");
  if (token.json().is_string()) return {.content = content.as<std::string>()};
  token.expect_if_given("single_word", false);
  if (kind == Kind::gemma) {  // the others drop the spaces around a token in any case
    token.expect_if_given("lstrip", false);
    token.expect_if_given("rstrip", false);
  }
  return {.content = content.as<std::string>(),
          .normalized = token.value_or("normalized", !token.value_or("special", false))};
}

void read_settings(const Folder& folder, TokenizerFiles& to) {
  const JsonValue config = folder.config();
  config.expect_if_given("padding_side", "right");
  config.expect_if_given("truncation_side", "right");
  config.expect_if_given("split_special_tokens", false);
  config.expect_if_given("sp_model_kwargs", Json::object());
  if (to.kind == Kind::siglip) {
    config.expect_if_given("legacy", true);
    to.lowercase = config.value_or("do_lower_case", true);
    to.add_bos = false;
  } else if (to.kind == Kind::gemma) {
    require(config.gives("padding_side"), kConfigFile,
            ": \"padding_side\" must be \"right\", which is not this tokenizer's default");
    // The class decides: transformers ignores do_lower_case here.
    to.lowercase = folder.class_name() == "Siglip2Tokenizer";
    to.add_bos = config["add_bos_token"].as<bool>();
    to.add_eos = config["add_eos_token"].as<bool>();
  }
}

/// Those with an id. They come before the special tokens, whose options then do not count.
void read_added_tokens(const Folder& folder, const std::optional<JsonFile>& whole,
                       TokenizerFiles& to) {
  const auto add = [&](const JsonValue& token, const JsonValue& id) {
    to.added_tokens.push_back(read_token(token, to.kind));
    to.added_tokens.back().id = read_id(id);
  };
  if (folder.config().has("added_tokens_decoder")) {
    const JsonValue tokens = folder.config()["added_tokens_decoder"];
    const std::string source = text(kConfigFile, ": an id in added_tokens_decoder");
    for (const std::string& id : tokens.keys())
      add(tokens[id], JsonValue(parse_json(id, source), source));
  } else if (whole) {
    for (const JsonValue& token : whole->root()["added_tokens"].elements()) add(token, token["id"]);
  } else if (folder.has("added_tokens.json")) {
    const JsonFile file(folder["added_tokens.json"]);
    require(file.root().keys().empty(), folder["added_tokens.json"].path(),
            " is in an old format; load the tokenizer in transformers and save it again");
  }
}

void read_special_tokens(const Folder& folder, TokenizerFiles& to) {
  std::optional<JsonFile> map;
  if (folder.has("special_tokens_map.json")) map.emplace(folder["special_tokens_map.json"]);
  const auto source_of = [&](const char* key) {
    return map && map->root().gives(key) ? map->root() : folder.config();
  };
  const auto read = [&](const char* key, const char* clip, const char* siglip, const char* gemma) {
    AddedToken token{to.kind == Kind::clip ? clip : to.kind == Kind::siglip ? siglip : gemma};
    if (source_of(key).gives(key)) token = read_token(source_of(key)[key], to.kind);
    if (!token.content.empty()) to.added_tokens.push_back(token);
    return token.content;
  };
  to.bos = read("bos_token", "<|startoftext|>", "", "<bos>");
  to.eos = read("eos_token", "<|endoftext|>", "</s>", "<eos>");
  to.unk = read("unk_token", "<|endoftext|>", "<unk>", "<unk>");
  to.pad = read("pad_token", "<|endoftext|>", "</s>", "<pad>");
}

void read_vocabulary(const JsonValue& ids, TokenizerFiles& to) {
  for (const std::string& token : ids.keys()) to.vocabulary.emplace(token, read_id(ids[token]));
}

/// From "left right".
void add_merge(std::string_view line, TokenizerFiles& to) {
  const std::size_t space = line.find(' ');
  require(space != std::string_view::npos, to.source, ": the merge \"", unicode::truncate(line, 80),
          "\" is not two tokens");
  to.merges.emplace_back(line.substr(0, space), line.substr(space + 1));
}

void read_bpe(const JsonValue& model, TokenizerFiles& to) {
  read_vocabulary(model["vocab"], to);
  for (const JsonValue& merge : model["merges"].elements()) {
    if (merge.json().is_array()) {
      auto pair = merge.as_list<std::string>();
      merge.expect(pair.size() == 2, "two tokens");
      to.merges.emplace_back(std::move(pair[0]), std::move(pair[1]));
    } else {
      add_merge(merge.as<std::string>(), to);
    }
  }
}

void read_bpe(const InputFile& vocabulary, const InputFile& merges, TokenizerFiles& to) {
  const JsonFile ids(vocabulary);
  read_vocabulary(ids.root(), to);
  const std::string content = merges.read_all(kMostJsonBytes);
  unicode::require_utf8(content, to.source);
  std::istringstream lines(content);
  for (std::string line; std::getline(lines, line);) {
    if (line.ends_with('\r')) line.pop_back();
    if (!line.starts_with("#version")) add_merge(line, to);
  }
}

}  // namespace

TokenizerFiles read_tokenizer_files(const ModelFiles& files) {
  const auto open = [&](const std::string& name) {
    return files.has(name) ? std::optional(files.open(name)) : std::nullopt;
  };
  const Folder folder(text(files.folder()), open);
  TokenizerFiles read;
  read.kind = folder.kind();
  read_settings(folder, read);

  std::optional<JsonFile> whole;
  if (folder.has("tokenizer.json")) {
    read.source = text(folder["tokenizer.json"].path());
    read_bpe(whole.emplace(folder["tokenizer.json"]).root()["model"], read);
  } else if (read.kind == Kind::clip) {
    read.source = text(folder["vocab.json"].path(), " and merges.txt");
    read_bpe(folder["vocab.json"], folder["merges.txt"], read);
  } else {
    const InputFile& model = folder[read.kind == Kind::siglip ? "spiece.model" : "tokenizer.model"];
    read.source = text(model.path());
    read.sentencepiece_model = model.read_all(kMostVocabularyBytes);
  }
  read_added_tokens(folder, whole, read);
  read_special_tokens(folder, read);
  return read;
}

}  // namespace vit::tokenizers

void vit::fetch_tokenizer_files(FunctionRef<std::optional<Path>(const std::string&)> fetch) {
  const auto open = [&](const std::string& name) {
    const std::optional<Path> path = fetch(name);
    return path ? std::optional(InputFile(*path)) : std::nullopt;
  };
  const tokenizers::Folder folder("the model", open);
}
