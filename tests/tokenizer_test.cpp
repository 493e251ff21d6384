#include <map>
#include <sstream>
#include <thread>

#include <vit/text/tokenizer.hpp>

#include "support/support.hpp"

namespace vit::test {
namespace {

using Ids = std::vector<int>;
using Names = std::vector<std::string>;

constexpr Index kMaxTokens = 40;  // as in make_tokenizer_fixtures.py

/// A fixture's files, to be changed in memory.
struct Folder {
  explicit Folder(const std::string& name) {
#ifdef VIT_WITHOUT_TOKENIZERS
    SKIP("this build has no SentencePiece or no utf8proc");
#endif
    for (const auto& file : std::filesystem::directory_iterator(fixture_path("tokenizers/" + name)))
      files[utf8(file.path().filename())] = file_content(file);
  }

  Folder& without(const std::string& name) {
    REQUIRE(files.erase(name) == 1);
    return *this;
  }

  Folder& with(const std::string& name, const std::string& content) {
    files[name] = content;
    return *this;
  }

  Folder& replace(const std::string& name, const std::string& from, const std::string& to) {
    const std::size_t at = files.at(name).find(from);
    REQUIRE(at != std::string::npos);
    files[name].replace(at, from.size(), to);
    return *this;
  }

  Folder& configure(const std::string& from, const std::string& to) {
    return replace("tokenizer_config.json", from, to);
  }

  Tokenizer load() const {
    const FilesInMemory views(files.begin(), files.end());
    return Tokenizer(ModelFiles(views));
  }

  std::map<std::string, std::string> files;
};

/// A line has the ids, a tab, and the text with %XX for some bytes.
void check_ids(const Folder& folder, const std::string& expected = "expected.txt") {
  const Tokenizer tokenizer = folder.load();
  std::istringstream lines(folder.files.at(expected));
  int count = 0;
  for (std::string ids, line; std::getline(std::getline(lines, ids, '\t'), line); ++count) {
    CAPTURE(line);
    for (std::size_t at = 0; (at = line.find('%', at)) != std::string::npos; ++at)
      line.replace(at, 3, 1, static_cast<char>(std::stoi(line.substr(at + 1, 2), nullptr, 16)));
    CHECK(join(tokenizer.encode(line, kMaxTokens), " ") == ids);
  }
  CHECK(count > 30);
}

std::string filling(const std::string& part, std::size_t bytes) {
  std::string whole;
  while (whole.size() < bytes) whole += part;
  return whole;
}

}  // namespace

#ifdef VIT_WITHOUT_TOKENIZERS
TEST_CASE("a build without the tokenizers' libraries says what to install") {
  CHECK_FAILS(Tokenizer(ModelFiles(fixture_path("tokenizers/clip"))), "libsentencepiece-dev");
}
#endif

TEST_CASE("tokenizers give transformers' ids") {
  check_ids(Folder("clip"));
  check_ids(Folder("siglip"));
  check_ids(Folder("gemma"));
  check_ids(Folder("gemma").configure("GemmaTokenizer", "Siglip2Tokenizer"), "expected_lower.txt");

  const Tokenizer clip = Folder("clip").load();
  CHECK(clip.pad_id() == clip.encode("", 77).back());
  CHECK(Folder("siglip").load().pad_id() == 1);
  CHECK(Folder("gemma").load().pad_id() == 0);
}

TEST_CASE("CLIP's tokenizer loads from each form of its files") {
  check_ids(Folder("clip").without("vocab.json").without("merges.txt"));
  check_ids(Folder("clip").without("tokenizer.json").replace("merges.txt", "e</w>\n", "e</w>\r\n"));
  check_ids(Folder("clip").configure("CLIPTokenizer", "CLIPTokenizerFast"));
  check_ids(Folder("clip")
                .without("tokenizer_config.json")
                .with("config.json", R"({"model_type": "clip"})"));
}

TEST_CASE("a tokenizer follows its folder's settings") {
  const Tokenizer with_bos =
      Folder("gemma").configure(R"("add_bos_token":false)", R"("add_bos_token":true)").load();
  CHECK(with_bos.encode("<mask><mask>", 3) == Ids{2, 4, 1});

  const Tokenizer cased =
      Folder("siglip").configure(R"("do_lower_case": true)", R"("do_lower_case": false)").load();
  CHECK(cased.encode("CAT", 9) != cased.encode("cat", 9));

  const Tokenizer padded =
      Folder("clip").with("special_tokens_map.json", R"({"pad_token": "a</w>"})").load();
  CHECK(padded.pad_id() == padded.encode("a", 9)[1]);
}

TEST_CASE("a tokenizer refuses bad text and truncates huge text") {
  const std::string name = GENERATE("clip", "siglip", "gemma");
  const Tokenizer tokenizer = Folder(name).load();
  for (const std::string bytes : {"\xff", "\xc3", "\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"})
    CHECK_FAILS(tokenizer.encode("cat" + bytes, 9), "not valid UTF-8 at byte 3");
  CHECK_FAILS(tokenizer.encode("cat", 1), "max_tokens must be at least");

  for (const std::string part : {"the cat ", "猫の写真"}) {
    CHECK(tokenizer.encode(filling(part, 1 << 20), 20) == tokenizer.encode(filling(part, 600), 20));
  }
  CHECK(tokenizer.encode(filling("a", 1 << 20), 20).size() == 20);
  const std::string longest = filling("cat ", Tokenizer::kMostTextBytes);
  CHECK(tokenizer.encode(longest, 1 << 20).size() > longest.size() / 4);
  CHECK_FAILS(tokenizer.encode(longest + "s", 1 << 20), "the first 32768, which is the limit");
}

TEST_CASE("threads share a tokenizer") {
  const std::string name = GENERATE("clip", "siglip", "gemma");
  const Tokenizer tokenizer = Folder(name).load();
  const std::string sentence = filling("A photo of the café. ", 2000);
  std::vector<Ids> results(4);
  std::vector<std::thread> threads;
  threads.reserve(results.size());
  for (Ids& ids : results)
    threads.emplace_back([&, to = &ids] { *to = tokenizer.encode(sentence, 500); });
  for (std::thread& thread : threads) thread.join();
  for (const Ids& ids : results) CHECK(ids == tokenizer.encode(sentence, 500));
}

TEST_CASE("an unsupported or damaged tokenizer is refused by name") {
  const Folder clip("clip"), siglip("siglip"), gemma("gemma");
  const Folder old_clip = Folder(clip).without("tokenizer.json");
  const auto refuses = [](const Folder& folder, const std::string& cause) {
    CHECK_FAILS(folder.load(), cause);
  };
  refuses(Folder(clip).configure("CLIPTokenizer", "BertTokenizer"), "\"BertTokenizer\" is not");
  refuses(Folder(clip).without("tokenizer_config.json"), "no tokenizer_config.json");
  refuses(Folder(clip).configure("{", R"({"truncation_side": "left",)"), "truncation_side");
  refuses(Folder(clip).replace("tokenizer.json", R"("single_word":false)", R"("single_word":true)"),
          "single_word");
  refuses(Folder(old_clip).without("merges.txt"), "vocab.json and merges.txt");
  refuses(Folder(old_clip).with("merges.txt", "cat\n"), "\"cat\" is not two tokens");
  refuses(Folder(old_clip).with("merges.txt", "a zebra\n"), "lacks the token \"zebra\"");
  refuses(Folder(old_clip).with("vocab.json", R"({"a": -1})"), "must be a token's id");
  refuses(Folder(old_clip).with("added_tokens.json", R"({"<new>": 500})"), "save it again");

  refuses(Folder(siglip).without("spiece.model"), "has no spiece.model");
  refuses(Folder(siglip).with("spiece.model", ""), "is not a SentencePiece model");
  refuses(Folder(siglip).with("spiece.model", siglip.files.at("spiece.model").substr(0, 1000)),
          "is damaged");
  refuses(Folder(siglip).configure(R"("pad_token": "</s>")", R"("pad_token": "<none>")"),
          "lacks the token \"<none>\"");

  refuses(Folder(gemma).without("tokenizer.model"), "copy tokenizer.model");
  refuses(Folder(gemma).configure(R"("add_eos_token":true,)", ""), "and tokenizer_config.json");
  refuses(Folder(gemma).configure("right", "left"), "padding_side");
  refuses(Folder(gemma).configure(R"("padding_side":"right",)", ""), "padding_side");
}

TEST_CASE("only the files that a tokenizer reads are fetched") {
  const auto check_fetches = [](const std::string& name, const std::string& vocabulary) {
    const Folder folder(name);
    Names fetched;
    fetch_tokenizer_files([&](const std::string& file) -> std::optional<Path> {
      if (!folder.files.contains(file)) return std::nullopt;
      fetched.push_back(file);
      return fixture_path("tokenizers/" + name) / file;
    });
    CHECK(fetched == Names{"tokenizer_config.json", vocabulary});
  };
  check_fetches("clip", "tokenizer.json");
  check_fetches("siglip", "spiece.model");
  check_fetches("gemma", "tokenizer.model");
}

}  // namespace vit::test
