#pragma once

#include <string>

namespace gpulaunch {

std::string help_text();
// Throws UsageError for a shell that it does not know.
std::string completion_script(const std::string& shell);

}  // namespace gpulaunch
