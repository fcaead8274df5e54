#pragma once

#include <map>
#include <optional>
#include <string>

#include "launcher/base/text.hpp"

namespace gpulaunch {

using Environment = std::map<std::string, std::string>;

Environment current_environment();
// NAME=value entries, as exec takes them.
Strings environment_entries(const Environment& env);
std::optional<std::string> lookup(const Environment& env, const std::string& name);
// Empty when unset.
std::string value_of(const Environment& env, const std::string& name);
bool is_variable_name(const std::string& name);
std::string host_name();
// Equal for all containers and namespaces on one running kernel.
std::string machine_id();

}  // namespace gpulaunch
