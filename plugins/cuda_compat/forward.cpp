#include "plugins/cuda_compat/forward.hpp"

#include "launcher/sdk/machine.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/cuda_compat/driver.hpp"
#include "plugins/cuda_compat/gpu_code.hpp"

namespace gpulaunch::cuda_compat {
namespace {

struct CompatDirectory {
  std::string path;
  std::string version;  // of the driver that it comes from; empty when its file's name does not say
};

// Those that are not older than the kernel module, newest first.
std::vector<CompatDirectory> find_compat_directories(const Environment& env, const fs::path& python,
                                                     const std::string& module) {
  Strings places;
  for (const auto& home : {value_of(env, "CUDA_HOME"), value_of(env, "CUDA_PATH"), std::string("/usr/local/cuda*")}) {
    if (!home.empty()) append(places, {home + "/compat", home + "/compat/lib.real"});
  }
  for (const auto& prefix : {value_of(env, "CONDA_PREFIX"), python.parent_path().parent_path().string()}) {
    if (!prefix.empty()) places.push_back(prefix + "/cuda-compat");
  }
  std::vector<CompatDirectory> found;
  std::vector<fs::path> files;
  for (const auto& place : places) {
    for (const fs::path library : Tree().glob(place + "/libcuda.so.1")) {
      const auto file = real_path(library);
      const auto name = file.filename().string();
      const auto version =
          matches_pattern("libcuda.so.*.*", name) ? name.substr(std::string_view("libcuda.so.").size()) : "";
      if (has(files, file) || (!version.empty() && !natural_less(module, version))) continue;
      files.push_back(file);
      found.push_back({library.parent_path(), version});
    }
  }
  std::ranges::stable_sort(found, [](const auto& a, const auto& b) { return natural_less(b.version, a.version); });
  return found;
}

// Why the driver that was found will not carry the job; empty when it will.
std::string shortfall_of(const GpuDiscovery& found, const PythonEnvironment& python, const Stack& stack) {
  const int served = found.driver.cuda_version;
  if (is_too_old(served, stack.cuda))
    return text("{} was built for CUDA {}, and the driver serves {}", stack.framework, stack.cuda,
                cuda_version_text(served));
  const auto code = python.torch && stack.module == "torch"
                        ? check_torch_code(*python.torch, found.gpus, served, Severity::note)
                        : std::nullopt;
  return code && code->id == "cuda_compat.ptx_too_new" ? code->message : "";
}

// Empty when it serves.
std::string try_directory(const CompatDirectory& compat, const std::string& module, Environment env,
                          const PythonEnvironment& python, const Stack& stack, Instant deadline) {
  const libraries::ElfFile library(compat.path + "/libcuda.so.1");
  const auto branches = supported_branches(library.section(".note.cuda.fwd_compatibility"));
  const auto branch = parse_integer(module.substr(0, module.find('.')));
  if (branches && branch && !has(*branches, *branch)) {
    return text("it runs on the driver branches {}, and not on {}",
                join(collect(*branches, [](int number) { return std::to_string(number); }), ", "), *branch);
  }
  auto path = split(value_of(env, "LD_LIBRARY_PATH"), ':');
  path.insert(path.begin(), compat.path);
  env["LD_LIBRARY_PATH"] = join(path, ":");
  const auto found = discover_gpus_afresh(env, deadline);
  if (found.driver.state == DriverState::ready)
    return shortfall_of(found, python, stack).empty() ? "" : "it is too old as well";
  if (found.driver.error == 0) return "it does not start: " + found.driver.problem;
  return text("it {} (cuInit gives {})", describe_cuda_error(found.driver.error).cause, found.driver.error);
}

}  // namespace

std::optional<std::vector<int>> supported_branches(std::string_view note) {
  const auto body = Json::parse(libraries::string_at(note, note.find("{\"")), nullptr, false);
  if (!body.is_object() || !body.contains("driver") || !body["driver"].is_array()) return std::nullopt;
  return collect(body["driver"], [](const Json& branch) { return branch.is_number_integer() ? branch.get<int>() : 0; });
}

ChangesReply enable_forward_compatibility(const Request& request, const Environment& env) {
  const auto module = read_nvidia_hardware(Tree()).module_version;
  auto python = choose_python(env, real_path("/proc/self/exe").parent_path());
  const auto directories = find_compat_directories(env, python.executable, module);
  if (directories.empty() || python.executable.empty()) return {};

  const auto deadline = Clock::now() + from_seconds(request.timeout);
  const auto host = discover_gpus_afresh(env, deadline);
  if (host.driver.state != DriverState::ready) return {};
  find_packages(python, env, real_path("."));
  // Which of two frameworks the job uses is not known yet, and the newer driver serves both.
  const auto frameworks = find_frameworks(python);
  const auto& stack = shortfall_of(host, python, frameworks.front()).empty() ? frameworks.back() : frameworks.front();
  const auto need = shortfall_of(host, python, stack);
  if (need.empty()) return {};

  ChangesReply reply;
  for (const auto& compat : directories) {
    const auto refusal = try_directory(compat, module, env, python, stack, deadline);
    if (!refusal.empty()) {
      reply.findings.push_back({"cuda_compat.forward_compat_refused", Severity::note,
                                text("{} cannot stand in for the driver: {}", compat.path, refusal)});
      continue;
    }
    if (!request.job.repair)
      return {.findings = {{"cuda_compat.not_repaired", Severity::note, text("{}; {} would work", need, compat.path)}}};
    reply.findings = {
        {"cuda_compat.forward_compat", Severity::note,
         text("turned forward compatibility on for the workers: {}. They load libcuda from {}", need, compat.path)}};
    reply.changes.push_back({ChangeAction::prepend, "LD_LIBRARY_PATH", compat.path, need});
    break;
  }
  return reply;
}

}  // namespace gpulaunch::cuda_compat
