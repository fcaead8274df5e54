#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "launcher/base/files.hpp"

namespace gpulaunch::libraries {

// What a shared library tells the loader.
struct DynamicInfo {
  std::string soname;
  Strings needed;
  std::string rpath;
  std::string runpath;
};

// Both give nothing for a file that is not a whole shared library for this processor. The loader skips those too.
std::optional<DynamicInfo> parse_dynamic_info(std::string_view image);
std::optional<DynamicInfo> read_dynamic_info(const fs::path& path);
// Empty when the image has no such section.
std::string_view section_of(std::string_view image, std::string_view name);

}  // namespace gpulaunch::libraries
