/// Reading JSON with clear errors. Include it under VIT_DEFINE_* alone, so that users of
/// `vit::compiled` never compile the JSON library.
#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "vit/core/error.hpp"
#include "vit/core/named_enum.hpp"

namespace vit {

using Json = nlohmann::json;

/// The text of a value. Bytes that are not UTF-8 become U+FFFD.
inline std::string to_text(const Json& value, int indent = -1) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// A value in a document, which knows its place there for error messages.
class JsonValue {
 public:
  JsonValue(const Json& value, std::string source, std::string path = "")
      : value_(&value),
        place_(std::make_shared<Place>(Place{std::move(source), std::move(path)})) {}

  const Json& json() const { return *value_; }
  bool has(const std::string& key) const { return object().contains(key); }

  /// Python writes null for a setting that it leaves at its default.
  bool gives(const std::string& key) const { return has(key) && !value_->at(key).is_null(); }

  template <class T>
  T value_or(const std::string& key, T fallback) const {
    return gives(key) ? (*this)[key].template as<T>() : fallback;
  }

  /// Refuses a setting, by its name, unless it is absent or has the one value that is supported.
  void expect_if_given(const std::string& key, const Json& supported) const {
    if (gives(key))
      (*this)[key].expect(value_->at(key) == supported,
                          to_text(supported) + " for vit to run this model");
  }

  JsonValue operator[](const std::string& key) const {
    if (!has(key))
      fail(place_->source, ": ", to_text(in_place_of(key, *value_).place_->path), " is missing");
    return in_place_of(key, value_->at(key));
  }

  /// Another value, which errors will call by the name of this one's `key`.
  JsonValue in_place_of(const std::string& key, const Json& value) const {
    constexpr std::size_t kLongestShown = 200;  // so that a huge key is not copied to all below it
    const std::string path =
        place_->path + (place_->path.empty() ? "" : ".") + key.substr(0, kLongestShown);
    return {value, place_->source, path};
  }

  std::vector<std::string> keys() const {
    std::vector<std::string> found;
    for (const auto& item : object().items()) found.push_back(item.key());
    return found;
  }

  std::vector<JsonValue> elements() const {
    expect(value_->is_array(), "a list");
    std::vector<JsonValue> found(value_->size(), *this);
    for (std::size_t i = 0; i < found.size(); ++i) found[i].value_ = &(*value_)[i];
    return found;
  }

  /// A string, a flag or a number. 16.0 is a whole number too.
  template <class T>
  requires(!std::is_enum_v<T>) T as()
  const {
    if constexpr (std::is_same_v<T, std::string>) {
      expect(value_->is_string(), "a string");
    } else if constexpr (std::is_same_v<T, bool>) {
      expect(value_->is_boolean(), "true or false");
    } else if constexpr (std::floating_point<T>) {
      expect(value_->is_number(), "a number");
    } else {
      expect(value_->is_number(), "a whole number");
      const auto number = value_->get<double>();
      expect(number == std::floor(number), "a whole number");
      const double limit = std::min(0x1p53, static_cast<double>(std::numeric_limits<T>::max()));
      expect(number <= limit && number >= (std::is_signed_v<T> ? -limit : 0),
             "a number of a usable size");
    }
    return value_->get<T>();
  }

  /// An enumeration, by the names that `names_of` gives its values.
  template <class T>
  requires std::is_enum_v<T> T as()
  const {
    const std::optional<T> value = from_name<T>(as<std::string>());
    expect(value.has_value(), "one of " + join(names_of(T{})));
    return value.value_or(T{});
  }

  template <class T>
  std::vector<T> as_list() const {
    std::vector<T> list;
    for (const JsonValue& element : elements()) list.push_back(element.as<T>());
    return list;
  }

  /// Sets `field` if the key is there.
  template <class T>
  void read(const std::string& key, T& field) const {
    if (has(key)) field = (*this)[key].template as<T>();
  }

  /// Reads the fields that `T::for_each_field` lists, and refuses any other key.
  template <class T>
  void read_fields(T& object) const {
    std::vector<std::string> known;
    T::for_each_field(
        object, [&](const char* name, auto& field) { read(known.emplace_back(name), field); });
    expect_only(known);
  }

  /// Refuses any other key, so that a misspelt one is not silently ignored.
  void expect_only(const std::vector<std::string>& known) const {
    for (const std::string& key : keys()) {
      if (std::find(known.begin(), known.end(), key) != known.end()) continue;
      fail(place_->source, ": unknown key ", to_text((*this)[key].place_->path),
           "; the keys here are ", join(known));
    }
  }

  void expect(bool holds, std::string_view what) const {
    if (holds) return;
    fail(place_->source, ": ", place_->path.empty() ? "the document" : to_text(place_->path),
         " must be ", what, ", not ", to_text(*value_).substr(0, 80));
  }

 private:
  const Json& object() const {
    expect(value_->is_object(), "an object");
    return *value_;
  }

  struct Place {
    std::string source;
    std::string path;
  };

  const Json* value_;
  std::shared_ptr<const Place> place_;  // one for all the elements of a list
};

/// Lets the JSON library write an enumeration by its name.
template <NamedEnum T>
void to_json(Json& json, T value) {
  json = name_of(value);
}

}  // namespace vit
