#pragma once

#include <string_view>

namespace gpulaunch {

// Whether an error's line only says that a peer was lost or late. `from_distributed`: torch.distributed raised it.
bool is_about_communication(std::string_view line, bool from_distributed = false);
// Whether such an error says that its own time ran out, as against a connection that a peer closed.
bool is_timeout(std::string_view error);
// Whether the words have the line of torch's watchdog, which aborts the worker up to a minute later.
bool is_nccl_timeout(std::string_view words);

}  // namespace gpulaunch
