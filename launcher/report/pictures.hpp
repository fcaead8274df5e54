// The doctor's two SVG pictures, and what they are drawn with. Each is empty when there is nothing to draw.
#pragma once

#include "launcher/model/inventory.hpp"

namespace gpulaunch {

// Safe between tags and inside a quoted attribute.
std::string escape_html(std::string_view words);

std::string caption(double x, double y, const char* anchor, const std::string& markup,
                    const std::string& attributes = "");
std::string block(double x, double y, double width, double height, const std::string& fill, const std::string& tip);

std::string topology_picture(const Inventory& inventory);

struct MeasuredLink {
  std::size_t from = 0;
  std::size_t to = 0;
  double bits_per_second = 0;  // 0: it failed
};
// With each host's best rate as a bar beside its row.
std::string heat_map(const Strings& hosts, const std::vector<MeasuredLink>& links);

}  // namespace gpulaunch
