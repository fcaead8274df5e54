#include "plugins/cuda_compat/runtime.hpp"

#include "launcher/sdk/values.hpp"
#include "plugins/cuda_compat/cudnn.hpp"
#include "plugins/libs/frameworks.hpp"

namespace gpulaunch::cuda_compat {
namespace {

bool is_shadowing(const Loaded& library) { return library.by == FoundBy::library_path; }

// One way of loading the framework: under one environment.
struct Loading {
  LinkMap map;
  std::string cudnn;
  std::vector<LibraryFault> faults;

  LibraryFault* first_proven() {
    return find_by(faults, [](const LibraryFault& fault) { return fault.suspects.empty(); }, false);
  }
};

LibraryFault explain(const Survey& survey, const LinkMap& map, const LinkFault& fault) {
  // A symbol does not say whose it is, so any dependency may be the one that is too old.
  std::vector<Loaded> suspects{*fault.subject};
  for (const auto name : fault.subject->file->needed()) {
    const auto* library = map.find(name);
    if (library != nullptr && (fault.kind == LinkFault::Kind::symbol || library == fault.provider))
      suspects.push_back(*library);
  }
  auto shadows = suspects;
  std::erase_if(shadows, std::not_fn(is_shadowing));
  auto message = text("{} will not import: {} {}", survey.framework(), fault.subject->label(), describe_fault(fault));
  if (fault.kind == LinkFault::Kind::library)
    return {{"cuda_compat.library_missing", survey.severity(), message,
             "install it, or put its directory on LD_LIBRARY_PATH"},
            suspects};
  if (!shadows.empty() && fault.provider == nullptr)
    message += ". From LD_LIBRARY_PATH it would load " +
               abbreviate(collect(shadows, [](const Loaded& library) { return shown_path(library.path); }), 3);
  return {{"cuda_compat.library_mismatch", survey.severity(), message,
           shadows.empty() ? "install the framework again, with the libraries that it asks for"
                           : text("take {} off LD_LIBRARY_PATH", shadows.back().entry)},
          suspects,
          fault.kind == LinkFault::Kind::symbol ? fault.name : ""};
}

// The loader stops at the first, and those after it are mostly its consequences.
std::optional<LibraryFault> check_linking(const Survey& survey, const LinkMap& map) {
  auto faults = map.faults(map.program_size());
  const auto damaged =
      collect(survey.loader.damaged(), [](const std::string& path) { return fs::path(path).filename().string(); });
  // What a library would have defined is unknown when it is the driver's, or cannot be read.
  const bool some_unknown =
      std::erase_if(faults, [&](const LinkFault& fault) {
        return fault.kind == LinkFault::Kind::library &&
               (is_driver_library(fault.name) ||
                std::ranges::any_of(damaged, [&](const auto& name) { return name.starts_with(fault.name); }));
      }) > 0;
  if (some_unknown) std::erase_if(faults, [](const LinkFault& fault) { return fault.kind == LinkFault::Kind::symbol; });
  if (faults.empty()) return std::nullopt;
  auto first = *std::ranges::min_element(faults, {}, &LinkFault::kind);
  if (first.kind == LinkFault::Kind::library) {
    Strings names;
    for (const auto& fault : faults) {
      if (fault.kind == first.kind && fault.subject == first.subject) add_once(names, fault.name);
    }
    first.name = abbreviate(names);
  }
  return explain(survey, map, first);
}

// They are released together and call each other's internals, which no symbol shows.
std::optional<Finding> check_cublas(const Survey& survey, const LinkMap& map) {
  const auto* cublas = map.find_stem("libcublas.so.");
  const auto* light = cublas != nullptr ? map.find(replace_all(cublas->label(), "libcublas", "libcublasLt")) : nullptr;
  if (light == nullptr || real_path(cublas->path).parent_path() == real_path(light->path).parent_path())
    return std::nullopt;
  const auto versions = collect(std::array{cublas, light},
                                [&](const Loaded* library) { return installed_version(survey, library->path); });
  if (versions[0] == versions[1] && !versions[0].empty()) return std::nullopt;
  return Finding{
      "cuda_compat.libraries_mixed", Severity::warning,
      text("cuBLAS would be put together from two installs: {}, and {}", describe(*cublas), describe(*light)),
      "take the other CUDA's directory off LD_LIBRARY_PATH"};
}

Environment without_entries(Environment env, const Strings& entries) {
  auto path = split(value_of(env, "LD_LIBRARY_PATH"), ':');
  std::erase_if(path, [&](const std::string& entry) { return has(entries, entry); });
  env["LD_LIBRARY_PATH"] = join(path, ":");
  return env;
}

Environment with_first(Environment env, const std::string& directory) {
  env["LD_LIBRARY_PATH"] = text("{}:{}", directory, value_of(env, "LD_LIBRARY_PATH"));
  return env;
}

class RuntimeCheck {
 public:
  explicit RuntimeCheck(const Survey& survey) : survey_(survey), wanted_cudnn_(wanted_cudnn(survey)) {}

  Runtime run() {
    runtime_.env = survey_.request.env;
    if (wanted_cudnn_.empty() && !value_of(runtime_.env, "LD_LIBRARY_PATH").empty()) wanted_cudnn_ = own_cudnn();
    auto loading = load(runtime_.env);
    // One shadowing library can hide the next fault.
    constexpr int most_repairs = 4;
    for (int left = most_repairs; left > 0 && loading.first_proven() != nullptr && repair(loading); --left)
      loading = load(runtime_.env);
    runtime_.cudnn = loading.cudnn;
    append(runtime_.findings, collect(loading.faults, &LibraryFault::finding));
    return std::move(runtime_);
  }

 private:
  // Without a pin, torch was built for the copy that its own search path leads to.
  [[nodiscard]] std::string own_cudnn() const {
    auto map = libraries::load_framework(survey_.loader, survey_.python(), {});
    const auto parts = load_cudnn(survey_, map);
    const bool is_own =
        !parts.empty() && parts.front().library->by <= FoundBy::runpath && survey_.stack.framework.starts_with("torch");
    return is_own ? parts.front().version : "";
  }

  [[nodiscard]] Loading load(const Environment& env) const {
    Loading loading{libraries::load_framework(survey_.loader, survey_.python(), env)};
    if (auto fault = check_linking(survey_, loading.map)) loading.faults.push_back(std::move(*fault));
    const auto parts = load_cudnn(survey_, loading.map);
    loading.cudnn = running_version(parts);
    append(loading.faults, judge_cudnn(survey_, loading.map, parts, wanted_cudnn_));
    if (auto finding = check_cublas(survey_, loading.map)) loading.faults.push_back({std::move(*finding)});
    return loading;
  }

  // Puts the job's own copies of the first fault's suspects in front, if that cures it and changes nothing else.
  bool repair(Loading& loading) {
    auto& fault = *loading.first_proven();
    const auto copies = own_copies(fault);
    if (copies.empty()) return false;
    const auto& example = copies.begin()->second;
    fault.finding.message += text(". The job's own is {}", example.string());
    const auto directory = holder_of(copies);
    if (directory.empty()) return false;
    auto repaired = load(with_first(runtime_.env, directory));
    const auto* left = repaired.first_proven();
    const bool is_cured = left == nullptr || left->suspects.front().label() != fault.suspects.front().label();
    if (!is_cured || changes_others(loading.map, repaired.map, fault, copies)) return false;
    if (!survey_.request.job.repair) {
      fault.finding = proven(fault.finding);
      runtime_.findings.push_back(
          {"cuda_compat.not_repaired", Severity::note, text("putting {} first would work", example.string())});
      return false;
    }
    runtime_.env = with_first(runtime_.env, directory);
    runtime_.repairs.push_back({ChangeAction::prepend, "LD_LIBRARY_PATH", directory, fault.finding.message});
    runtime_.findings.push_back(
        {"cuda_compat.repaired", Severity::note,
         text("repaired the workers' library path: {}, and it now comes first", fault.finding.message)});
    return true;
  }

  // By soname: what would load in place of the suspects that come from the library path.
  [[nodiscard]] std::map<std::string, fs::path> own_copies(const LibraryFault& fault) const {
    auto shadows = fault.suspects;
    std::erase_if(shadows, std::not_fn(is_shadowing));
    if (shadows.empty()) return {};
    const auto own = load(without_entries(runtime_.env, collect(shadows, &Loaded::entry)));
    std::map<std::string, fs::path> copies;
    for (const auto& shadow : shadows) {
      const auto* copy = own.map.find(shadow.label());
      if (copy == nullptr) continue;
      // Either a dependency is too old to have the symbol, or the library that wants it is too new.
      if (!fault.symbol.empty() && copy->file->defines(fault.symbol)) return {{shadow.label(), shown_path(copy->path)}};
      if (fault.symbol.empty() || shadow.file == fault.suspects.front().file)
        copies[shadow.label()] = shown_path(copy->path);
    }
    return copies;
  }

  // Their own directory when it has nothing else, as a wheel's has, since their $ORIGIN then stays right. Else links.
  [[nodiscard]] std::string holder_of(const std::map<std::string, fs::path>& copies) const {
    const auto directory = copies.begin()->second.parent_path();
    const auto family = copies.begin()->first.substr(0, copies.begin()->first.find_first_of("._"));
    const bool all_there =
        std::ranges::all_of(copies, [&](const auto& copy) { return copy.second.parent_path() == directory; });
    if (all_there && std::ranges::all_of(list_directory(directory), [&](const auto& name) {
          return name.starts_with(family) || !contains(name, ".so");
        }))
      return directory;
    if (survey_.request.scratch.empty()) return "";
    const auto links = make_unique_directory(survey_.request.scratch, "libraries-");
    for (const auto& [name, path] : copies) fs::create_symlink(path, links / name);
    return links;
  }

  static bool changes_others(const LinkMap& before, const LinkMap& after, const LibraryFault& fault,
                             const std::map<std::string, fs::path>& copies) {
    for (std::size_t place = 0; place < before.size(); ++place) {
      const auto name = before[place].label();
      const auto* now = after.find(name);
      // cuDNN's parts follow the one that opens them.
      const bool may_change =
          copies.contains(name) || (fault.symbol.empty() && find_by(fault.suspects, &Loaded::label, name) != nullptr);
      if (now != nullptr && !may_change && !now->file->is_same_file(*before[place].file)) return true;
    }
    return false;
  }

  const Survey& survey_;
  std::string wanted_cudnn_;
  Runtime runtime_;
};

}  // namespace

std::string describe_fault(const LinkFault& fault) {
  if (fault.kind == LinkFault::Kind::library) return text("needs {}, which the loader will not find", fault.name);
  if (fault.kind == LinkFault::Kind::version)
    return text("needs version {} of {}, which lacks it", fault.name, describe(*fault.provider));
  const auto readable = libraries::demangle(fault.name);
  return text("needs {}, which no loaded library defines",
              readable == fault.name ? readable : text("{} ({})", readable, fault.name));
}

Runtime check_runtime(const Survey& survey) { return RuntimeCheck(survey).run(); }

}  // namespace gpulaunch::cuda_compat
