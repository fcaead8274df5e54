#pragma once

#include <string_view>

namespace gpulaunch {

// Whether an error's line only says that a peer was lost or late. `from_distributed`: torch.distributed raised it.
bool is_about_communication(std::string_view line, bool from_distributed = false);

}  // namespace gpulaunch
