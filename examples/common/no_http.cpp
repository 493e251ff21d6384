// Takes the place of http.cpp where libcurl or OpenSSL is missing.

#include "http.hpp"

namespace examples {

Response http_get(const Request& request, vit::AtomicFile& /*file*/) {
  vit::fail("cannot download ", request.url,
            ": this program was built without libcurl and OpenSSL");
}

std::string sha256(std::string_view /*bytes*/) {
  vit::fail("downloads need a build with libcurl and OpenSSL");
}

}  // namespace examples
