#include "plugins/cuda_compat/extensions.hpp"

#include "launcher/sdk/machine.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/cuda_compat/gpu_code.hpp"
#include "plugins/cuda_compat/runtime.hpp"
#include "plugins/libs/frameworks.hpp"

namespace gpulaunch::cuda_compat {
namespace {

using libraries::ElfFile;

bool is_torch_library(std::string_view name) {
  return matches_any(
      {"libc10.so", "libc10_*.so", "libtorch.so", "libtorch_cpu.so", "libtorch_cuda*.so", "libtorch_python.so"},
      std::string(name));
}

bool links_against_torch(const ElfFile& file) {
  return std::ranges::any_of(file.needed(), is_torch_library) ||
         std::ranges::any_of(file.required_symbols(), [](std::string_view symbol) {
           return symbol.starts_with("_Z") && is_torch_symbol(symbol);
         });
}

// Another library's absence usually marks an optional module, such as one for each FFmpeg.
bool is_essential_library(const std::string& name) {
  return is_torch_library(name) ||
         matches_any({"libcudart.so*", "libcublas*", "libcudnn*", "libnvrtc*", "libnccl.so*", "libcusparse*",
                      "libcusolver*", "libcufft*", "libcurand*", "libnvJitLink*", "libtransformer_engine*"},
                     name);
}

std::string abi_of_torch(const LinkMap& torch) {
  for (const auto* name : {"libc10.so", "libtorch_cpu.so"}) {
    const auto* library = torch.find_stem(name);
    if (library == nullptr) continue;
    const auto symbols = library->file->defined_symbols();
    for (const auto symbol : symbols) {
      if (auto abi = is_torch_symbol(symbol) ? string_abi_of(symbol) : ""; !abi.empty()) return abi;
    }
  }
  return "";
}

// Builds for several torch or CUDA releases side by side differ only in their digits.
std::string variant_family(std::string path) {
  std::erase_if(path, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  return path;
}

struct Module {
  std::string path;  // from the package's root
  LinkMap map;
  std::vector<LinkFault> faults;
};

class ExtensionCheck {
 public:
  ExtensionCheck(const Survey& survey, const Environment& env)
      : survey_(survey), torch_(libraries::load_torch(survey.loader, survey.python(), env)) {}

  Extensions run() {
    // Against a torch that is not whole, everything would be missing.
    if (torch_.find_stem("libc10.so") == nullptr && torch_.find_stem("libtorch") == nullptr) return {};
    for (auto place = torch_.program_size(); place < torch_.size(); ++place) {
      if (std::ranges::any_of(torch_[place].missing, is_torch_library)) return {};
    }
    found_.torch_abi = abi_of_torch(torch_);
    for (const auto& package : survey_.installed.packages) {
      if (package.name != "torch" && !package.name.starts_with("nvidia-")) check(package);
    }
    return std::move(found_);
  }

 private:
  [[nodiscard]] bool is_for_this_python(const std::string& path) const {
    const auto& suffix = survey_.python().extension_suffix;
    return !contains(fs::path(path).filename().string(), ".cpython-") || suffix.empty() || path.ends_with(suffix);
  }

  void check(const Package& package) {
    // One that brings a libtorch of its own is not built for Python's.
    if (std::ranges::any_of(package.libraries, [](const std::string& path) {
          return matches_any({"*/libc10[.-]*", "*/libtorch_cpu[.-]*"}, path);
        }))
      return;
    std::vector<Module> modules;
    for (const auto& path : package.libraries) {
      if (is_for_this_python(path) && links_against_torch(survey_.loader.file(package.root / path)))
        modules.push_back(load(package, path));
    }
    if (modules.empty()) return;
    found_.versions[package.name] = package.version;
    for (const auto& module : modules) add_once(found_.modules, import_name(module.path));
    for (const auto& module : modules) {
      const auto has_working_variant = std::ranges::any_of(modules, [&](const Module& other) {
        return other.faults.empty() && variant_family(other.path) == variant_family(module.path);
      });
      if (has_working_variant) continue;
      found_.findings.push_back(explain(package, module));
      return;
    }
    auto files =
        collect(package.libraries, [&](const std::string& path) { return &survey_.loader.file(package.root / path); });
    const auto& inventory = survey_.request.inventory;
    if (auto finding =
            check_gpu_code(package.label(), files, inventory.gpus, inventory.driver.cuda_version, Severity::warning))
      found_.findings.push_back(std::move(*finding));
  }

  static std::string import_name(const std::string& path) {
    // Transformer Engine's top level loads only its core.
    if (contains(path, "transformer_engine_torch")) return "transformer_engine.pytorch";
    return path.substr(0, path.find_first_of("/."));
  }

  // A package's Python code loads what its modules cannot find for themselves, from itself or from another package.
  [[nodiscard]] fs::path find_anywhere(std::string_view name, const Package& first) const {
    const auto in = [&](const Package& package) {
      const auto* path =
          find_by(package.libraries, [](const std::string& entry) { return fs::path(entry).filename(); }, name);
      return path != nullptr ? package.root / *path : fs::path();
    };
    auto path = in(first);
    for (const auto& package : survey_.installed.packages) {
      if (path.empty()) path = in(package);
    }
    return path;
  }

  [[nodiscard]] bool is_defined_by_some_package(const std::string& symbol, const Package& own) const {
    return std::ranges::any_of(survey_.installed.packages, [&](const Package& package) {
      return (&package == &own || !is_torch_symbol(symbol)) &&
             std::ranges::any_of(package.libraries, [&](const std::string& path) {
               return survey_.loader.file(package.root / path).defines(symbol);
             });
    });
  }

  [[nodiscard]] Module load(const Package& package, const std::string& path) const {
    Module module{path, torch_};
    module.map.set_last_resort([&](std::string_view name) { return find_anywhere(name, package); });
    module.map.open(package.root / path);
    module.faults = module.map.faults(torch_.size());
    bool some_unknown = find_by(module.faults, &LinkFault::kind, LinkFault::Kind::library) != nullptr;
    for (std::size_t place = 0; place < torch_.size(); ++place)
      some_unknown = some_unknown || !torch_[place].missing.empty();
    std::erase_if(module.faults, [&](const LinkFault& fault) {
      if (fault.kind == LinkFault::Kind::library) return !is_essential_library(fault.name);
      if (fault.kind == LinkFault::Kind::version) return false;
      const bool may_be_the_drivers = matches_any({"cu[A-Z]*", "nvml[A-Z]*"}, fault.name);
      return (!is_torch_symbol(fault.name) && (some_unknown || may_be_the_drivers)) ||
             is_defined_by_some_package(fault.name, package);
    });
    return module;
  }

  [[nodiscard]] Finding explain(const Package& package, const Module& module) const {
    const auto& faults = module.faults;
    const auto torch = "torch " + survey_.python().torch->version;
    const auto is_torchs = [](const LinkFault& fault) {
      return fault.kind == LinkFault::Kind::symbol && is_torch_symbol(fault.name);
    };
    const auto has_other_abi = [&](const LinkFault& fault) {
      return is_torchs(fault) && !has(Strings{"", found_.torch_abi}, string_abi_of(fault.name)) &&
             !found_.torch_abi.empty();
    };
    const auto fails = [&](const LinkFault& fault) {
      const auto file = fault.subject == &module.map[torch_.size()] ? module.path : fault.subject->label();
      const auto more = std::ranges::count(faults, fault.kind, &LinkFault::kind) - 1;
      return text("{} will not load: {} {}{}", package.label(), file, describe_fault(fault),
                  more > 0 ? text(", and {} more", more) : "");
    };
    const auto pinned = package.pin_on("torch");
    const auto built_for =
        pinned.empty() || survey_.python().torch->version.starts_with(pinned) ? "" : "torch " + pinned;
    const auto cure =
        text("install the build of {} for {}{}, or build it from source here with pip's --no-build-isolation",
             package.name, torch, built_for.empty() ? "" : ", or go back to " + built_for);

    const auto& first = *std::ranges::min_element(faults, {}, &LinkFault::kind);
    const auto of_abi = std::ranges::find_if(faults, has_other_abi);
    const auto of_torch = std::ranges::find_if(faults, is_torchs);
    if (of_abi != faults.end() && !is_torch_library(first.name)) {
      return {"cuda_compat.extension_abi", Severity::warning,
              text("{}. It was built with the {} string ABI{}, and {} has the {} one", fails(*of_abi),
                   string_abi_of(of_abi->name), built_for.empty() ? "" : " for " + built_for, torch, found_.torch_abi),
              text("{}. It needs _GLIBCXX_USE_CXX11_ABI={}", cure, found_.torch_abi == "cxx11" ? 1 : 0)};
    }
    if (of_torch != faults.end() && !is_torch_library(first.name)) {
      return {"cuda_compat.extension_torch_version", Severity::warning,
              text("{}. It was built for another torch version than {}{}", fails(*of_torch),
                   survey_.python().torch->version, built_for.empty() ? "" : ": it asks for " + built_for),
              cure};
    }
    return {"cuda_compat.extension_library", Severity::warning,
            text("{}{}", fails(first),
                 is_torch_library(first.name) ? text(". It was built for another kind of torch than {}", torch) : ""),
            cure};
  }

  const Survey& survey_;
  LinkMap torch_;
  Extensions found_;
};

}  // namespace

bool is_torch_symbol(std::string_view symbol) {
  if (!symbol.starts_with("_Z")) return symbol.starts_with("aoti_torch_") || symbol.starts_with("torch_");
  // Past the marks of nesting, constness, vtables and the like, to the first name's length.
  const auto name = libraries::bytes_from(symbol, symbol.find_first_of("0123456789"));
  return symbol.size() - name.size() <= 6 && !symbol.starts_with("_ZNS") && !symbol.starts_with("_ZS") &&
         std::ranges::any_of(std::array{"3c10", "2at", "5torch", "4c10d", "6caffe2"},
                             [&](const char* space) { return name.starts_with(space); });
}

std::string string_abi_of(std::string_view symbol) {
  if (contains(symbol, "cxx11")) return "cxx11";
  if (!contains(symbol, "Ss") && !contains(symbol, "Sb") && !contains(symbol, "basic_")) return "";
  return matches_any({"*std::string[!_]*", "*std::string", "*std::basic_string<*", "*std::basic_*stringstream<*"},
                     libraries::demangle(symbol))
             ? "pre-cxx11"
             : "";
}

Extensions check_extensions(const Survey& survey, const Environment& env) {
  return survey.python().torch ? ExtensionCheck(survey, env).run() : Extensions();
}

}  // namespace gpulaunch::cuda_compat
