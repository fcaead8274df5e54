#include "plugins/libs/frameworks.hpp"

#include "launcher/sdk/machine.hpp"
#include "launcher/sdk/values.hpp"

namespace gpulaunch::libraries {
namespace {

// Without comments, up to the next statement at the left margin.
std::string function_body(std::string_view source, std::string_view name) {
  std::string body;
  const auto rest = bytes_from(source, source.find(text("\ndef {}(", name)));
  for (const auto& line : split(bytes_from(rest, rest.find('\n', 1)).substr(0, 16U << 10U), '\n')) {
    if (!line.empty() && line.front() != ' ' && line.front() != ')') break;
    body += line.substr(0, line.find('#')) + '\n';
  }
  return body;
}

fs::path wheel_library(const PythonEnvironment& python, const Strings& folders, const std::string& pattern) {
  for (const auto& root : python.search_path) {
    const auto wheels = fs::path(root) / "nvidia";
    for (const auto& folder : folders.empty() ? list_directory(wheels) : folders) {
      for (const auto& name : list_directory(wheels / folder / "lib")) {
        if (matches_pattern(pattern, name)) return wheels / folder / "lib" / name;
      }
    }
  }
  return {};
}

// Both frameworks write a wheel's folder, and then its libraries: ("cublas", "libcublas.so.*[0-9]").
void preload_wheels(LinkMap& map, const PythonEnvironment& python, std::string_view code,
                    const std::string& common_folder) {
  const auto pieces = split(replace_all(code, "'", "\""), '"');
  std::string folder;
  for (const auto& piece : pieces) {
    if (matches_pattern("lib*.so.*", piece) && !contains(piece, " ")) {
      if (const auto path = wheel_library(python, {folder, common_folder}, piece); !path.empty()) map.open(path);
    } else if (is_variable_name(piece)) {
      folder = piece;
    }
  }
}

LinkMap load_jax(Loader& loader, const PythonEnvironment& python, const Environment& env) {
  LinkMap map(loader, env, python.interpreter);
  const auto directory = jax_cuda_plugin(python);
  const auto source = read_file(directory / "__init__.py").value_or("");
  preload_wheels(map, python, function_body(source, "_load_nvidia_libraries"), "");
  if (const auto* plugin = map.open(directory / "xla_cuda_plugin.so")) {
    // It links none of them, and opens each at its first use.
    for (const auto* name : {"libcudnn.so.9", "libnccl.so.2"}) map.open(name, plugin);
  }
  return map;
}

fs::path jax_plugin(const PythonEnvironment& python, const Strings& patterns) {
  for (const auto& root : python.jax ? python.search_path : Strings()) {
    for (const auto& name : list_directory(fs::path(root) / "jax_plugins")) {
      if (matches_any(patterns, name)) return fs::path(root) / "jax_plugins" / name;
    }
  }
  return {};
}

}  // namespace

fs::path jax_cuda_plugin(const PythonEnvironment& python) { return jax_plugin(python, {"xla_cuda*"}); }

bool uses_jax(const PythonEnvironment& python) {
  if (!python.jax || !python.torch) return python.jax;
  const bool jax_has_gpus = !jax_plugin(python, {"xla_cuda*", "xla_rocm*"}).empty();
  const bool torch_has_gpus = !python.torch->cuda.empty() || !python.torch->hip.empty();
  return jax_has_gpus == torch_has_gpus ? python.prefers_jax : jax_has_gpus;
}

fs::path find_in_wheels(const PythonEnvironment& python, const std::string& pattern) {
  return wheel_library(python, {}, pattern);
}

LinkMap load_torch(Loader& loader, const PythonEnvironment& python, const Environment& env) {
  LinkMap map(loader, env, python.interpreter);
  if (!python.torch) return map;
  const fs::path torch = python.torch->directory;
  const auto source = read_file(torch / "__init__.py").value_or("");
  const auto loading = function_body(source, "_load_global_deps");
  const auto every_wheel = function_body(source, "_preload_cuda_deps") + loading;
  const auto common_folder = "cu" + python.torch->cuda.substr(0, python.torch->cuda.find('.'));

  auto first_try = map;
  const auto* global = first_try.open(torch / "lib/libtorch_global_deps.so");
  if (global != nullptr && !global->missing.empty()) {
    preload_wheels(map, python, every_wheel, common_folder);
    map.open(global->path);
  } else {
    map = first_try;
    const auto on_success = loading.substr(0, loading.rfind("except OSError"));
    const bool takes_all =
        contains(on_success, "_preload_cuda_deps()") || contains(on_success, "_preload_cuda_deps(required");
    if (map.find_stem("libcudart.so") != nullptr)
      preload_wheels(map, python, takes_all ? every_wheel : on_success, common_folder);
  }
  for (const auto& name : list_directory(torch)) {
    if (matches_pattern("_C.*so", name)) map.open(torch / name);
  }
  // A build may split or name its parts differently, and all of them are loaded by the time that an extension is.
  for (const auto* name :
       {"libtorch_python.so", "libtorch.so", "libtorch_cuda.so", "libtorch_cpu.so", "libc10_cuda.so", "libc10.so"}) {
    if (map.find(name) == nullptr) map.open(torch / "lib" / name);
  }
  return map;
}

LinkMap load_framework(Loader& loader, const PythonEnvironment& python, const Environment& env) {
  return uses_jax(python) && !jax_cuda_plugin(python).empty() ? load_jax(loader, python, env)
                                                              : load_torch(loader, python, env);
}

}  // namespace gpulaunch::libraries
