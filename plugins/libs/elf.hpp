// Reads a shared library's dynamic tables, trusting nothing in it.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plugins/libs/mapped_file.hpp"

namespace gpulaunch::libraries {

// Nothing unless all of it is inside the bytes.
template <class Record>
std::optional<Record> record_at(std::string_view bytes, std::uint64_t offset) {
  if (offset > bytes.size() || bytes.size() - offset < sizeof(Record)) return std::nullopt;
  Record record{};
  std::memcpy(&record, bytes.data() + offset, sizeof record);
  return record;
}

// Empty past the end.
inline std::string_view bytes_from(std::string_view bytes, std::uint64_t offset) {
  return bytes.substr(std::min<std::uint64_t>(offset, bytes.size()));
}

inline std::string_view string_at(std::string_view bytes, std::uint64_t offset) {
  bytes = bytes_from(bytes, offset);
  return bytes.substr(0, bytes.find('\0'));
}

enum class ElfState {
  absent,
  foreign,  // for another processor, or a linker script. The loader passes over these
  damaged,
  loadable,
};

// A name with its hash, since one name is looked for in dozens of libraries.
struct Symbol {
  explicit Symbol(std::string_view mangled);
  std::string_view name;
  std::uint32_t gnu_hash = 5381;
};

struct NeededVersion {
  std::string_view library;
  std::string_view version;
};

// Views into it last as long as it does.
class ElfFile {
 public:
  explicit ElfFile(const fs::path& path);
  // The bytes must outlive it.
  static ElfFile from_bytes(std::string_view image) { return {MappedFile({}), image}; }

  [[nodiscard]] ElfState state() const { return state_; }
  explicit operator bool() const { return state_ == ElfState::loadable; }
  [[nodiscard]] bool is_same_file(const ElfFile& other) const { return file_.identity() == other.file_.identity(); }

  [[nodiscard]] std::string_view soname() const { return soname_; }
  [[nodiscard]] const std::vector<std::string_view>& needed() const { return needed_; }
  [[nodiscard]] std::string_view rpath() const { return rpath_; }
  [[nodiscard]] std::string_view runpath() const { return runpath_; }
  // Empty when there is none.
  [[nodiscard]] std::string_view section(std::string_view name) const;

  // Of any kind: weak, data and unique ones bind too.
  [[nodiscard]] bool defines(const Symbol& wanted) const;
  [[nodiscard]] bool defines(std::string_view name) const { return defines(Symbol(name)); }
  [[nodiscard]] std::vector<std::string_view> defined_symbols() const;
  // Without the weak ones, which may stay unresolved.
  [[nodiscard]] std::vector<std::string_view> required_symbols() const;
  [[nodiscard]] std::vector<NeededVersion> needed_versions() const;
  // True also when it has no versions at all, which the loader accepts.
  [[nodiscard]] bool offers_version(std::string_view version) const;

 private:
  ElfFile(MappedFile file, std::optional<std::string_view> image);
  ElfState parse();
  [[nodiscard]] std::uint32_t symbol_count() const;
  [[nodiscard]] std::optional<std::string_view> defined_name(std::uint32_t index) const;

  MappedFile file_;
  std::string_view image_;
  ElfState state_ = ElfState::absent;
  std::string_view soname_;
  std::vector<std::string_view> needed_;
  std::string_view rpath_;
  std::string_view runpath_;
  // Each from its start to the end of the image.
  std::string_view strings_;
  std::string_view symbols_;
  std::string_view gnu_hash_;
  std::string_view sysv_hash_;
  std::string_view version_needs_;
  std::string_view version_definitions_;
};

// The symbol as it is, when it is no C++ name.
std::string demangle(std::string_view symbol);

}  // namespace gpulaunch::libraries
