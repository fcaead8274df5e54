// Every installed module that links against torch, held against the torch that is there. For probes.
#pragma once

#include "plugins/cuda_compat/survey.hpp"

namespace gpulaunch::cuda_compat {

struct Extensions {
  std::string torch_abi;                        // "cxx11" or "pre-cxx11"; empty when it cannot be told
  std::map<std::string, std::string> versions;  // by package
  Strings modules;                              // to import, for the full check
  Findings findings;
};

// `env` is the workers', with any repairs.
Extensions check_extensions(const Survey& survey, const Environment& env);
// In the namespace c10, at, torch, c10d or caffe2, or of torch's stable C interface.
bool is_torch_symbol(std::string_view symbol);
// Of the strings in a C++ symbol's signature; empty when it has none.
std::string string_abi_of(std::string_view symbol);

}  // namespace gpulaunch::cuda_compat
