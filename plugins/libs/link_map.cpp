#include "plugins/libs/link_map.hpp"

#include "launcher/sdk/values.hpp"

namespace gpulaunch::libraries {

std::string Loaded::label() const {
  return file->soname().empty() ? path.filename().string() : std::string(file->soname());
}

LinkMap::LinkMap(Loader& loader, const Environment& env, const fs::path& program)
    : loader_(&loader), library_path_(value_of(env, "LD_LIBRARY_PATH")) {
  // Only for the program itself does the kernel resolve links.
  const auto executable = real_path(program);
  program_.own = OwnPaths::of(loader.file(executable), executable, {});
  for (const auto& entry : preloaded_libraries(env)) {
    const auto place = size();
    open(entry);
    if (size() > place) loaded_[place]->by = FoundBy::preload;
  }
  if (!executable.empty()) open(executable);
  program_size_ = size();
}

const Loaded* LinkMap::add(const std::string& name, const Loaded* requester) {
  if (const auto* known = find(name)) return known;
  const auto& asker = requester != nullptr ? requester->own : program_.own;
  auto found = loader_->search(name, library_path_, asker, 1);
  if (const auto path = found.empty() && last_resort_ ? last_resort_(name) : fs::path(); !path.empty())
    found = loader_->search(path.native(), "", {}, 1);
  if (found.empty()) return nullptr;
  const auto& file = loader_->file(found.front().path);
  for (const auto& known : loaded_) {
    if (known->file->is_same_file(file)) return known.get();
  }
  return loaded_
      .emplace_back(std::make_shared<Loaded>(
          Loaded{found.front(), name, &file, OwnPaths::of(file, found.front().path, asker.rpath)}))
      .get();
}

const Loaded* LinkMap::open(const std::string& name, const Loaded* requester) {
  auto place = size();
  const auto* opened = add(name, requester);
  // Breadth first, which decides whose search path finds a library that several need.
  for (; place < size(); ++place) {
    const auto library = loaded_[place];
    for (const auto needed : library->file->needed()) {
      if (add(std::string(needed), library.get()) == nullptr) library->missing.emplace_back(needed);
    }
  }
  return opened;
}

const Loaded* LinkMap::find(std::string_view name) const {
  const auto found = std::ranges::find_if(
      loaded_, [&](const auto& library) { return library->name == name || library->file->soname() == name; });
  return found != loaded_.end() ? found->get() : nullptr;
}

const Loaded* LinkMap::find_stem(std::string_view stem) const {
  const auto found =
      std::ranges::find_if(loaded_, [&](const auto& library) { return library->label().starts_with(stem); });
  return found != loaded_.end() ? found->get() : nullptr;
}

bool LinkMap::defines(std::string_view name) const {
  const Symbol symbol(name);
  return std::ranges::any_of(loaded_, [&](const auto& library) { return library->file->defines(symbol); });
}

std::vector<LinkFault> LinkMap::faults(std::size_t from) const {
  std::vector<LinkFault> found;
  for (auto place = from; place < size(); ++place) {
    const auto* subject = loaded_[place].get();
    for (const auto& name : subject->missing) found.push_back({LinkFault::Kind::library, subject, name});
    for (const auto& [library, version] : subject->file->needed_versions()) {
      const auto* provider = find(library);
      if (provider != nullptr && !provider->file->offers_version(version))
        found.push_back({LinkFault::Kind::version, subject, std::string(version), provider});
    }
    for (const auto symbol : subject->file->required_symbols()) {
      if (!symbol.starts_with("Py") && !symbol.starts_with("_Py") && !defines(symbol))
        found.push_back({LinkFault::Kind::symbol, subject, std::string(symbol)});
    }
  }
  return found;
}

}  // namespace gpulaunch::libraries
