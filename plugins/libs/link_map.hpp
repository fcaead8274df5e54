// What a process would have loaded after a series of dlopen calls, worked out from the files alone.
#pragma once

#include <functional>
#include <memory>

#include "plugins/libs/loader.hpp"

namespace gpulaunch::libraries {

struct Loaded : FoundLibrary {
  std::string name;  // as it was asked for
  const ElfFile* file = nullptr;
  OwnPaths own;
  Strings missing;  // of the libraries that it needs

  // Its soname, or else its file's name.
  [[nodiscard]] std::string label() const;
};

// Why a library would not load.
struct LinkFault {
  enum class Kind { library, version, symbol };
  Kind kind = Kind::library;
  const Loaded* subject = nullptr;
  std::string name;
  const Loaded* provider = nullptr;  // that lacks the version
};

// A copy goes on from the same state, and shares the loader, which must outlive both.
class LinkMap {
 public:
  // `program` may be empty.
  LinkMap(Loader& loader, const Environment& env, const fs::path& program);

  // As dlopen from `requester`, or from the program. Null when it is not found.
  const Loaded* open(const std::string& name, const Loaded* requester = nullptr);
  // Where to look for a library that the loader's rules do not find, as a package's own code would have loaded it
  // first.
  void set_last_resort(std::function<fs::path(std::string_view)> find) { last_resort_ = std::move(find); }

  [[nodiscard]] const Loaded* find(std::string_view name) const;
  // The first whose soname starts so.
  [[nodiscard]] const Loaded* find_stem(std::string_view stem) const;
  [[nodiscard]] bool defines(std::string_view name) const;
  [[nodiscard]] std::size_t size() const { return loaded_.size(); }
  [[nodiscard]] const Loaded& operator[](std::size_t place) const { return *loaded_[place]; }
  // How many came with the program.
  [[nodiscard]] std::size_t program_size() const { return program_size_; }
  [[nodiscard]] Loader& loader() const { return *loader_; }

  // Of the libraries from that place on. Any loaded library may supply a symbol, and Python supplies its own.
  [[nodiscard]] std::vector<LinkFault> faults(std::size_t from) const;

 private:
  const Loaded* add(const std::string& name, const Loaded* requester);

  Loader* loader_;
  std::string library_path_;
  std::function<fs::path(std::string_view)> last_resort_;
  std::vector<std::shared_ptr<Loaded>> loaded_;
  Loaded program_;
  std::size_t program_size_ = 0;
};

}  // namespace gpulaunch::libraries
