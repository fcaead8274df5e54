// The report's two SVG pictures. Each is empty when there is nothing to draw.
#pragma once

#include "launcher/model/inventory.hpp"

namespace gpulaunch {

// Safe between tags and inside a quoted attribute.
std::string escape_html(std::string_view words);

std::string topology_picture(const Inventory& inventory);

struct MeasuredLink {
  std::size_t from = 0;
  std::size_t to = 0;
  double bits_per_second = 0;  // 0: it failed
};
// With each host's best rate as a bar beside its row.
std::string heat_map(const Strings& hosts, const std::vector<MeasuredLink>& links);

}  // namespace gpulaunch
