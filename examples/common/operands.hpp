#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <CLI/CLI.hpp>

namespace examples {

/// Parses the flags, and returns the other arguments as they were typed. A positional option would
/// not: CLI11 reads `[2019]` as a list that holds `2019`.
inline std::vector<std::string> parse_with_operands(CLI::App& app, int argc, char** argv,
                                                    const std::string& description) {
  app.footer("The other arguments are " + description + '.');
  app.allow_extras()->parse(argc, argv);
  std::vector<std::string> operands = app.remaining();
  const auto end_of_flags = std::find(operands.begin(), operands.end(), "--");
  for (auto each = operands.begin(); each != end_of_flags; ++each) {
    if (each->starts_with('-')) throw CLI::ExtrasError(std::vector{*each});
  }
  if (end_of_flags != operands.end()) operands.erase(end_of_flags);
  return operands;
}

}  // namespace examples
