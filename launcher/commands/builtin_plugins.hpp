#pragma once

#include "plugins/cuda_compat/plugin.hpp"
#include "plugins/health/plugin.hpp"
#include "plugins/network/plugin.hpp"
#include "plugins/second_opinion/plugin.hpp"

namespace gpulaunch {

inline std::vector<BuiltinPlugin> builtin_plugins() {
  return {cuda_compat::plugin(), network::plugin(), health::plugin(), second_opinion::plugin()};
}

}  // namespace gpulaunch
