#include "plugins/cuda_compat/symptoms.hpp"

#include "launcher/sdk/machine.hpp"
#include "plugins/cuda_compat/driver.hpp"
#include "plugins/cuda_compat/extensions.hpp"

namespace gpulaunch::cuda_compat {
namespace {

Finding likely(const std::string& cause, const std::string& cure) {
  return {"cuda_compat.likely_cause", Severity::warning, cause, cure};
}

// As cudaGetErrorString has them.
constexpr auto cuda_messages = std::to_array<std::pair<std::string_view, int>>({
    {"driver is a stub library", 34},
    {"driver version is insufficient", 35},
    {"NVIDIA driver on your system is too old", 35},
    {"no kernel image", no_code_error},
    {"PTX was compiled with an unsupported toolchain", ptx_too_new_error},
    {"system not yet initialized", 802},
    {"unsupported display driver / cuda driver combination", 803},
    {"forward compatibility was attempted", 804},
});

Finding explain_undefined_symbol(std::string_view rest, const Stack& stack) {
  const auto symbol = rest.substr(0, rest.find_first_of(" ,'\"\n)"));
  const auto abi = string_abi_of(symbol);
  const auto name = libraries::demangle(symbol);
  if (!abi.empty() && !stack.torch_abi.empty() && abi != stack.torch_abi) {
    return likely(text("that module needs {}: it was built with the {} string ABI, and torch {} has the {} one", name,
                       abi, stack.torch, stack.torch_abi),
                  "install its build for this torch, or build it again here");
  }
  if (is_torch_symbol(symbol)) {
    return likely(text("that module needs {}: it was built for another torch version{}", name,
                       stack.torch.empty() ? "" : " than " + stack.torch),
                  "install its build for this torch, or build it again here");
  }
  return likely(
      text("a library needs {}, and was loaded with another version of its dependency than it was built for", name),
      "look for an older copy on LD_LIBRARY_PATH, or build it again here");
}

}  // namespace

std::optional<Finding> explain_symptom(const std::string& output, const Stack& stack) {
  constexpr std::string_view undefined = "undefined symbol: ";
  if (const auto at = output.find(undefined); at != std::string::npos)
    return explain_undefined_symbol(std::string_view(output).substr(at + undefined.size()), stack);
  if (matches_any({"*No valid engine configs*", "*No execution plans support the graph*", "*No valid execution plans*"},
                  output)) {
    return likely(
        text("cuDNN{} found no way to run an operation. It cannot load libnvrtc, or it is too old for the operation, "
             "or it does not support "
             "this GPU or shape. The node is not at fault",
             stack.cudnn.empty() ? "" : " " + stack.cudnn),
        "install NVRTC for the job's CUDA, or a newer cuDNN; `gpulaunch doctor --check full` tries an attention call");
  }
  if (matches_any({"*cuDNN version incompatibility*", "*CUDNN_STATUS_SUBLIBRARY_*"}, output))
    return likely("parts of another cuDNN were loaded",
                  "take the other cuDNN off LD_LIBRARY_PATH, or out of the image");
  for (const auto& [words, code] : cuda_messages) {
    if (!contains(output, words)) continue;
    const auto error = describe_cuda_error(code);
    return likely(
        text("CUDA error {}: {} {}", code,
             code == no_code_error || code == ptx_too_new_error ? "a library" : "the libcuda that loaded", error.cause),
        error.cure);
  }
  return std::nullopt;
}

}  // namespace gpulaunch::cuda_compat
