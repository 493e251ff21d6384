#include "download.hpp"

#include <array>
#include <iomanip>
#include <iostream>
#include <memory>

#include <curl/curl.h>
#include <openssl/sha.h>

#include <vit/data/gzip_reader.hpp>

namespace examples {
namespace {

constexpr std::size_t kMostBytes = std::size_t{64} << 20;  // packed or not

/// The hashes are of the unpacked bytes, which do not depend on who gzipped them.
constexpr std::pair<const char*, const char*> kMnistFiles[] = {
    {"train-images-idx3-ubyte.gz",
     "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db"},
    {"train-labels-idx1-ubyte.gz",
     "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5"},
    {"t10k-images-idx3-ubyte.gz",
     "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7"},
    {"t10k-labels-idx1-ubyte.gz",
     "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2"}};

std::size_t append(char* bytes, std::size_t /*always 1*/, std::size_t count, void* to) {
  auto& body = *static_cast<std::string*>(to);
  if (body.size() + count > kMostBytes) return 0;
  body.append(bytes, count);
  return count;
}

std::string fetch(const std::string& url) {
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  vit::require(curl != nullptr, "cannot start libcurl");
  std::string body;
  std::array<char, CURL_ERROR_SIZE> reason{};
  curl_easy_setopt(curl.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(curl.get(), CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_CONNECTTIMEOUT, 30L);
  curl_easy_setopt(curl.get(), CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_LOW_SPEED_TIME, 60L);
  curl_easy_setopt(curl.get(), CURLOPT_ERRORBUFFER, reason.data());
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, append);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, &body);
  const CURLcode status = curl_easy_perform(curl.get());
  vit::require(status != CURLE_WRITE_ERROR, "cannot download ", url, ": it has more than ",
               kMostBytes, " bytes");
  vit::require(status == CURLE_OK, "cannot download ", url, ": ", reason.data());
  return body;
}

void expect_hash(const vit::Path& file, const std::string& source, const std::string& expected) {
  const std::vector<std::uint8_t> bytes = vit::GzipReader(file).read(kMostBytes);
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(bytes.data(), bytes.size(), digest.data());
  std::string found;
  for (const int byte : digest) found += vit::text(std::hex, std::setfill('0'), std::setw(2), byte);
  vit::require(found == expected, source, " is not MNIST's file: unpacked, its SHA-256 is ", found,
               ", not ", expected);
}

}  // namespace

void download_mnist(const std::string& base_url, const vit::Path& folder) {
  vit::create_folder(folder);
  for (const auto& [name, hash] : kMnistFiles) {
    const vit::Path target = folder / name;
    if (std::filesystem::exists(target)) {
      expect_hash(target, vit::text(target), hash);
      continue;
    }
    const std::string url = base_url + (base_url.ends_with('/') ? "" : "/") + name;
    std::cout << "downloading " << url << std::endl;
    const std::string body = fetch(url);
    vit::AtomicFile file(target);
    file.write(body);
    file.finish();
    expect_hash(file.partial_path(), url, hash);
    file.commit();
  }
}

}  // namespace examples
