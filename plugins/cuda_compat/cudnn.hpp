// cuDNN is a small front library that opens the rest by name at run time, so no list of dependencies shows what it
// gets.
#pragma once

#include "plugins/cuda_compat/survey.hpp"

namespace gpulaunch::cuda_compat {

struct CudnnPart {
  const Loaded* library = nullptr;
  std::string version;  // "9.10.2"; empty when it cannot be told
};

// The front library first; empty when the framework has no cuDNN. Adds the parts to the map.
std::vector<CudnnPart> load_cudnn(const Survey& survey, LinkMap& map);
// The one that cudnnGetVersion would give.
std::string running_version(const std::vector<CudnnPart>& parts);
// The oldest that torch accepts; empty when nothing says.
std::string wanted_cudnn(const Survey& survey);
std::vector<LibraryFault> judge_cudnn(const Survey& survey, const LinkMap& map, const std::vector<CudnnPart>& parts,
                                      const std::string& wanted);

// From its file's name or its wheel. Empty when neither tells.
std::string installed_version(const Survey& survey, const fs::path& library);

}  // namespace gpulaunch::cuda_compat
