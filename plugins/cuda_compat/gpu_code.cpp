#include "plugins/cuda_compat/gpu_code.hpp"

#include "launcher/sdk/values.hpp"
#include "plugins/cuda_compat/driver.hpp"

namespace gpulaunch::cuda_compat {

std::optional<Finding> check_gpu_code(const std::string& owner, const std::vector<const libraries::ElfFile*>& files,
                                      const std::vector<Gpu>& gpus, int driver_cuda, Severity severity) {
  using libraries::SpareReady;
  if (gpus.empty() || driver_cuda == 0) return std::nullopt;
  auto modules =
      collect(files, [](const auto* file) { return libraries::read_containers(file->section(".nv_fatbin")); });
  std::erase_if(modules, [](const auto& containers) { return containers.empty(); });
  if (modules.empty()) return std::nullopt;
  for (const auto& gpu : gpus) {
    const int architecture = 10 * gpu.compute_major + gpu.compute_minor;
    // A package may have a module for each architecture.
    const auto fit = std::ranges::min(collect(
        modules, [&](const auto& containers) { return libraries::judge_code(containers, architecture, driver_cuda); }));
    if (fit == SpareReady::runs) continue;
    Strings built;
    for (const auto& containers : modules) {
      for (const auto& code : libraries::usual_code(containers)) add_once(built, code.name());
    }
    const int error = fit == SpareReady::no_code ? no_code_error : ptx_too_new_error;
    return Finding{fit == SpareReady::no_code ? "cuda_compat.no_gpu_code" : "cuda_compat.ptx_too_new", severity,
                   text("{} {} (CUDA error {}). It was built for {}; the {} is sm_{}, and the driver serves CUDA {}",
                        owner, describe_cuda_error(error).cause, error, abbreviate(built, 16), gpu.name, architecture,
                        cuda_version_text(driver_cuda)),
                   describe_cuda_error(error).cure};
  }
  return std::nullopt;
}

std::optional<Finding> check_torch_code(const Torch& torch, const std::vector<Gpu>& gpus, int driver_cuda,
                                        Severity severity) {
  const libraries::ElfFile library(fs::path(torch.directory) / "lib/libtorch_cuda.so");
  return check_gpu_code(text("libtorch_cuda.so of torch {}", torch.version), {&library}, gpus, driver_cuda, severity);
}

}  // namespace gpulaunch::cuda_compat
