#include "http.hpp"

#include <array>
#include <csignal>
#include <exception>
#include <iomanip>
#include <memory>
#include <vector>

#include <curl/curl.h>
#include <openssl/evp.h>

#include "strings.hpp"

namespace vit::hub {
namespace {

/// What libcurl's callbacks share.
struct Transfer {
  const Request& request;
  CURL* curl;
  Response response{};
  bool has_answer = false;  ///< a callback ended the transfer because the rest is of no use
  std::exception_ptr error{};

  /// Callbacks must not throw, so an error waits until libcurl returns.
  template <class Step>
  bool goes_on_after(const Step& step) {
    try {
      step();
    } catch (...) {
      error = std::current_exception();
    }
    return !error && !has_answer;
  }

  void read_status() {
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response.status);
    if (response.status == 0) response.status = 200;  // file://
  }

  void read_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      response = {};
    } else if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
      response.headers.emplace(lower_case(line.substr(0, colon)), trimmed(line.substr(colon + 1)));
    } else if (trimmed(line).empty()) {
      read_status();
      has_answer = response.status >= 400 ||
                   (response.is_redirect() && request.stops_at && request.stops_at(response));
    }
  }

  void read_body(std::string_view bytes) {
    read_status();
    has_answer = !request.on_body || (response.status != 200 && response.status != 206);
    if (!has_answer) request.on_body(response, bytes);
  }

  static std::size_t on_header(char* data, std::size_t /*always 1*/, std::size_t count,
                               Transfer* self) {
    return self->goes_on_after([&] { self->read_header({data, count}); }) ? count : 0;
  }

  static std::size_t on_body(char* data, std::size_t /*always 1*/, std::size_t count,
                             Transfer* self) {
    return self->goes_on_after([&] { self->read_body({data, count}); }) ? count : 0;
  }

  static int on_progress(Transfer* self, curl_off_t /*total*/, curl_off_t /*done*/,
                         curl_off_t /*up*/, curl_off_t /*up*/) {
    return !self->request.poll || self->goes_on_after(self->request.poll) ? 0 : 1;
  }
};

/// Under CURLOPT_NOSIGNAL, a write to a closed connection may raise SIGPIPE, which would end the
/// process. This discards it for one thread. Other systems have a socket option, which libcurl
/// sets.
class WithoutSigpipe {
#ifdef __linux__
 public:
  WithoutSigpipe() {
    sigemptyset(&sigpipe_);
    sigaddset(&sigpipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe_, &before_);
  }

  ~WithoutSigpipe() {
    if (sigismember(&before_, SIGPIPE) == 1) return;  // the caller collects its own
    const timespec no_wait{};
    sigtimedwait(&sigpipe_, nullptr, &no_wait);
    pthread_sigmask(SIG_UNBLOCK, &sigpipe_, nullptr);
  }

 private:
  sigset_t sigpipe_{};
  sigset_t before_{};
#endif
};

Response::Failure failure_of(CURLcode code) {
  switch (code) {
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT: return Response::Failure::unreachable;
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_GOT_NOTHING:
    case CURLE_PARTIAL_FILE:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM: return Response::Failure::dropped;
    default: return Response::Failure::permanent;
  }
}

}  // namespace

Response http_send(const Request& request) {
  // Once, because before libcurl 7.84 the implicit call is not thread-safe.
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  require(started == CURLE_OK, "cannot start libcurl");
  // Not CURLOPT_RANGE, which a file:// URL obeys without a 206 to say so.
  const std::string range = text("Range: bytes=", request.first_byte, '-');
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      request.first_byte > 0 ? curl_slist_append(nullptr, range.c_str()) : nullptr,
      curl_slist_free_all);
  std::array<char, CURL_ERROR_SIZE> reason{};
  [[maybe_unused]] const WithoutSigpipe guard;  // the clean-up also writes, to end TLS
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  require(curl != nullptr, "cannot start libcurl");
  Transfer transfer{request, curl.get()};
  const auto set = [&](CURLoption option, auto value) {
    curl_easy_setopt(curl.get(), option, value);
  };
  const auto timeout = static_cast<long>(request.timeout.count());
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_NOSIGNAL, 1L);  // else libcurl swaps the process's signal handlers
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, 10L);
  set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  set(CURLOPT_CONNECTTIMEOUT, timeout);
  if (request.on_body) {
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, timeout);
  } else {
    set(CURLOPT_NOBODY, 1L);
    set(CURLOPT_TIMEOUT, timeout);
  }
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
  Response& response = transfer.response;
  if (result == CURLE_OK) {
    transfer.read_status();
  } else if (!transfer.has_answer) {
    response.failure = failure_of(result);
    response.failure_reason = reason[0] != '\0' ? reason.data() : curl_easy_strerror(result);
  }
  if (response.headers.contains("retry-after")) {
    curl_off_t seconds = 0;  // libcurl reads a date too
    curl_easy_getinfo(curl.get(), CURLINFO_RETRY_AFTER, &seconds);
    response.retry_after = std::chrono::seconds(std::max<curl_off_t>(seconds, 0));
  }
  return response;
}

std::string sha256(const InputFile& file) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free);
  EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr);
  std::vector<char> piece(std::min<std::uint64_t>(file.size(), 1 << 20));
  for (std::uint64_t done = 0; done < file.size(); done += piece.size()) {
    const std::size_t count = std::min<std::uint64_t>(piece.size(), file.size() - done);
    file.read(piece.data(), done, count);
    EVP_DigestUpdate(context.get(), piece.data(), count);
  }
  std::array<unsigned char, 32> digest{};
  EVP_DigestFinal_ex(context.get(), digest.data(), nullptr);
  std::string hex;
  for (const int byte : digest) hex += text(std::hex, std::setfill('0'), std::setw(2), byte);
  return hex;
}

}  // namespace vit::hub
