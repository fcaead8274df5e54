// toml++, which is slow to compile, so few files include this. Everything here throws UsageError.
#pragma once

#define TOML_HEADER_ONLY 1
#include <toml++/toml.h>

#include "launcher/base/files.hpp"

namespace gpulaunch {

// `what` names the file's role in an error.
std::string read_toml_file(const fs::path& path, std::string_view what);
toml::table parse_toml(std::string_view source, const fs::path& path);
// file:line:column
std::string place_of(const toml::source_region& where);
[[noreturn]] void fail_at(const toml::source_region& where, const std::string& problem);

}  // namespace gpulaunch
