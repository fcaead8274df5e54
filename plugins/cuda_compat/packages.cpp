#include "plugins/cuda_compat/packages.hpp"

#include <set>

#include "launcher/sdk/machine.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/cuda_compat/version.hpp"
#include "plugins/libs/mapped_file.hpp"

namespace gpulaunch::cuda_compat {
namespace {

// Only for code without a list of its files. A script's directory can hold a data set.
constexpr int deepest_walk = 5;
constexpr int most_entries_in_a_walk = 20000;
// CBOR, since a path need not be text.
constexpr const char* saved_packages = "packages.cbor";

bool is_library_name(std::string_view path) {
  const auto at = path.rfind(".so");
  return at != std::string_view::npos && path.find_first_not_of(".0123456789", at + 3) == std::string_view::npos;
}

template <class Visit>
void for_each_line(std::string_view content, Visit visit) {
  if (content.starts_with("\xEF\xBB\xBF")) content.remove_prefix(3);
  while (!content.empty()) {
    const auto end = std::min(content.find('\n'), content.size());
    auto line = content.substr(0, end);
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (!visit(line)) return;
    content.remove_prefix(std::min(end + 1, content.size()));
  }
}

std::optional<Package> read_metadata(const fs::path& file) {
  Package package;
  for_each_line(libraries::MappedFile(file).bytes(), [&](std::string_view line) {
    const auto colon = std::min(line.find(':'), line.size());
    const auto key = lower(line.substr(0, std::min<std::size_t>(colon, 20)));
    const auto value = trim(line.substr(std::min(colon + 1, line.size())));
    if (key == "name" && package.name.empty()) package.name = normal_package_name(value);
    if (key == "version" && package.version.empty()) package.version = value;
    if (key == "requires-dist") package.requirements.emplace_back(value);
    // The description follows the first blank line.
    return !line.empty() || package.version.empty();
  });
  const bool whole =
      !package.name.empty() && !package.version.empty() && package.name.size() + package.version.size() < 256;
  return whole ? std::optional(std::move(package)) : std::nullopt;
}

// Where an editable install's code is, when an import hook and not the search path leads there.
fs::path editable_project(const fs::path& metadata) {
  const auto origin = Json::parse(read_file(metadata / "direct_url.json", 64U << 10U).value_or(""), nullptr, false);
  const auto url = "/url"_json_pointer;
  const auto editable = "/dir_info/editable"_json_pointer;
  if (!origin.is_object() || !origin.contains(editable) || origin[editable] != true || !origin.contains(url) ||
      !origin[url].is_string())
    return {};
  return replace_all(replace_all(origin[url].get<std::string>(), "file://", ""), "%20", " ");
}

class Scanner {
 public:
  Installed scan(const Strings& search_path) {
    roots_.assign(search_path.begin(), search_path.end());
    std::set<fs::path> seen;
    // Editable projects are added as they are met.
    while (!roots_.empty()) {
      const auto root = real_path(roots_.front());
      roots_.erase(roots_.begin());
      const bool is_standard_library = path_exists(root / "os.py") || root.filename() == "lib-dynload";
      if (!root.empty() && !is_standard_library && seen.insert(root).second) scan_root(root);
    }
    return std::move(installed_);
  }

 private:
  void scan_root(const fs::path& root) {
    const auto entries = list_directory(root);
    listed_.clear();
    for (const auto& name : entries) {
      if (name.ends_with(".dist-info") || name.ends_with(".egg-info")) read_distribution(root, name);
    }
    const bool holds_only_packages = root.filename().string().ends_with("-packages");
    for (const auto& name : entries) {
      const bool is_package = !contains(name, ".") && name != "__pycache__" &&
                              (holds_only_packages || path_exists(root / name / "__init__.py"));
      // torch is found by other means, and has ten thousand headers.
      if (!listed_.contains(name) && !hidden_.contains(name) && name != "torch" &&
          (is_package || is_library_name(name)))
        walk(root, name);
    }
    // Several directories can add to a namespace, as NVIDIA's wheels do. Any other name is imported from the first.
    for (const auto& name : entries) {
      if (name != "nvidia" &&
          (name.ends_with(".so") || (!contains(name, ".") && path_exists(root / name / "__init__.py"))))
        hidden_.insert(name);
    }
  }

  void read_distribution(const fs::path& root, const std::string& name) {
    const auto directory = root / name;
    std::error_code ignored;
    auto file = directory / (name.ends_with(".dist-info") ? "METADATA" : "PKG-INFO");
    if (!fs::is_directory(directory, ignored)) file = directory;
    auto package = read_metadata(file);
    if (!package) {
      installed_.malformed.push_back(file);
      return;
    }
    package->root = root;
    read_record(directory / "RECORD", *package);
    for (const auto& module : split_list(read_file(directory / "top_level.txt", 64U << 10U).value_or(""), '\n'))
      owners_.emplace(module, package->name);
    if (const auto project = editable_project(directory); !project.empty()) append(roots_, {project, project / "src"});
    if (find_by(installed_.packages, &Package::name, package->name) == nullptr)
      installed_.packages.push_back(std::move(*package));
  }

  // Far quicker than walking the directories, above all over NFS.
  void read_record(const fs::path& record, Package& package) {
    std::string_view last_top;
    const libraries::MappedFile file(record);
    for_each_line(file.bytes(), [&](std::string_view line) {
      const auto path = line.substr(0, line.find(','));
      const auto top = path.substr(0, path.find('/'));
      if (top != std::exchange(last_top, top)) listed_.emplace(top);
      if (is_library_name(path) && top != ".." && !hidden_.contains(top)) package.libraries.emplace_back(path);
      return true;
    });
  }

  void walk(const fs::path& root, const std::string& top) {
    Strings found;
    std::error_code error;
    int left = most_entries_in_a_walk;
    for (fs::recursive_directory_iterator entry(root / top, fs::directory_options::skip_permission_denied, error);
         !error && entry != fs::recursive_directory_iterator() && --left > 0; entry.increment(error)) {
      const auto name = entry->path().filename().string();
      if (entry.depth() >= deepest_walk || name.starts_with('.') || name == "__pycache__")
        entry.disable_recursion_pending();
      if (is_library_name(name)) found.push_back(entry->path().lexically_relative(root));
    }
    if (is_library_name(top)) found.push_back(top);
    if (found.empty()) return;
    std::ranges::sort(found);
    const auto module = top.substr(0, top.find('.'));
    const auto name = owners_.contains(module) ? owners_.at(module) : normal_package_name(module);
    auto* package = find_by(installed_.packages, &Package::name, name);
    if (package == nullptr) package = &installed_.packages.emplace_back(Package{.name = name});
    if (package->libraries.empty()) package->root = root;
    if (package->root == root) append(package->libraries, found);
  }

  Installed installed_;
  std::vector<fs::path> roots_;
  std::set<std::string, std::less<>> listed_;  // top-level names of this root that a RECORD covers
  std::set<std::string, std::less<>> hidden_;  // those that an earlier root has
  std::map<std::string, std::string> owners_;  // packages by module
};

}  // namespace

std::string normal_package_name(std::string_view name) {
  return replace_all(replace_all(lower(name), "_", "-"), ".", "-");
}

std::string Package::pin_on(const std::string& pattern) const {
  for (const auto& requirement : requirements) {
    const auto wanted = requirement.substr(0, requirement.find(';'));
    const auto equals = wanted.find("==");
    if (equals == std::string::npos ||
        !matches_pattern(pattern, normal_package_name(wanted.substr(0, wanted.find_first_of(" (=<>!~[")))))
      continue;
    const std::string pinned(trim(wanted.substr(equals + 2, wanted.find_first_of(",)", equals) - equals - 2)));
    if (Version::parse(pinned)) return pinned;
  }
  return "";
}

const Package* Installed::find(const std::string& patterns) const {
  const auto wanted = collect(split_list(patterns, '|'), normal_package_name);
  return find_by(packages, [&](const Package& package) { return matches_any(wanted, package.name); }, true);
}

const Package* Installed::owner_of(const fs::path& library) const {
  const auto file = real_path(library.parent_path()) / library.filename();
  return find_by(
      packages,
      [&](const Package& package) {
        return !package.libraries.empty() && has(package.libraries, file.lexically_relative(package.root).string());
      },
      true);
}

Installed read_installed(const PythonEnvironment& python) { return Scanner().scan(python.search_path); }

void save_installed(const Installed& installed, const fs::path& scratch) {
  std::string bytes;
  Json::to_cbor(installed, bytes);
  try {
    if (!scratch.empty()) replace_file(scratch / saved_packages, bytes);
  } catch (const std::system_error&) {
    return;
  }
}

std::optional<Installed> take_saved_installed(const fs::path& scratch) {
  const auto bytes = scratch.empty() ? std::nullopt : read_file(scratch / saved_packages, SIZE_MAX);
  if (!bytes) return std::nullopt;
  fs::remove(scratch / saved_packages);
  return Json::from_cbor(*bytes).get<Installed>();
}

}  // namespace gpulaunch::cuda_compat
