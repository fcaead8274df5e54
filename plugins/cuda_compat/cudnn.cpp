#include "plugins/cuda_compat/cudnn.hpp"

#include "launcher/sdk/machine.hpp"
#include "launcher/sdk/probe.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/cuda_compat/version.hpp"
#include "plugins/libs/frameworks.hpp"

namespace gpulaunch::cuda_compat {
namespace {

constexpr auto cudnn_load_timeout = 10s;
constexpr const char* cudnn_front = "libcudnn.so.";

// The first three numbers.
std::string short_version(std::string_view version) {
  auto numbers = split(version, '.');
  numbers.resize(std::min<std::size_t>(numbers.size(), 3));
  return join(numbers, ".");
}

// From 9 on, the front library passes this call to the graph library, wherever that is found. So that one is asked.
std::string ask_version(const fs::path& directory, const std::string& major) {
  const auto graph = directory / ("libcudnn_graph.so." + major);
  const auto library = path_exists(graph) ? graph : directory / (cudnn_front + major);
  if (!path_exists(library)) return "";
  Subprobe asking([&](JsonLines& parent) {
    parent.send(reinterpret_cast<std::size_t (*)()>(SharedLibrary(library).symbol("cudnnGetVersion"))());
  });
  const auto code = asking.lines().receive(Clock::now() + cudnn_load_timeout).value_or(0).get<std::size_t>();
  const std::size_t per_major = code < 10000 ? 1000 : 10000;
  return code == 0 ? "" : text("{}.{}.{}", code / per_major, code % per_major / 100, code % 100);
}

// A release opens only the parts that it knows, and it names them among its constants.
Strings parts_named_by(const Loaded& opener) {
  constexpr std::string_view lead = "libcudnn_";
  const auto constants = opener.file->section(".rodata");
  Strings stems;
  for (auto at = constants.find(lead); at != std::string_view::npos; at = constants.find(lead, at + 1)) {
    const std::string name(libraries::string_at(constants, at));
    if (matches_pattern("libcudnn_*.so*", name) && !contains(name, " "))
      add_once(stems, name.substr(0, name.find('.')));
  }
  return stems;
}

Strings parts_beside(const Loaded& library) {
  Strings stems;
  for (const auto& name : list_directory(real_path(library.path).parent_path())) {
    if (matches_pattern("libcudnn_*.so.*", name)) add_once(stems, name.substr(0, name.find('.')));
  }
  return stems;
}

class CudnnLoader {
 public:
  CudnnLoader(const Survey& survey, LinkMap& map, const Loaded& front)
      : survey_(survey), map_(map), major_(split(front.label(), '.').at(2)) {
    parts_.push_back({&front, version_of(front)});
  }

  std::vector<CudnnPart> load() {
    const auto front = parts_.front();
    // Before the others, which then bind to this copy of it.
    const auto graph = major_ == "8" ? std::nullopt : open_part(front, "libcudnn_graph");
    for (const auto& stem : parts_named_by(*front.library)) open_part(front, stem);
    auto engines = graph ? parts_named_by(*graph->library) : Strings();
    if (engines.empty()) {
      // Where the libraries do not say: those of the same install, and the one that some wheels lack.
      engines = parts_beside(*front.library);
      engines.emplace_back("libcudnn_engines_tensor_ir");
    }
    for (const auto& stem : engines) open_part(graph.value_or(front), stem);
    return std::move(parts_);
  }

 private:
  // It tries .so.9.10.2, .so.9.10 and .so.9, so a fully versioned file beats an earlier one on the path.
  std::optional<CudnnPart> open_part(const CudnnPart& opener, const std::string& stem) {
    auto numbers = split(opener.version.empty() || major_ == "8" ? major_ : opener.version, '.');
    for (; !numbers.empty(); numbers.pop_back()) {
      const auto* library = map_.open(text("{}.so.{}", stem, join(numbers, ".")), opener.library);
      if (library == nullptr) continue;
      const auto* known = find_by(parts_, &CudnnPart::library, library);
      return known != nullptr ? *known : parts_.emplace_back(CudnnPart{library, version_of(*library)});
    }
    return std::nullopt;
  }

  std::string version_of(const Loaded& library) {
    if (auto version = installed_version(survey_, library.path); !version.empty()) return short_version(version);
    const auto directory = real_path(library.path).parent_path();
    if (!asked_.contains(directory)) asked_[directory] = ask_version(directory, major_);
    return asked_[directory];
  }

  const Survey& survey_;
  LinkMap& map_;
  std::string major_;
  std::vector<CudnnPart> parts_;
  std::map<fs::path, std::string> asked_;
};

const CudnnPart& main_part(const std::vector<CudnnPart>& parts) {
  return parts.size() > 1 && parts[1].library->label().starts_with("libcudnn_graph") ? parts[1] : parts[0];
}

fs::path directory_of(const CudnnPart& part) { return real_path(part.library->path).parent_path(); }

bool are_one_release(const CudnnPart& a, const CudnnPart& b) {
  return a.version.empty() || b.version.empty() ? directory_of(a) == directory_of(b) : a.version == b.version;
}

std::string describe_part(const CudnnPart& part) {
  return text("{} ({}, {})", shown_path(part.library->path), part.version.empty() ? "of unknown version" : part.version,
              part.library->origin());
}

std::string cure_for(const Loaded& foreign, const std::string& otherwise) {
  if (foreign.by == FoundBy::preload) return "take it out of LD_PRELOAD";
  return foreign.by == FoundBy::library_path ? text("take {} off LD_LIBRARY_PATH", foreign.entry) : otherwise;
}

// torch compares the major and the minor version when Python code first asks about cuDNN.
bool torch_refuses(const std::string& running, const std::string& wanted) {
  const auto has = Version::parse(running);
  const auto needs = Version::parse(wanted);
  return has && needs && (has->release[0] != needs->release[0] || has->release[1] < needs->release[1]);
}

std::optional<Finding> check_nvrtc(const Survey& survey, LinkMap map, const std::vector<CudnnPart>& parts) {
  const auto nvrtc = "libnvrtc.so." + survey.stack.cuda.substr(0, survey.stack.cuda.find('.'));
  // CUDA 11's is libnvrtc.so.11.2, and cuDNN 8 has it linked in or does without.
  if (natural_less(survey.stack.cuda, "12") || parts.front().library->label().starts_with("libcudnn.so.8"))
    return std::nullopt;
  if (std::ranges::any_of(parts, [&](const CudnnPart& part) { return map.open(nvrtc, part.library) != nullptr; }) ||
      !libraries::find_in_wheels(survey.python(), nvrtc).empty())
    return std::nullopt;
  return Finding{"cuda_compat.nvrtc_missing", Severity::warning,
                 text("cuDNN compiles kernels with {}, which is nowhere on the library path. Attention will fail with "
                      "\"No valid engine configs\"",
                      nvrtc),
                 "install NVRTC: the nvidia-cuda-nvrtc wheel for this CUDA, or the cuda-nvrtc package in the image"};
}

// It opens the cuDNN under these variables by path, beside the one that torch has loaded.
std::optional<Finding> check_second_cudnn(const Survey& survey, const CudnnPart& loaded) {
  const auto& env = survey.request.env;
  const auto* variable = value_of(env, "CUDNN_HOME").empty() ? "CUDNN_PATH" : "CUDNN_HOME";
  const auto home = value_of(env, variable);
  if (home.empty() || survey.installed.find("transformer-engine") == nullptr) return std::nullopt;
  for (const auto& library : Tree().glob(fs::path(home) / "lib*/libcudnn.so*")) {
    const auto version = short_version(installed_version(survey, library));
    if (version.empty() || loaded.version.empty() || version == loaded.version) continue;
    return Finding{"cuda_compat.libraries_mixed", Severity::warning,
                   text("{} makes Transformer Engine load cuDNN {} from {}, beside {}", variable, version, library,
                        describe_part(loaded)),
                   text("unset {}, or point it at that one", variable)};
  }
  return std::nullopt;
}

}  // namespace

std::string installed_version(const Survey& survey, const fs::path& library) {
  const auto file = real_path(library);
  const auto name = file.filename().string();
  if (matches_pattern("*.so.*.*.*", name)) return name.substr(name.find(".so.") + 4);
  const auto* wheel = survey.installed.owner_of(file);
  return wheel != nullptr && wheel->name.starts_with("nvidia-") ? wheel->version : "";
}

std::vector<CudnnPart> load_cudnn(const Survey& survey, LinkMap& map) {
  const auto* front = map.find_stem(cudnn_front);
  return front != nullptr ? CudnnLoader(survey, map, *front).load() : std::vector<CudnnPart>();
}

std::string running_version(const std::vector<CudnnPart>& parts) {
  return parts.empty() ? "" : main_part(parts).version;
}

std::string wanted_cudnn(const Survey& survey) {
  if (!survey.stack.framework.starts_with("torch")) return "";
  const auto* torch = survey.installed.find("torch");
  if (auto pinned = torch != nullptr ? torch->pin_on("nvidia-cudnn*") : ""; !pinned.empty())
    return short_version(pinned);
  // PREFIX/lib/pythonX.Y/site-packages/torch
  const auto conda = real_path(fs::path(survey.python().torch->directory) / "../../../../conda-meta");
  for (const auto& name : list_directory(conda)) {
    const auto record =
        matches_any({"libtorch-[0-9]*.json", "pytorch-[0-9]*.json"}, name) ? read_file(conda / name).value_or("") : "";
    constexpr std::string_view lead = "cudnn >=";
    if (const auto at = record.find(lead); at != std::string::npos)
      return short_version(record.substr(at + lead.size(), record.find_first_of(",\"", at) - at - lead.size()));
  }
  return "";
}

std::vector<LibraryFault> judge_cudnn(const Survey& survey, const LinkMap& map, const std::vector<CudnnPart>& parts,
                                      const std::string& wanted) {
  if (parts.empty()) return {};
  std::vector<LibraryFault> faults;
  const auto suspects = collect(parts, [](const CudnnPart& part) { return *part.library; });
  const auto& main = main_part(parts);
  // The front library of 9 only passes calls on, so it may differ from a whole set of others.
  const auto first = parts.begin() + (&main != parts.data() && parts.size() > 2 ? 1 : 0);
  const auto odd =
      std::find_if(first, parts.end(), [&](const CudnnPart& part) { return !are_one_release(part, *first); });
  if (torch_refuses(main.version, wanted) &&
      value_of(survey.request.env, "PYTORCH_SKIP_CUDNN_COMPATIBILITY_CHECK") != "1") {
    faults.push_back(
        {{"cuda_compat.cudnn_too_old", survey.severity(),
          text("{} was built for cuDNN {}, and would load {}", survey.framework(), wanted, describe_part(main)),
          cure_for(*main.library, text("install cuDNN {}", wanted))},
         suspects});
  } else if (odd != parts.end()) {
    const auto& foreign = are_one_release(*odd, parts.front()) ? *first : *odd;
    const auto& native = &foreign == &*odd ? *first : *odd;
    faults.push_back(
        {{"cuda_compat.cudnn_mixed", survey.severity(),
          text("cuDNN would be put together from two releases: {} beside {}", describe_part(foreign),
               describe_part(native)),
          cure_for(*foreign.library,
                   "remove that other cuDNN from the image, or install a cuDNN for the job that has this part")},
         suspects});
  }
  for (const auto& finding : {check_nvrtc(survey, map, parts), check_second_cudnn(survey, main)}) {
    if (finding) faults.push_back({*finding});
  }
  return faults;
}

}  // namespace gpulaunch::cuda_compat
