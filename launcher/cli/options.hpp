// Every flag, in one table. The parser, the variables, the TOML keys, the help and the completion all come from it.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "launcher/base/text.hpp"

namespace gpulaunch {

enum class OptionGroup { job, checks, entrypoint, output, torchrun_only, general };

struct Option {
  enum class Kind {
    ours,
    torchrun,           // may be shortened, and has a PET_ variable
    torchrun_no_pet,    // may be shortened
    command_line_only,  // no variable and no TOML key
  };

  std::string_view name;
  Kind kind = Kind::ours;
  OptionGroup group = OptionGroup::general;
  std::string_view value_name;  // empty for a switch
  std::string_view help;
  char letter = 0;

  [[nodiscard]] bool is_switch() const { return value_name.empty(); }
  [[nodiscard]] bool is_torchrun() const { return kind == Kind::torchrun || kind == Kind::torchrun_no_pet; }
  [[nodiscard]] std::string flag() const { return text("--{}", name); }
  // PREFIX and the name in upper case, with underscores.
  [[nodiscard]] std::string variable(std::string_view prefix) const;
};

std::span<const Option> all_options();
// Takes hyphens or underscores. Null when unknown.
const Option* find_option(std::string_view name);

enum class Source { file, pet_variable, variable, flag };

// A value as the user wrote it, and where.
struct Given {
  std::string value;
  std::string place;
  Source source = Source::flag;
};

using GivenOptions = std::map<std::string, Given, std::less<>>;

// Keeps the stronger source; of two equal ones, the later. The ids of --ignore add up instead.
void give(GivenOptions& given_options, const Option& option, Given given);

}  // namespace gpulaunch
