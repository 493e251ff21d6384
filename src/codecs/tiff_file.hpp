/// A TIFF file in memory, open in libtiff at its first image. libtiff prints nothing.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <memory>

#include <tiffio.h>

#include "vit/image/codecs/chunks.hpp"
#include "vit/image/codecs/decoder.hpp"

namespace vit::detail {

class TiffFile {
 public:
  /// Of a decoded strip or tile, and of any block that libtiff allocates.
  static constexpr tmsize_t kMostBlockBytes = tmsize_t{1} << 30;

  explicit TiffFile(const EncodedImage& file) : file_(file) {
    const std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)> options(
        TIFFOpenOptionsAlloc(), TIFFOpenOptionsFree);
    TIFFOpenOptionsSetMaxSingleMemAlloc(options.get(), kMostBlockBytes);
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), on_error, this);
    TIFFOpenOptionsSetWarningHandlerExtR(options.get(), on_warning, this);
    tiff_.reset(TIFFClientOpenExt("TIFF", "r", this, read, read, seek, close, size, nullptr,
                                  nullptr, options.get()));
    if (tiff_ != nullptr && !lacks_data_) {  // any fault was in a tag that is not needed
      first_error_.clear();
      ran_dry_ = false;
    }
    check(tiff_ != nullptr);
  }

  TiffFile(const TiffFile&) = delete;
  TiffFile& operator=(const TiffFile&) = delete;

  TIFF* get() const { return tiff_.get(); }

  /// A tag's value, or its default, or else `otherwise`.
  template <class Value>
  Value field(std::uint32_t tag, Value otherwise = 0) const {
    TIFFGetFieldDefaulted(get(), tag, &otherwise);
    return otherwise;
  }

  /// A tag that has any number of values.
  template <class Value, class Count>
  std::span<const Value> list(std::uint32_t tag) const {
    Count count = 0;
    const Value* values = nullptr;
    TIFFGetField(get(), tag, &count, &values);
    return {values, count};
  }

  /// Also throws if libtiff went on after a read past the end, or after an error.
  void check(bool succeeded) const {
    require(!ran_dry_, file_.source, " is cut short");
    require(!lacks_data_, file_.source, " is cut short or damaged");
    require(succeeded && first_error_.empty(), file_.source,
            " cannot be decoded: ", first_error_.empty() ? "it is damaged" : first_error_);
  }

 private:
  static TiffFile& self(void* handle) { return *static_cast<TiffFile*>(handle); }

  static tmsize_t read(thandle_t handle, void* to, tmsize_t wanted) {
    TiffFile& tiff = self(handle);
    const auto count = static_cast<tmsize_t>(
        Bytes{tiff.file_.bytes}.part(tiff.position_).copy(static_cast<char*>(to), wanted));
    tiff.position_ += count;
    tiff.ran_dry_ |= count < wanted;
    return count;
  }

  static toff_t seek(thandle_t handle, toff_t offset, int from) {
    toff_t& position = self(handle).position_;
    return position = offset + (from == SEEK_CUR ? position : from == SEEK_END ? size(handle) : 0);
  }

  static int close(thandle_t /*handle*/) { return 0; }
  static toff_t size(thandle_t handle) { return self(handle).file_.bytes.size(); }

  // 1 keeps a message from libtiff's global handlers, which print it.
  static int on_error(TIFF* /*tiff*/, void* handle, const char* /*module*/, const char* format,
                      va_list arguments) {
    if (self(handle).first_error_.empty()) self(handle).first_error_ = formatted(format, arguments);
    return 1;
  }

  /// After some warnings libtiff would go on with invented pixels or colours.
  static int on_warning(TIFF* /*tiff*/, void* handle, const char* /*module*/, const char* format,
                        va_list arguments) {
    const std::string message = formatted(format, arguments);
    for (const char* part : {"remature end of", "reading of \"ColorMap", "reading of \"YCbCr",
                             "reading of \"ReferenceBlackWhite", "reading of \"XMLPacket"})
      self(handle).lacks_data_ |= message.find(part) != std::string::npos;
    return 1;
  }

  static std::string formatted(const char* format, va_list arguments) {
    char message[200];
    std::vsnprintf(message, sizeof message, format, arguments);
    return message;
  }

  const EncodedImage& file_;
  toff_t position_ = 0;
  bool ran_dry_ = false;
  bool lacks_data_ = false;
  std::string first_error_;
  std::unique_ptr<TIFF, void (*)(TIFF*)> tiff_{nullptr, TIFFClose};
};

}  // namespace vit::detail
