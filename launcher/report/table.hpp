#pragma once

#include "launcher/base/text.hpp"

namespace gpulaunch {

using Rows = std::vector<Strings>;

// In aligned columns. The first row is the heading. Nothing when there is no other.
std::string table_of(Rows rows);

}  // namespace gpulaunch
