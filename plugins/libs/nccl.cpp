#include "plugins/libs/nccl.hpp"

#include <nccl.h>

#include "launcher/sdk/probe.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/libs/frameworks.hpp"

namespace gpulaunch::libraries {
namespace {

constexpr const char* nccl_soname = "libnccl.so.2";
constexpr auto nccl_load_timeout = 10s;

// "NCCL version 2.28.9+cuda13.0". Other texts begin the same way, and go on without a number.
int release_in_banner(std::string_view constants) {
  constexpr std::string_view lead = "NCCL version ";
  for (auto at = constants.find(lead); at != std::string_view::npos; at = constants.find(lead, at + 1)) {
    const auto rest = constants.substr(at + lead.size(), 16);
    const auto parts =
        collect(split(rest.substr(0, rest.find_first_not_of("0123456789.")), '.'),
                [](const std::string& part) { return static_cast<int>(parse_integer(part).value_or(0) % 100); });
    if (parts.size() == 3) return nccl_release(parts[0], parts[1], parts[2]);
  }
  return 0;
}

}  // namespace

JobNccl find_nccl(const PythonEnvironment& python, const Environment& env) {
  Loader loader;
  auto map = load_framework(loader, python, env);
  if (const auto* loaded = map.find(nccl_soname)) return {real_path(loaded->path)};
  const auto* torch = map.find_stem("libtorch_cuda.so");
  if (torch != nullptr && !has(torch->missing, nccl_soname)) return {real_path(torch->path), true};
  // torch and JAX both fall back on the NCCL wheel when their own search fails.
  if (auto wheel = find_in_wheels(python, nccl_soname); loader.file(wheel)) return {wheel};
  const auto* other = map.open(nccl_soname);
  return {other != nullptr ? real_path(other->path) : ""};
}

int read_nccl_release(const JobNccl& nccl) {
  const int release = release_in_banner(ElfFile(nccl.path).section(".rodata"));
  if (release != 0 || nccl.built_in || nccl.path.empty()) return release;
  // Loading it is slower, and needs its dependencies.
  Subprobe asking([&](JsonLines& parent) {
    int code = 0;
    GPULAUNCH_SYMBOL(SharedLibrary(nccl.path), ncclGetVersion)(&code);
    parent.send(code);
  });
  return nccl_release_of_code(asking.lines().receive(Clock::now() + nccl_load_timeout).value_or(0).get<int>());
}

std::string nccl_release_text(int release) {
  return text("{}.{}.{}", release / 10000, release % 10000 / 100, release % 100);
}

int nccl_release_of_code(int code) {
  return code < 10000 ? nccl_release(code / 1000, code % 1000 / 100, code % 100) : code;
}

}  // namespace gpulaunch::libraries
