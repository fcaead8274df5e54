#include "launcher/base/environment.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

#include "launcher/base/files.hpp"
#include "launcher/base/ranges.hpp"

namespace gpulaunch {

Environment current_environment() {
  Environment env;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    if (const auto equals = assignment.find('='); equals != std::string_view::npos) {
      env.emplace(assignment.substr(0, equals), assignment.substr(equals + 1));
    }
  }
  return env;
}

Strings environment_entries(const Environment& env) {
  return collect(env, [](const auto& variable) { return variable.first + "=" + variable.second; });
}

std::optional<std::string> lookup(const Environment& env, const std::string& name) {
  const auto found = env.find(name);
  return found == env.end() ? std::nullopt : std::optional(found->second);
}

std::string value_of(const Environment& env, const std::string& name) { return lookup(env, name).value_or(""); }

bool is_variable_name(const std::string& name) {
  return !name.empty() && std::isdigit(static_cast<unsigned char>(name.front())) == 0 &&
         std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string machine_id() {
  auto boot = read_attribute("/proc/sys/kernel/random/boot_id");
  return boot.empty() ? host_name() : boot;
}

}  // namespace gpulaunch
