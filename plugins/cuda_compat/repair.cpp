#include "plugins/cuda_compat/repair.hpp"

#include <cuda.h>

#include "launcher/sdk/machine.hpp"
#include "launcher/sdk/probe.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/cuda_compat/driver.hpp"
#include "plugins/libs/loader.hpp"

namespace gpulaunch::cuda_compat {
namespace {

using libraries::FoundBy;
using libraries::FoundLibrary;

constexpr std::array errors_of_the_wrong_library{CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
                                                 CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE};

// Each library gets a process of its own: two libcudas cannot share one. Nothing when it does not answer.
std::optional<int> try_to_start(const fs::path& library, Instant deadline) {
  Subprobe trial([&](JsonLines& parent) {
    const SharedLibrary cuda(library);
    parent.send(static_cast<int>(GPULAUNCH_SYMBOL(cuda, cuInit)(0)));
  });
  const auto answer = trial.lines().receive(deadline);
  return answer ? std::optional(answer->get<int>()) : std::nullopt;
}

bool is_driver_file(const std::string& name) {
  return name.starts_with("libcuda.so") || name.starts_with("libcudadebugger.so") || name.starts_with("libnvidia-");
}

// Whether taking its directory off the path changes nothing else that the job loads.
bool can_be_dropped(const FoundLibrary& library) {
  const auto directory = library.path.parent_path();
  const bool driver_only = std::ranges::all_of(list_directory(directory), [](const std::string& name) {
    return is_driver_file(name) || !contains(name, ".so");
  });
  return library.by == FoundBy::library_path && !library.entry.empty() &&
         (driver_only || real_path(directory).filename() == "stubs");
}

// The working driver's own directory is often /usr/lib, and putting that first would change cuDNN and much else.
fs::path link_driver(const fs::path& scratch, const fs::path& working, const std::vector<FoundLibrary>& broken) {
  const auto links = scratch / "driver";
  fs::create_directory(links);
  std::error_code exists_already;
  for (const auto* name : {"libcuda.so.1", "libcuda.so"})
    fs::create_symlink(fs::absolute(working), links / name, exists_already);
  for (const auto& library : broken) {
    for (const auto& name : list_directory(library.path.parent_path())) {
      const auto counterpart = fs::absolute(working).parent_path() / name;
      if (is_driver_file(name) && path_exists(counterpart))
        fs::create_symlink(counterpart, links / name, exists_already);
    }
  }
  return scratch / "driver";
}

ChangesReply make_repair(const Request& request, const std::vector<FoundLibrary>& broken, int error,
                         const fs::path& working) {
  const auto& first = broken.front();
  const auto fault = text("{}, from {}, {} (cuInit gives {})", first.path.string(),
                          first.by == FoundBy::library_path ? "LD_LIBRARY_PATH" : "the loader's cache",
                          describe_cuda_error(error).cause, error);
  const bool drop = std::ranges::all_of(broken, can_be_dropped);
  if (!request.job.repair || (!drop && request.scratch.empty())) {
    return {
        .findings = {{"cuda_compat.not_repaired", Severity::note, text("{}; {} would work", fault, working.string())}}};
  }
  ChangesReply reply;
  if (drop) {
    for (const auto& library : broken)
      reply.changes.push_back({ChangeAction::remove, "LD_LIBRARY_PATH", library.entry, fault});
  } else {
    reply.changes.push_back(
        {ChangeAction::prepend, "LD_LIBRARY_PATH", link_driver(request.scratch, working, broken), fault});
  }
  reply.findings.push_back(
      {"cuda_compat.repaired", Severity::note,
       text("repaired the workers' library path: {}. {}, so they load {}", fault,
            drop ? "Its directory is left out" : "Links to the real driver come first", working.string())});
  return reply;
}

}  // namespace

ChangesReply repair_driver_path(const Request& request) {
  const auto copies = libraries::find_library("libcuda.so.1", request.env);
  const auto same_as_first = [&](const FoundLibrary& copy) {
    return real_path(copy.path) == real_path(copies.front().path);
  };
  if (std::ranges::all_of(copies, same_as_first) || copies.front().by == FoundBy::preload) return {};
  // The driver installs its library under the kernel module's version, and that one needs no trial.
  if (real_path(copies.front().path).filename() == "libcuda.so." + read_nvidia_hardware(Tree()).module_version)
    return {};

  const auto deadline = Clock::now() + from_seconds(request.timeout);
  const auto error = try_to_start(copies.front().path, deadline);
  if (!error || !has(errors_of_the_wrong_library, *error)) return {};
  for (auto copy = copies.begin(); copy != copies.end(); ++copy) {
    if (!same_as_first(*copy) && try_to_start(copy->path, deadline) == CUDA_SUCCESS) {
      return make_repair(request, {copies.begin(), copy}, *error, copy->path);
    }
  }
  return {};
}

}  // namespace gpulaunch::cuda_compat
