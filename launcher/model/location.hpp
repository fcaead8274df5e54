// Where a node is in its cluster's network.
#pragma once

#include "launcher/base/json.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {

struct Location {
  Strings switches;  // from the top down
  std::string nvlink_domain;

  // Equal for the nodes that are closest to each other. Empty when nothing is known.
  [[nodiscard]] std::string domain() const {
    return nvlink_domain.empty() ? join(switches, "/") : "NVLink domain " + nvlink_domain;
  }
};
GPULAUNCH_JSON(Location, switches, nvlink_domain)

}  // namespace gpulaunch
