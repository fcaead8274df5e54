#include "launcher/inventory/torch_gpus.hpp"

#include <fcntl.h>

#include <set>

#include "launcher/base/files.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/process/probe.hpp"

namespace gpulaunch {
namespace {

// The count is torchrun's. Older releases have no UUIDs.
constexpr const char* gpu_query = R"(
import sys
if sys.path and not sys.path[0]:
    del sys.path[0]
import torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
try:
    ids = [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in range(count)]
except Exception:
    ids = []
is_rocm = bool(getattr(getattr(torch, "version", None), "hip", None))
print("\ngpulaunch gpus", int(is_rocm), count, *ids, flush=True)
)";

// A device's mode does not show a cgroup's refusal.
bool may_open_device(const std::string& path) {
  return static_cast<bool>(Fd(::open(path.c_str(), O_RDWR | O_CLOEXEC)));
}

std::uint64_t kfd_property(const std::string& properties, const std::string& name) {
  for (const auto& line : split(properties, '\n')) {
    if (line.starts_with(name + ' ')) return std::strtoull(&line[name.size()], nullptr, 10);
  }
  return 0;
}

// The nodes of the kernel's topology that have compute units and that we may open, as ROCm's runtime lists them.
// Each selector is the UUID that ROCR_VISIBLE_DEVICES takes. Nothing without that driver, as under WSL.
std::optional<std::vector<SeenGpu>> read_kfd_gpus() {
  const fs::path nodes = "/sys/class/kfd/kfd/topology/nodes";
  if (!path_exists(nodes)) return std::nullopt;
  std::vector<SeenGpu> gpus;
  for (const auto& node : may_open_device("/dev/kfd") ? list_directory(nodes) : Strings()) {
    const auto properties = read_file(nodes / node / "properties").value_or("");
    const auto device = text("/dev/dri/renderD{}", kfd_property(properties, "drm_render_minor"));
    if (kfd_property(properties, "simd_count") > 0 && may_open_device(device))
      gpus.push_back({device, text("GPU-{:016x}", kfd_property(properties, "unique_id"))});
  }
  return gpus;
}

// Nothing for a list with a wrong or repeated entry, on which releases of ROCm and of torch disagree.
std::optional<std::vector<SeenGpu>> pick_listed(const std::vector<SeenGpu>& gpus,
                                                const std::optional<std::string>& list) {
  std::vector<SeenGpu> picked;
  if (!list) {
    for (const auto& gpu : gpus) picked.push_back({gpu.id, std::to_string(picked.size())});
    return picked;
  }
  for (const auto& entry : *list == "-1" ? Strings() : split_list(*list, ',')) {
    const auto index = parse_integer(entry).value_or(-1);
    const auto* gpu = index >= 0 && index < std::ssize(gpus) ? &gpus[index] : find_by(gpus, &SeenGpu::selector, entry);
    if (gpu == nullptr || find_by(picked, &SeenGpu::id, gpu->id) != nullptr) return std::nullopt;
    picked.push_back({gpu->id, entry});
  }
  return picked;
}

std::optional<std::string> gpu_list(const Environment& env, bool is_rocm) {
  return lookup(env, is_rocm && env.contains("HIP_VISIBLE_DEVICES") ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES");
}

// ROCR_VISIBLE_DEVICES picks first, and HIP's or else CUDA's variable picks from what is left.
std::optional<std::vector<SeenGpu>> read_amd_gpus(const Environment& env) {
  const auto list = gpu_list(env, true);
  if (list == "") return std::vector<SeenGpu>();
  auto all = read_kfd_gpus();
  if (!all || all->empty()) return all;
  const auto offered = pick_listed(*all, lookup(env, "ROCR_VISIBLE_DEVICES"));
  if (!offered) return std::nullopt;
  auto unnamed = *offered;
  for (auto& gpu : unnamed) gpu.selector.clear();
  return pick_listed(unnamed, list);
}

TorchGpus ask_torch(const std::string& python, const Environment& env) {
  TorchGpus found;
  Helper interpreter({python, "-c", gpu_query}, env);
  while (const auto line = interpreter.next_line(never)) {
    const auto words = split_list(*line, ' ');
    if (!line->starts_with("gpulaunch gpus ") || words.size() < 4) continue;
    found.is_rocm = words[2] == "1";
    const std::size_t count = parse_integer(words[3]).value_or(0);
    const Strings ids(words.begin() + 4, words.end());
    const bool ids_are_sound = std::set(ids.begin(), ids.end()).size() == count;
    const auto listed = listed_gpus(env, found.is_rocm);
    for (std::size_t gpu = 0; gpu < count; ++gpu) {
      const auto selector = gpu < listed.size() ? listed[gpu].selector : std::to_string(gpu);
      found.gpus.push_back(
          {ids_are_sound ? ids[gpu] : text("{} of {}", selector, value_of(env, "ROCR_VISIBLE_DEVICES")), selector});
    }
    return found;
  }
  found.problem = "the Python that was to ask torch " + interpreter.end();
  return found;
}

}  // namespace

std::vector<SeenGpu> listed_gpus(const Environment& env, bool is_rocm) {
  return collect(split_list(gpu_list(env, is_rocm).value_or(""), ','),
                 [](const std::string& selector) { return SeenGpu{selector, selector}; });
}

TorchGpus count_torch_gpus(const TorchGpusQuery& query, const Environment& env) {
  if (const auto gpus = query.is_rocm ? read_amd_gpus(env) : std::nullopt) return {*gpus, true, ""};
  if (query.may_import) return ask_torch(query.python, env);
  return {{}, query.is_rocm, "only torch can count them here"};
}

}  // namespace gpulaunch
