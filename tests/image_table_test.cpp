// Labels in CSV files.

#include <vit/io/csv.hpp>

#include "support/support.hpp"

namespace vit::test {
namespace {

using Catch::Matchers::ContainsSubstring;
constexpr TaskKind kClasses = TaskKind::classification;
constexpr TaskKind kTags = TaskKind::multi_label;
constexpr TaskKind kNumbers = TaskKind::regression;

/// A folder with the images a.png, b.png, c.png and in/d.png.
struct Sheets {
  Sheets() {
    if (!reads_csv()) SKIP("vit was built without libcsv");
    create_folder(folder / "in");
    for (const char* name : {"a.png", "b.png", "c.png", "in/d.png"}) add(name);
  }

  void add(const std::string& name) { write_file(folder / name, encode(noise({2, ++width}))); }
  static std::string encode(const Image& image) {
    const auto bytes = encode_png(image);
    return {bytes.begin(), bytes.end()};
  }

  Table table(std::string_view content) const { return parse_csv(content, folder / "labels.csv"); }

  static std::string shown(const LabelledImages& images) {
    std::string all = join(images.class_names, "|");
    for (const LabelledImages::Item& item : images.items)
      all += text(' ', item.name, '=',
                  item.target.empty() ? text(item.label) : join(item.target, ","));
    return all;
  }

  std::string read(std::string_view content, std::optional<TaskKind> task = {}) const {
    const ImageSet set = load_image_set(table(content), {.validation_share = 0, .task = task});
    return text(set.task, ' ', shown(set.train),
                set.validation.size() > 0 ? " / " + shown(set.validation) : "");
  }

  TemporaryFolder folder;
  Index width = 1;
};

TEST_CASE("a CSV file as spreadsheets save it gives what a clean one does") {
  const Sheets sheets;
  const std::string clean = "file,kg\na.png,1.5\nb.png,-2000\nin/d.png,1234.25\n";
  std::string little = "\xff\xfe";
  std::string big = "\xfe\xff";
  for (const char letter : clean) {
    little += {letter, '\0'};
    big += {'\0', letter};
  }
  for (const std::string& content : std::vector<std::string>{
           clean, little, big, "\xef\xbb\xbf" + clean,
           "file;kg\r\na.png;1,5\r\nb.png;-2.000\r\nin\\d.png;1.234,25",
           "sep=;\nfile;kg\na.png;1,5\nb.png;\u22122\u00a0000\nin/d.png;1234,25\n",
           "file\tkg\ra.png\t1,5\rb.png\t-2e3\r./in/d.png\t1234,25\r",
           "\"file\",\"kg\"\n\"a.png\",\"1.5\"\n b.png , \"-2,000\"\nin/d.png,\"1,234.25\"\n",
           "Mass\nby,me\n,f,,kg\n\n,in/d.png,,1234.25,\n,,\n,a.png,,1.5\n,b.png,,-2e3\n,Sum,,9",
           ",file,kg\n0,a.png,1.5\n1,b.png,-2000\n2,in/d.png,1234.25\n",
           "file,kg\na,3\na.png,1.5\nfile,kg\nb.png,-2000\nin/d.png,1234.25\na.png,1.50\n"}) {
    INFO(printable(content));
    CHECK(sheets.read(content) == "regression kg a.png=1.5 b.png=-2000 in/d.png=1234.25");
  }
  CHECK_FAILS(sheets.read("file,id,kg\na.png,3,0.5\nb.png,4,1.5"), "\"id\" has only whole numbers");
  CHECK(sheets.read("Title\na.png;1,5\nb.png;2,25") == "regression target 1 a.png=1.5 b.png=2.25");
}

TEST_CASE("a CSV file's classes, tags and splits are read in each of their forms") {
  const Sheets sheets;
  for (const char* content :
       {"file,tags\na.png,cat;dog\nb.png,cat\nc.png,\n", "a.png,\"dog, cat\"\nb.png,cat\nc.png\n",
        "file,tags\nc.png,\na.png,cat;dog\nb.png,cat\n", "c.png\na.png,cat;dog\nb.png,cat\n",
        "file,cat,dog\na.png,1,1\nb.png,1,0\nc.png,0,0\n",
        "file;cat;dog\na.png;x;X\nb.png;x\nc.png;;\n",
        "file,cat,dog\na.png,TRUE,TRUE\nb.png,TRUE,FALSE\nc.png,FALSE,FALSE\n"}) {
    INFO(content);
    CHECK(sheets.read(content) == "multi-label cat|dog a.png=1,1 b.png=1,0 c.png=0,0");
  }
  for (const char* content :
       {"a.png,cat dog\nb.png,cat", "a.png,cat\nb.png,cat\na.png,dog",
        "a.png,\"['cat', 'dog']\"\nb.png,['cat']", "a.png,dog,cat\nb.png,cat"}) {
    INFO(content);
    CHECK(sheets.read(content, kTags) == "multi-label cat|dog a.png=1,1 b.png=1,0");
  }
  const std::string split = "classification cat|hot dog a.png=1 b.png=0 / cat|hot dog c.png=1";
  CHECK(sheets.read(
            "f,SPLIT,y\na.png,Train,hot dog\nb.png,train,cat\nc.png,VAL,hot dog\nin/d.png,test,") ==
        split);
  CHECK(sheets.read("a.png,hot dog,train\nb.png,cat,train\nc.png,hot dog,valid") == split);
  CHECK(sheets.read("f,p,q\na.png,0,1\nb.png,1,0", kClasses) ==
        "classification p|q a.png=1 b.png=0");
  CHECK(sheets.read("a.png,7\nb.png,3", kClasses) == "classification 3|7 a.png=1 b.png=0");
  CHECK(sheets.read("a.png,7\nb.png,3", kNumbers) == "regression target 1 a.png=7 b.png=3");
  CHECK(sheets.read("f,y\na.png,1\nb.png,0", kTags) == "multi-label y a.png=1 b.png=0");
}

TEST_CASE("a CSV file that is ambiguous or broken is refused with its row and the cause") {
  const Sheets sheets;
  for (const auto& [content, cause] : std::vector<std::pair<std::string, std::string>>{
           {"f,y\na.png,3\nb.png,7", "row 2: \"3\" under \"y\" is whole"},
           {"f,y\na.png,0\nb.png,1", "one of two classes, a tag or a number"},
           {"f,p,q\na.png,0,1\nb.png,1,0", "each row marks one column"},
           {"f,y\r\n\r\na.png,5\r\nb.png,\"1,234\"",
            "row 4: \"1,234\" under \"y\" could be 1.234 or 1234"},
           {"f;y\na.png;1.234\nb.png;2", "could be 1.234 or 1234"},
           {"f,y\na.png,1.5\nb.png,n/a", "row 3: \"n/a\" under \"y\" is no number"},
           {"f,y\na.png,1.5\nb.png,", "row 3: the empty cell under \"y\" is not a number"},
           {"f,y\na.png,12 kg\nb.png,13 kg", "a number with a unit"},
           {"f,y\na.png,1,5\nb.png,2", "row 2: \"5\" is in column 3, which has no name"},
           {"f,y\na.png,cat\nb.png,#REF!", "row 3: \"#REF!\""},
           {"f,y\na.png,cat\nb.png,Cat", "another spelling of \"cat\""},
           {"f,y\na.png,cat;dog\nb.png,cat\nc.png,dog.", "row 4: \"dog.\" under \"y\" has another"},
           {"y,f\ncat,a.png", "row 2: no label follows \"a.png\""},
           {"f,y\na.png,cat dog\nb.png,cat", "one class or a list"},
           {"f,y\na.png,cat\nb.png,", "row 3: the empty cell under \"y\" must name a class"},
           {"f,y\na.png,cat\na.png,dog", "row 3: \"a.png\" has another label in row 2"},
           {"f,p,q\na.png,1,1\nb.png,0,", "row 3: the empty cell under \"q\" must be 0 or 1"},
           {"f,y,note\na.png,1.5,blurred", "remove its column"},
           {"f,y,y\na.png,1.5,2", "row 1: two columns are named"},
           {"y,f,z\ncat,a.png,1", "the file must be in the first column"},
           {"f,y,split\na.png,cat,train\nb.png,dog,tran", "row 3: the split is \"tran\""},
           {"f,y,split\na.png,cat,train\nb.png,dog,val", "\"dog\" is not among"},
           {"f,y\na.png,cat\nb.png,\"dog\nc.png,cat", "row 3: a quotation mark"},
           {"f,y\na.png,K\xe4se", "row 2: the text is not UTF-8"},
           {std::string("\xff\xfe\x00\xd8x\x00", 6), "not valid UTF-16"},
           {std::string("PK\3\4\0", 5), "not a CSV file"},
           {"f,y\nx.png,cat\ny.png,dog", "no image can be read"},
           {"", "has no row with an image"}}) {
    INFO(printable(content));
    CHECK_FAILS(sheets.read(content), cause);
  }
  CHECK_FAILS(sheets.read("f,tags,note\na.png,cat,blurred", kTags), "each must be one tag");
  CHECK_FAILS(sheets.table(std::string(kMostCsvCells + 1, ',')), "more than 20000000 cells");
}

TEST_CASE("a CSV file's images are checked and held out as a folder's are") {
  Sheets sheets;
  std::string content = "file,class\n";
  for (const char* label : {"red", "blue"}) {
    create_folder(sheets.folder / "set" / label);
    for (int i = 9; i >= 0; --i) {
      sheets.add(text("set/", label, '/', i, ".png"));
      content += text(label, '/', i, ".png,", label, '\n');
    }
  }
  write_file(sheets.folder / "set/red/3.png", "damaged");
  std::filesystem::remove(sheets.folder / "set/blue/4.png");
  const ImageSet listed = load_image_set(parse_csv(content, sheets.folder / "set/labels.csv"));
  const ImageSet found = load_image_set(sheets.folder / "set");
  CHECK(Sheets::shown(listed.train) == Sheets::shown(found.train));
  CHECK(Sheets::shown(listed.validation) == Sheets::shown(found.validation));
  CHECK_THAT(join(listed.skipped.unreadable),
             ContainsSubstring("row 8: ") && ContainsSubstring("row 17: "));

  std::filesystem::copy_file(sheets.folder / "a.png", sheets.folder / "copy.png");
  const Table table =
      sheets.table("f,y,split\na.png,.5,train\ncopy.png,.5,val\nb.png,2,val\nc.png,,test");
  for (const ImageSet& set : {load_image_set(table), load_images_to_score(table)}) {
    CHECK(Sheets::shown(set.validation) == "y b.png=2");
    CHECK(set.skipped.duplicates.size() == 1);
  }
}

TEST_CASE("a tag that two images have is on both sides of the split") {
  Sheets sheets;
  std::string content;
  for (int i = 0; i < 30; ++i) {
    sheets.add(text(i, ".png"));
    content += text(i, ".png,common", i < 6 ? text(";rare", i / 2) : "", '\n');
  }
  const ImageSet set = load_image_set(sheets.table(content));
  for (const std::size_t tag : {1, 2, 3})
    CHECK(std::ranges::count_if(set.validation.items,
                                [&](auto& i) { return i.target[tag] == 1; }) == 1);
}

}  // namespace
}  // namespace vit::test
