#include "launcher/inventory/script.hpp"

#include <set>

#include "launcher/base/files.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/inventory/tree.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t most_source_files = 64;
constexpr std::size_t largest_source = 1U << 20U;

// Without comments and spaces, and with one kind of quote.
std::string squeeze(const std::string& source) {
  std::string code;
  for (const auto& line : split(source, '\n')) {
    if (trim(line).starts_with('#')) continue;
    for (const char letter : line.substr(0, line.find(" # "))) {
      if (letter != ' ' && letter != '\t' && letter != '\r') code += letter == '\'' ? '"' : letter;
    }
    code += '\n';
  }
  return code;
}

void find_variables(std::string_view code, std::string_view prefix, Strings& names) {
  for (auto at = code.find(prefix); at != std::string_view::npos; at = code.find(prefix, at + 1)) {
    const auto before = code.substr(0, at);
    auto name = code.substr(at, 64);
    name = name.substr(0, name.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"));
    const bool is_read = before.ends_with(".get(\"") || before.ends_with("getenv(\"") || before.ends_with("$");
    const bool changes_nothing = before.ends_with("TORCH_") || name.starts_with("NCCL_DEBUG") ||
                                 name == "NCCL_ASYNC_ERROR_HANDLING" || name == "NCCL_BLOCKING_WAIT";
    if (!is_read && !changes_nothing) add_once(names, std::string(name));
  }
}

// Most scripts that name Gloo beside NCCL only fall back on it where there is no GPU.
bool asks_for_gloo(const std::string& squeezed) {
  const auto code = lower(replace_all(squeezed, "\n", ""));
  const auto has_any = [&](const Strings& parts) {
    return std::ranges::any_of(parts, [&](const std::string& part) { return contains(code, part); });
  };
  if (!has_any({"\"nccl\"", ":nccl", "backend.nccl"})) return has_any({"\"gloo\"", "backend.gloo"});
  return has_any({"init_process_group(\"gloo\",", "init_process_group(\"gloo\")", "default=\"gloo\"",
                  "init_process_group(backend=\"gloo\",", "init_process_group(backend=\"gloo\")"});
}

// With the names that `from` takes, which may be modules too. A relative one keeps its dots.
Strings imports_of(const std::string& source) {
  Strings modules;
  for (const auto& statement : split_list(replace_all(source, ";", "\n"), '\n')) {
    if (!statement.starts_with("import ") && !statement.starts_with("from ")) continue;
    const auto words = split_list(replace_all(statement.substr(0, statement.find('#')), ",", " "), ' ');
    const bool is_from = words.front() == "from";
    for (std::size_t i = 1; i < words.size(); ++i) {
      if (words[i] == "as" || words[i - 1] == "as" || words[i] == "import") continue;
      modules.push_back(is_from && i > 1 ? words[1] + (words[1].ends_with('.') ? "" : ".") + words[i] : words[i]);
    }
  }
  return modules;
}

fs::path module_file(fs::path root, std::string module) {
  for (module.erase(0, module.starts_with('.') ? 1 : 0); module.starts_with('.'); module.erase(0, 1))
    root = root.parent_path();
  const std::string stem = root / replace_all(module, ".", "/");
  for (const auto* ending : {".py", "/__init__.py"}) {
    if (path_exists(stem + ending)) return stem + ending;
  }
  return {};
}

// Installed packages name every variable and backend, whether or not this job uses them.
bool is_installed(const std::string& directory) {
  return matches_any({"*/site-packages", "*/dist-packages", "*/lib/python*"}, directory);
}

}  // namespace

ScriptText judge_script(const Strings& sources, const Strings& arguments) {
  ScriptText script;
  const auto code = join(collect(sources, squeeze), "");
  for (const auto& part : {code, join(arguments, " ")}) {
    for (const auto* prefix : {"NCCL_", "GLOO_"}) find_variables(part, prefix, script.variables);
  }
  const auto is_given = [&](const std::string& word) {
    return std::ranges::any_of(arguments,
                               [&](const auto& given) { return matches_any({word, "*=" + word}, lower(given)); });
  };
  script.asks_for_gloo = is_given("gloo") || (asks_for_gloo(code) && !is_given("nccl"));
  script.names_gpus = contains(lower(code), "cuda") || contains(lower(code), "gpu") || contains(code, "accelerator");
  for (const auto& source : sources) {
    script.imports_jax = script.imports_jax || std::ranges::any_of(imports_of(source), [](const std::string& module) {
                           return matches_any({"jax", "jax.*", "flax", "flax.*"}, module);
                         });
  }
  return script;
}

ScriptText read_script(const Strings& entrypoint, const Strings& search_path) {
  std::vector<fs::path> files;
  const auto add = [&](const fs::path& file) {
    std::error_code ignored;
    // Reading a pipe, as in <(...), would take the script from the workers.
    if (files.size() < most_source_files && fs::is_regular_file(file, ignored)) add_once(files, real_path(file));
  };
  const auto script = std::ranges::find_if(entrypoint, [](const auto& word) { return !word.starts_with('-'); });
  if (script == entrypoint.end()) return {};
  add(*script);
  const bool is_module = files.empty();
  for (const auto& root : is_module ? search_path : Strings()) {
    add(module_file(root, *script));
    add(module_file(root, *script + ".__main__"));
  }
  // With python -c, the word is the program.
  Strings sources(files.empty() ? 1 : 0, *script);
  for (std::size_t next = 0; next < files.size(); ++next) {  // NOLINT(modernize-loop-convert): add() appends
    const auto source = read_file(files[next], largest_source).value_or("");
    if (contains(source, {"\0", 1})) continue;
    for (const auto& module : imports_of(sources.emplace_back(source))) {
      for (const auto& root : module.starts_with('.') ? Strings{files[next].parent_path()} : search_path) {
        if (!is_installed(root)) add(module_file(root, module));
      }
    }
  }
  return judge_script(sources, {script + 1, entrypoint.end()});
}

}  // namespace gpulaunch
