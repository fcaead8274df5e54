// The file of BadHosts, which many jobs on a shared file system read and change. All of this blocks.
#pragma once

#include <functional>

#include "launcher/base/files.hpp"
#include "launcher/diagnosis/bad_hosts.hpp"

namespace gpulaunch {

// Without what has expired, and empty where there is no file. Throws std::runtime_error, with the path and the cause.
BadHosts read_bad_hosts(const fs::path& path);
// Throws the same. A damaged file is first set aside, and the words returned say so.
std::string change_bad_hosts(const fs::path& path, const std::function<void(BadHosts&)>& change);

}  // namespace gpulaunch
