// A function's results come back over each node's ssh, after its output.
#pragma once

#include "launcher/base/async.hpp"
#include "launcher/base/fd.hpp"
#include "launcher/base/files.hpp"

namespace gpulaunch {

// Random, so that nothing which a worker prints can pass for a result.
std::string make_results_mark();
// Copies a node's stdout to `console` up to the mark, and puts the files after it in `directory`.
Async<> receive_results(Loop& loop, Fd from_node, Fd console, std::string mark, fs::path directory);

}  // namespace gpulaunch
