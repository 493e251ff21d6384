#include "http.hpp"

#include <array>
#include <exception>
#include <iomanip>
#include <memory>

#include <curl/curl.h>
#include <openssl/evp.h>

#include "interrupt.hpp"

namespace examples {
namespace {

class Sha256 {
 public:
  Sha256() { EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr); }
  void add(std::string_view bytes) { EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()); }

  std::string finish() {
    std::array<unsigned char, 32> digest{};
    EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr);
    std::string hex;
    for (const int byte : digest) hex += vit::text(std::hex, std::setfill('0'), std::setw(2), byte);
    return hex;
  }

 private:
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

/// What libcurl's callbacks share. They must not throw, so an error waits here.
struct Transfer {
  const Request& request;
  vit::AtomicFile& file;
  InterruptFlag interrupt{};
  Response response{};
  Sha256 hash{};
  std::uint64_t bytes = 0;
  std::exception_ptr error{};

  static std::size_t on_body(char* data, std::size_t /*always 1*/, std::size_t count,
                             Transfer* self) {
    try {
      self->bytes += count;
      vit::require(self->bytes <= self->request.most_bytes, "cannot download ", self->request.url,
                   ": it has more than ", self->request.most_bytes, " bytes");
      self->file.write(data, count);
      self->hash.add({data, count});
      return count;
    } catch (const vit::Error&) {
      self->error = std::current_exception();
      return 0;
    }
  }

  static std::size_t on_header(char* data, std::size_t /*always 1*/, std::size_t count,
                               Transfer* self) {
    std::istringstream line(std::string(data, count));
    std::string name;
    std::string value;
    if (std::getline(line, name, ':') >> value) {
      for (char& letter : name)
        letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
      self->response.headers.emplace(name, value);
    }
    return count;
  }

  static int on_progress(Transfer* self, curl_off_t total, curl_off_t done, curl_off_t /*up*/,
                         curl_off_t /*up*/) {
    if (self->request.on_progress) self->request.on_progress(done, total);
    return self->interrupt.raised() ? 1 : 0;
  }
};

}  // namespace

Response http_get(const Request& request, vit::AtomicFile& file) {
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  vit::require(curl != nullptr, "cannot start libcurl");
  Transfer transfer{request, file};
  std::array<char, CURL_ERROR_SIZE> reason{};
  const auto set = [&](CURLoption option, auto value) {
    curl_easy_setopt(curl.get(), option, value);
  };
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, 10L);
  set(CURLOPT_FAILONERROR, 1L);
  set(CURLOPT_CONNECTTIMEOUT, 30L);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, 300L);
  set(CURLOPT_ERRORBUFFER, reason.data());
  set(CURLOPT_WRITEFUNCTION, Transfer::on_body);
  set(CURLOPT_HEADERFUNCTION, Transfer::on_header);
  set(CURLOPT_XFERINFOFUNCTION, Transfer::on_progress);
  for (const CURLoption data : {CURLOPT_WRITEDATA, CURLOPT_HEADERDATA, CURLOPT_XFERINFODATA})
    set(data, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);
  if (!request.token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, request.token.c_str());
  }

  const CURLcode result = curl_easy_perform(curl.get());
  if (transfer.error) std::rethrow_exception(transfer.error);
  vit::require(!transfer.interrupt.raised(), "the download was interrupted");
  vit::require(result == CURLE_OK || result == CURLE_HTTP_RETURNED_ERROR, "cannot download ",
               request.url, ": ", reason.data());
  curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &transfer.response.status);
  if (result == CURLE_OK && transfer.response.status == 0)
    transfer.response.status = 200;  // file://
  transfer.response.sha256 = transfer.hash.finish();
  return transfer.response;
}

std::string sha256(std::string_view bytes) {
  Sha256 hash;
  hash.add(bytes);
  return hash.finish();
}

}  // namespace examples
