/// What the example programs share: errors, and the flags that say where to compute.
#pragma once

#include <exception>
#include <iostream>
#include <string>

#include <CLI/CLI.hpp>

#include <vit/vit.hpp>

#include "ranks.hpp"

namespace examples {

/// Runs a program's body. Any failure becomes one line on standard error and a non-zero status.
/// The body gets its arguments in UTF-8.
inline int run_program(const char* name, const char* description, int argc, char** argv,
                       int (*body)(CLI::App&, int, char**)) {
  const auto report = [&](const std::string& error) {
    std::cout.flush();
    std::cerr << vit::text(name, ": ", vit::printable(error), '\n');
  };
  try {
    CLI::App app(description, name);
#ifdef _WIN32
    argv = app.ensure_utf8(argv);
#endif
    try {
      const int status = body(app, argc, argv);
      vit::require(std::cout.flush().good(), "cannot write the output");
      leave_ranks(nullptr, report);
      return status;
    } catch (const CLI::Success& help) {
      return app.exit(help);
    }
  } catch (const std::exception& error) {
    leave_ranks(error.what(), report);
    return 1;
  }
}

inline CLI::Option* add_path(CLI::App& app, const std::string& name, vit::Path& path,
                             const std::string& description) {
  const auto set = [&path](const std::string& given) { path = vit::path_of(given); };
  return app.add_option_function<std::string>(name, set, description)->type_name("PATH");
}

/// An option whose values are the names of an enumeration's.
template <vit::NamedEnum T>
CLI::Option* add_choice(CLI::App& app, const std::string& name, T& value,
                        const std::string& description) {
  const auto names = names_of(value);
  return app
      .add_option_function<std::string>(
          name,
          [&value](const std::string& given) { value = vit::from_name<T>(given).value_or(value); },
          description)
      ->check(CLI::IsMember(std::vector<std::string>(names.begin(), names.end())));
}

/// `--image-size N`, or `HxW`.
inline CLI::Option* add_size_option(CLI::App& app, vit::ImageSize& size,
                                    const std::string& description) {
  const auto parse = [&size](const std::string& given) {
    std::istringstream in(given);
    char cross = 'x';
    in >> size.height;
    size.width = size.height;
    if (!in.eof()) in >> cross >> size.width;
    vit::require(!in.fail() && in.eof() && cross == 'x', "--image-size: ", given,
                 " is neither a number nor HEIGHTxWIDTH");
    size.checked("--image-size");
  };
  return app.add_option_function<std::string>("--image-size", parse, description)
      ->type_name("N|HxW");
}

inline CLI::Option* add_merging_option(CLI::App& app, double& share) {
  return app
      .add_option("--merge-tokens", share,
                  "Merge similar tokens to save this share of the work, such as 0.3; it changes "
                  "the outputs")
      ->type_name("SHARE");
}

struct DeviceFlags {
  int threads = 0;  ///< 0 for the library's default
  std::string device = "auto";
  std::string precision = "auto";

  void add_to(CLI::App& app) {
    CLI::App& group = *app.add_option_group("Device");
    group.add_option("--threads", threads, "Default: every core, or a rank's share of them")
        ->check(CLI::Range(1, vit::kMaxThreads));
    group.add_option("--device", device, "Default: auto")
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
    group
        .add_option("--precision", precision,
                    "Default: bf16 on a GPU that has it, else fp32, or int8 to run an int8 model")
        ->check(CLI::IsMember({"auto", "fp32", "bf16", "int8"}));
  }

  void set_threads() const {
    if (threads > 0) vit::set_num_threads(threads);
  }

  vit::DType precision_on(vit::Device chosen) const {
    using enum vit::DType;
    if (precision == "auto") return !chosen.is_host() && chosen.computes_in(bf16) ? bf16 : f32;
    return precision == "int8" ? i8 : precision == "bf16" ? bf16 : f32;
  }

  /// For inference: a model that is already placed, with its weights in that precision alone.
  /// `folder` is what `find_model` gave for `name`. Only the hub's files are mapped: nothing
  /// overwrites those.
  vit::VisionTransformer load(const std::string& name, const vit::Path& folder,
                              const vit::Path& base_model = {}) const {
    vit::LoadOptions options{.device = vit::Device::named(device),
                             .map_weights = folder != vit::path_of(name),
                             .base_model = base_model};
    if (precision != "auto" || !options.device.is_host())
      options.precision = precision_on(options.device);
    vit::VisionTransformer model = vit::VisionTransformer::load(folder, options);
    if (precision != "auto" || options.precision != vit::DType::bf16 ||
        model.problem_type() != vit::ProblemType::regression)
      return model;
    options.precision = vit::DType::f32;  // bf16 cannot tell 5000 from 5010
    return vit::VisionTransformer::load(folder, options);
  }

  /// The same for a model that must know how to preprocess image files.
  vit::VisionTransformer load_for_files(const std::string& name, const vit::Path& folder,
                                        const vit::Path& base_model = {}) const {
    vit::VisionTransformer model = load(name, folder, base_model);
    try {
      model.preprocessing();
    } catch (const vit::Error& error) {
      vit::fail(folder, ": ", error.what());
    }
    return model;
  }

  /// Puts the model on the chosen device, in the chosen precision.
  void place(vit::Layer& model) const {
    model.to(vit::Device::named(device));
    model.set_precision(precision_on(model.device()));
  }
};

}  // namespace examples
