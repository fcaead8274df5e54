#include "plugins/cuda_compat/driver.hpp"

#include <cuda.h>

#include "launcher/sdk/values.hpp"

namespace gpulaunch::cuda_compat {
namespace {

bool gpus_are_hidden(const Environment& env) {
  const auto visible = lookup(env, "CUDA_VISIBLE_DEVICES");
  return visible &&
         (visible->starts_with('-') || has(Strings{"", "none", "void", "nodevfiles"}, lower(trim(*visible))));
}

// As for a job that asked its scheduler for none.
bool gpus_are_denied(const Request& request) {
  const auto& nvidia = request.inventory.nvidia;
  return nvidia.device_nodes > 0 && nvidia.denied_nodes == nvidia.device_nodes && request.inventory.gpus.empty() &&
         !request.job.asked_for_gpus;
}

bool has_gpu_hardware(const Inventory& inventory) {
  const auto& driver = inventory.driver;
  // Without a GPU, a real libcuda says "no device" and the toolkit's stub says that it is one.
  const bool driver_saw_something = driver.state == DriverState::failed && driver.error != CUDA_SUCCESS &&
                                    driver.error != CUDA_ERROR_NO_DEVICE && driver.error != CUDA_ERROR_STUB_LIBRARY;
  return !inventory.gpus.empty() || inventory.nvidia.device_nodes > 0 || driver.nvml_gpus > 0 || driver_saw_something ||
         driver.state == DriverState::crashed || driver.state == DriverState::hung;
}

std::int64_t major_of(const std::string& version) {
  return parse_integer(version.substr(0, version.find('.'))).value_or(0);
}

Finding judge_failed_start(const CudaDriver& driver, const Environment& env, Severity severity) {
  const auto visible = lookup(env, "CUDA_VISIBLE_DEVICES");
  if (visible && (driver.error == CUDA_ERROR_NO_DEVICE || driver.error == CUDA_ERROR_INVALID_DEVICE)) {
    return {"cuda_compat.no_visible_gpu", Severity::warning,
            text("CUDA_VISIBLE_DEVICES={} selects none of this node's GPUs", *visible),
            "correct it; to use no GPU on purpose, set it to nothing"};
  }
  if (driver.error == CUDA_SUCCESS) {
    return {"cuda_compat.driver_failed", severity,
            "this node has a GPU, but its CUDA library is unusable: " + driver.problem,
            "take that library off the library path, or install the driver again"};
  }
  const auto error = describe_cuda_error(driver.error);
  return {"cuda_compat.driver_failed", severity,
          text("this node has a GPU, but CUDA does not start: {} {} (cuInit gives {}){}", driver.library, error.cause,
               driver.error, driver.nvlink_fabric.empty() ? "" : ". NVLink fabric: " + driver.nvlink_fabric),
          error.cure};
}

}  // namespace

CudaError describe_cuda_error(int error) {
  switch (error) {
    case CUDA_ERROR_STUB_LIBRARY:
      return {"is the toolkit's stub, which is only for linking",
              "take its directory off LD_LIBRARY_PATH and out of /etc/ld.so.conf.d"};
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
      return {"does not match the running driver",
              "take a stale compat directory off LD_LIBRARY_PATH and out of /etc/ld.so.conf.d; after a driver upgrade, "
              "reboot"};
    case CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
      return {"is a forward-compatibility library, which this GPU does not allow",
              "take the compat directory off the library path; if the driver is then too old, upgrade it"};
    case 35:  // only the runtime library has a name for it
      return {"is older than the job's CUDA", "upgrade the driver, or install a build for an older CUDA"};
    case no_code_error:
      return {"has no code for this GPU",
              "install a build for this GPU, or build it with this architecture in TORCH_CUDA_ARCH_LIST"};
    case ptx_too_new_error:
      return {"has only PTX for this GPU, which is too new for the driver to compile",
              "install a build with machine code for this GPU, or upgrade the driver. On a data-centre GPU, the "
              "cuda-compat package also serves"};
    case CUDA_ERROR_SYSTEM_NOT_READY:
      return {"finds the system not ready, as on an NVSwitch machine without its fabric manager",
              "start nvidia-fabricmanager on the host, in the driver's version"};
    case CUDA_ERROR_NO_DEVICE:
      return {"can open no device", "check nvidia-smi, and that this user or container may open /dev/nvidia*"};
    default:
      return {"reports an error", "check nvidia-smi and the kernel log, and that nvidia-uvm is loaded"};
  }
}

std::string cuda_version_text(int code) { return text("{}.{}", code / 1000, code % 1000 / 10); }

bool is_too_old(int driver_cuda, const std::string& built_for) { return major_of(built_for) > driver_cuda / 1000; }

Findings judge_versions(const Inventory& inventory, const Stack& stack, Severity severity) {
  if (!is_too_old(inventory.driver.cuda_version, stack.cuda)) return {};
  const auto major = major_of(stack.cuda);
  const std::map<std::int64_t, int> first_branch{{11, 450}, {12, 525}, {13, 580}};
  const auto branch =
      first_branch.contains(major) ? text("R{} or later", first_branch.at(major)) : text("one for CUDA {}", major);
  return {{"cuda_compat.driver_too_old", severity,
           text("{} was built for CUDA {}, and the driver{} serves CUDA {} at most (CUDA error 35)", stack.framework,
                stack.cuda, stack.driver.empty() ? "" : " " + stack.driver, stack.driver_cuda),
           text("install a build for CUDA {}, or upgrade the driver to {}. On a data-centre GPU, the cuda-compat "
                "package also serves",
                inventory.driver.cuda_version / 1000, branch)}};
}

bool job_is_offered_gpus(const Request& request) {
  return has_gpu_hardware(request.inventory) && !gpus_are_hidden(request.env) && !gpus_are_denied(request);
}

Findings judge_driver(const Request& request, const Stack& stack) {
  const auto& inventory = request.inventory;
  const auto& driver = inventory.driver;
  if (gpus_are_hidden(request.env)) return {};
  if (gpus_are_denied(request)) {
    return {{"cuda_compat.gpus_denied", Severity::note,
             text("this node has {}, and the job may open none", counted(inventory.nvidia.device_nodes, "GPU")),
             "if it needs one, ask the scheduler or the container engine for it, or check the permissions of "
             "/dev/nvidia*"}};
  }
  if (!has_gpu_hardware(inventory)) {
    const auto& unbound = inventory.nvidia.without_driver;
    if (unbound.empty()) return {};
    return {{"cuda_compat.driver_missing", Severity::warning,
             text("the NVIDIA GPU at {} has no kernel driver", abbreviate(unbound)),
             "install or load the NVIDIA driver; the kernel log says why it did not load"}};
  }
  const auto severity = stack.needs_cuda ? Severity::error : Severity::warning;
  switch (driver.state) {
    case DriverState::absent:
      return {{"cuda_compat.driver_missing", severity,
               "this node has a GPU, but the driver's library does not load: " + driver.problem,
               "in a container, ask for the `compute` driver capability; elsewhere, install the driver's libraries"}};
    case DriverState::failed:
      return {judge_failed_start(driver, request.env, severity)};
    case DriverState::crashed:
      return {{"cuda_compat.driver_failed", severity, "the probe that starts CUDA " + driver.problem,
               "check nvidia-smi and the kernel log"}};
    case DriverState::hung:
      return {{"cuda_compat.driver_hung", Severity::warning, "the probe that starts CUDA " + driver.problem,
               "check nvidia-smi and the kernel log; if the driver is only slow to start, raise --check-timeout"}};
    case DriverState::unopened:
      return {};
    case DriverState::ready:
      break;
  }
  return judge_versions(inventory, stack, severity);
}

}  // namespace gpulaunch::cuda_compat
