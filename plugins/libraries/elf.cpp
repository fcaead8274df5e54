#include "plugins/libraries/elf.hpp"

#include <elf.h>

#include <array>
#include <cstring>

#include "launcher/base/ranges.hpp"
#include "plugins/libraries/mapped_file.hpp"

namespace gpulaunch::libraries {
namespace {

#if defined(__aarch64__)
constexpr int this_machine = EM_AARCH64;
#else
constexpr int this_machine = EM_X86_64;
#endif

// Empty unless all of them are inside the image.
template <class Record>
std::vector<Record> records_at(std::string_view image, std::uint64_t offset, std::uint64_t count) {
  if (offset > image.size() || count == 0 || count > (image.size() - offset) / sizeof(Record)) return {};
  std::vector<Record> records(count);
  std::memcpy(records.data(), image.data() + offset, count * sizeof(Record));
  return records;
}

// The rest of the image, from where an address is loaded from.
std::string_view bytes_at(std::string_view image, const std::vector<Elf64_Phdr>& segments, std::uint64_t address) {
  for (const auto& segment : segments) {
    if (segment.p_type != PT_LOAD || address < segment.p_vaddr || address - segment.p_vaddr >= segment.p_filesz)
      continue;
    return image.substr(std::min<std::uint64_t>(segment.p_offset + (address - segment.p_vaddr), image.size()));
  }
  return {};
}

}  // namespace

std::optional<DynamicInfo> parse_dynamic_info(std::string_view image) {
  const auto headers = records_at<Elf64_Ehdr>(image, 0, 1);
  if (headers.empty() || !image.starts_with(ELFMAG) || image[EI_CLASS] != ELFCLASS64 ||
      headers[0].e_machine != this_machine) {
    return std::nullopt;
  }
  const auto segments = records_at<Elf64_Phdr>(image, headers[0].e_phoff, headers[0].e_phnum);
  const auto* dynamic = find_by(segments, &Elf64_Phdr::p_type, Elf64_Word{PT_DYNAMIC});
  if (dynamic == nullptr) return std::nullopt;
  const auto entries = records_at<Elf64_Dyn>(image, dynamic->p_offset, dynamic->p_filesz / sizeof(Elf64_Dyn));
  const auto* table = find_by(entries, &Elf64_Dyn::d_tag, DT_STRTAB);
  const auto strings = table != nullptr ? bytes_at(image, segments, table->d_un.d_ptr) : std::string_view();
  if (strings.empty()) return std::nullopt;

  DynamicInfo info;
  for (const auto& entry : entries) {
    if (entry.d_tag == DT_NULL) break;
    if (!has(std::array{DT_NEEDED, DT_SONAME, DT_RPATH, DT_RUNPATH}, entry.d_tag)) continue;
    const auto end = strings.find('\0', entry.d_un.d_val);
    if (end == std::string_view::npos) return std::nullopt;
    const std::string value(strings.substr(entry.d_un.d_val, end - entry.d_un.d_val));
    if (entry.d_tag == DT_NEEDED) info.needed.push_back(value);
    if (entry.d_tag == DT_SONAME) info.soname = value;
    if (entry.d_tag == DT_RPATH) info.rpath = value;
    if (entry.d_tag == DT_RUNPATH) info.runpath = value;
  }
  return info;
}

std::optional<DynamicInfo> read_dynamic_info(const fs::path& path) {
  return parse_dynamic_info(MappedFile(path).bytes());
}

std::string_view section_of(std::string_view image, std::string_view name) {
  const auto headers = records_at<Elf64_Ehdr>(image, 0, 1);
  if (headers.empty() || !image.starts_with(ELFMAG)) return {};
  const auto sections = records_at<Elf64_Shdr>(image, headers[0].e_shoff, headers[0].e_shnum);
  if (headers[0].e_shstrndx >= sections.size()) return {};
  const auto content = [&](const Elf64_Shdr& section) {
    return image.substr(std::min<std::uint64_t>(section.sh_offset, image.size()), section.sh_size);
  };
  const auto names = content(sections[headers[0].e_shstrndx]);
  for (const auto& section : sections) {
    const auto rest = names.substr(std::min<std::size_t>(section.sh_name, names.size()));
    if (rest.substr(0, rest.find('\0')) == name) return content(section);
  }
  return {};
}

}  // namespace gpulaunch::libraries
