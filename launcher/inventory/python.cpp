#include "launcher/inventory/python.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/process/probe.hpp"

namespace gpulaunch {
namespace {

// Only the interpreter knows its search path for certain: shims, .pth files and editable installs all change it.
constexpr const char* package_query = R"(
import sys
if sys.path and not sys.path[0]:
    del sys.path[0]
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
sys.path.insert(0, sys.argv[1])
for name in ("torch", "jax"):
    spec = find_spec(name)
    if spec and spec.origin:
        print("\ngpulaunch " + name + " " + spec.origin)
for entry in sys.path:
    print("gpulaunch path " + entry)
print("gpulaunch interpreter " + sys.executable)
print("gpulaunch suffix " + EXTENSION_SUFFIXES[0])
print("gpulaunch end ", flush=True)
)";
constexpr auto query_time = 20s;

std::optional<fs::path> python_in(const fs::path& directory) {
  for (const auto* name : {"python", "python3"}) {
    if (is_executable(directory / name)) return directory / name;
  }
  return std::nullopt;
}

// Many unrelated programs share these, so a Python there says nothing about how we were installed.
bool is_common_directory(const fs::path& directory, const Environment& env) {
  return has(Strings{"/bin", "/usr/bin", "/usr/local/bin", value_of(env, "HOME") + "/.local/bin"}, directory.string());
}

}  // namespace

PythonEnvironment choose_python(const Environment& env, const fs::path& own_directory) {
  if (auto given = value_of(env, "PYTHON_EXEC"); !given.empty()) return {std::move(given), "PYTHON_EXEC"};
  const auto beside = python_in(own_directory);
  if (beside && !is_common_directory(own_directory, env)) return {*beside, "installed beside gpulaunch"};
  for (const auto* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    const auto prefix = value_of(env, variable);
    if (const auto active = prefix.empty() ? std::nullopt : python_in(fs::path(prefix) / "bin"))
      return {*active, variable};
  }
  for (const auto& directory : split_list(value_of(env, "PATH"), ':')) {
    if (const auto on_path = python_in(directory)) return {*on_path, "PATH"};
  }
  return beside ? PythonEnvironment{*beside, "installed beside gpulaunch"} : PythonEnvironment{};
}

void find_packages(PythonEnvironment& python, const Environment& env, const std::string& first_on_path) {
  Helper interpreter({python.executable, "-c", package_query, first_on_path}, env);
  const auto deadline = Clock::now() + query_time;
  while (const auto line = interpreter.next_line(deadline)) {
    const auto field = [&](std::string_view key) {
      const auto label = text("gpulaunch {} ", key);
      return line->starts_with(label) ? std::optional(line->substr(label.size())) : std::nullopt;
    };
    if (const auto entry = field("path")) python.search_path.push_back(*entry);
    if (const auto program = field("interpreter")) python.interpreter = *program;
    if (const auto suffix = field("suffix")) python.extension_suffix = *suffix;
    if (field("jax")) python.jax = true;
    if (const auto origin = field("torch")) {
      const auto directory = fs::path(*origin).parent_path();
      python.torch = parse_torch_version(read_file(directory / "version.py").value_or(""));
      python.torch->directory = directory;
    }
    if (field("end")) return;
  }
  python.problem = "it did not say where its packages are, and " + interpreter.end();
}

Torch parse_torch_version(std::string_view source) {
  Torch torch;
  for (const auto& line : split_list(source, '\n')) {
    const auto name = line.substr(0, line.find_first_of(" :="));
    const auto value = trim(std::string_view(line).substr(line.find('=') + 1));
    if (value.size() < 2 || (value.front() != '\'' && value.front() != '"')) continue;
    const auto content = value.substr(1, value.find(value.front(), 1) - 1);
    if (name == "__version__") torch.version = content;
    if (name == "cuda") torch.cuda = content;
    if (name == "hip") torch.hip = content;
  }
  return torch;
}

}  // namespace gpulaunch
