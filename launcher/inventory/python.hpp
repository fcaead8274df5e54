#pragma once

#include "launcher/base/files.hpp"
#include "launcher/model/inventory.hpp"

namespace gpulaunch {

// torchrun uses its own interpreter. A native program has none, so it takes the one that would have been torchrun's.
// The executable is empty when there is no Python at all.
PythonEnvironment choose_python(const Environment& env, const fs::path& own_directory);
// For probes alone. Asks the interpreter where torch and JAX are, without importing either.
void find_packages(PythonEnvironment& python, const Environment& env, const std::string& first_on_path);

// Reads torch/version.py as text.
Torch parse_torch_version(std::string_view source);

}  // namespace gpulaunch
