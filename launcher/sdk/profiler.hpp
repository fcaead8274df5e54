// For the plugin that runs the launch's collective: our NCCL profiler plugin, and its ring.
#pragma once

#include "launcher/profiler/shared_ring.hpp"
