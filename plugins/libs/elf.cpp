#include "plugins/libs/elf.hpp"

#include <cxxabi.h>
#include <elf.h>

#include <memory>

#include "launcher/sdk/values.hpp"

namespace gpulaunch::libraries {
namespace {

#if defined(__aarch64__)
constexpr int this_machine = EM_AARCH64;
#else
constexpr int this_machine = EM_X86_64;
#endif

// A damaged chain of records could otherwise go round for ever.
constexpr int longest_chain = 4096;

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
    if (segment.p_type == PT_LOAD && address >= segment.p_vaddr && address - segment.p_vaddr < segment.p_filesz)
      return bytes_from(image, segment.p_offset + (address - segment.p_vaddr));
  }
  return {};
}

// Calls `visit` with each record of a list that is linked by offsets, and with the bytes from its start.
template <class Record, class Visit>
void follow_chain(std::string_view bytes, std::uint32_t Record::* next, Visit visit) {
  for (int left = longest_chain; left > 0; --left) {
    const auto record = record_at<Record>(bytes, 0);
    if (!record) return;
    visit(*record, bytes);
    if (*record.*next == 0) return;
    bytes = bytes_from(bytes, *record.*next);
  }
}

class GnuHashTable {
 public:
  explicit GnuHashTable(std::string_view bytes) : bytes_(bytes) {}

  [[nodiscard]] std::uint32_t buckets() const { return word(0); }
  // The symbols before it are not in the table, and the undefined ones are among them.
  [[nodiscard]] std::uint32_t first_hashed() const { return word(1); }
  [[nodiscard]] std::uint32_t bucket(std::uint32_t index) const { return word(buckets_at() + index); }
  // A symbol's hash, with the lowest bit set at the end of a chain. So is anything past the end of the table.
  [[nodiscard]] std::uint32_t link(std::uint32_t symbol) const {
    return record_at<std::uint32_t>(bytes_, 4 * (buckets_at() + buckets() + (symbol - first_hashed()))).value_or(1);
  }
  [[nodiscard]] bool is_whole() const { return buckets() > 0 && 4 * (buckets_at() + buckets()) <= bytes_.size(); }

 private:
  [[nodiscard]] std::uint32_t word(std::uint64_t index) const {
    return record_at<std::uint32_t>(bytes_, 4 * index).value_or(0);
  }
  [[nodiscard]] std::uint64_t buckets_at() const { return 4 + 2 * std::uint64_t{word(2)}; }

  std::string_view bytes_;
};

std::uint32_t sysv_hash_of(std::string_view name) {
  std::uint32_t sum = 0;
  for (const unsigned char letter : name) {
    sum = (sum << 4U) + letter;
    sum = (sum ^ ((sum & 0xf0000000U) >> 24U)) & 0x0fffffffU;
  }
  return sum;
}

}  // namespace

Symbol::Symbol(std::string_view mangled) : name(mangled) {
  for (const unsigned char letter : name) gnu_hash = gnu_hash * 33 + letter;
}

ElfFile::ElfFile(const fs::path& path) : ElfFile(MappedFile(path), std::nullopt) {}

ElfFile::ElfFile(MappedFile file, std::optional<std::string_view> image)
    : file_(std::move(file)), image_(image.value_or(file_.bytes())) {
  if (image || file_.exists()) state_ = parse();
}

ElfState ElfFile::parse() {
  if (!image_.starts_with(ELFMAG)) {
    const auto start = image_.substr(0, 1024);
    return contains(start, "INPUT") || contains(start, "GROUP") ? ElfState::foreign : ElfState::damaged;
  }
  const auto header = record_at<Elf64_Ehdr>(image_, 0);
  if (!header) return ElfState::damaged;
  if (image_[EI_CLASS] == ELFCLASS32 || header->e_machine != this_machine) return ElfState::foreign;
  const auto segments = records_at<Elf64_Phdr>(image_, header->e_phoff, header->e_phnum);
  const auto* dynamic = find_by(segments, &Elf64_Phdr::p_type, Elf64_Word{PT_DYNAMIC});
  const bool is_cut = std::ranges::any_of(segments, [&](const Elf64_Phdr& segment) {
    return segment.p_type == PT_LOAD && bytes_from(image_, segment.p_offset).size() < segment.p_filesz;
  });
  if (dynamic == nullptr || is_cut) return ElfState::damaged;

  const auto entries = records_at<Elf64_Dyn>(image_, dynamic->p_offset, dynamic->p_filesz / sizeof(Elf64_Dyn));
  const auto table = [&](Elf64_Sxword tag) {
    const auto* entry = find_by(entries, &Elf64_Dyn::d_tag, tag);
    return entry != nullptr ? bytes_at(image_, segments, entry->d_un.d_ptr) : std::string_view();
  };
  strings_ = table(DT_STRTAB);
  symbols_ = table(DT_SYMTAB);
  gnu_hash_ = table(DT_GNU_HASH);
  sysv_hash_ = table(DT_HASH);
  version_needs_ = table(DT_VERNEED);
  version_definitions_ = table(DT_VERDEF);
  if (strings_.empty() || (!gnu_hash_.empty() && !GnuHashTable(gnu_hash_).is_whole())) return ElfState::damaged;
  for (const auto& entry : entries) {
    if (entry.d_tag == DT_NULL) break;
    if (!has(std::array{DT_NEEDED, DT_SONAME, DT_RPATH, DT_RUNPATH}, entry.d_tag)) continue;
    if (entry.d_un.d_val >= strings_.size()) return ElfState::damaged;
    const auto value = string_at(strings_, entry.d_un.d_val);
    if (entry.d_tag == DT_NEEDED) needed_.push_back(value);
    if (entry.d_tag == DT_SONAME) soname_ = value;
    if (entry.d_tag == DT_RPATH) rpath_ = value;
    if (entry.d_tag == DT_RUNPATH) runpath_ = value;
  }
  return ElfState::loadable;
}

std::string_view ElfFile::section(std::string_view name) const {
  const auto header = record_at<Elf64_Ehdr>(image_, 0);
  if (!header || state_ != ElfState::loadable) return {};
  const auto sections = records_at<Elf64_Shdr>(image_, header->e_shoff, header->e_shnum);
  if (header->e_shstrndx >= sections.size()) return {};
  const auto content = [&](const Elf64_Shdr& entry) {
    return bytes_from(image_, entry.sh_offset).substr(0, entry.sh_size);
  };
  const auto names = content(sections[header->e_shstrndx]);
  const auto* found = find_by(sections, [&](const Elf64_Shdr& entry) { return string_at(names, entry.sh_name); }, name);
  return found != nullptr ? content(*found) : std::string_view();
}

std::optional<std::string_view> ElfFile::defined_name(std::uint32_t index) const {
  const auto symbol = record_at<Elf64_Sym>(symbols_, std::uint64_t{index} * sizeof(Elf64_Sym));
  if (!symbol || symbol->st_shndx == SHN_UNDEF || ELF64_ST_BIND(symbol->st_info) == STB_LOCAL) return std::nullopt;
  return string_at(strings_, symbol->st_name);
}

bool ElfFile::defines(const Symbol& wanted) const {
  const auto& [symbol, hash] = wanted;
  if (const GnuHashTable table(gnu_hash_); table.is_whole()) {
    for (auto index = table.bucket(hash % table.buckets()); index != 0 && index >= table.first_hashed(); ++index) {
      const auto link = table.link(index);
      if ((link | 1U) == (hash | 1U) && defined_name(index) == symbol) return true;
      if ((link & 1U) != 0) break;
    }
    return false;
  }
  const auto word = [&](std::uint64_t index) { return record_at<std::uint32_t>(sysv_hash_, 4 * index).value_or(0); };
  const std::uint64_t buckets = word(0);
  auto index = buckets == 0 ? 0 : word(2 + sysv_hash_of(symbol) % buckets);
  for (int left = longest_chain; index != 0 && left > 0; index = word(2 + buckets + index), --left) {
    if (defined_name(index) == symbol) return true;
  }
  return false;
}

// No field gives it, so it is the end of the hash table.
std::uint32_t ElfFile::symbol_count() const {
  const GnuHashTable table(gnu_hash_);
  auto count = record_at<std::uint32_t>(sysv_hash_, 4).value_or(0);
  if (count == 0 && table.is_whole()) {
    for (std::uint32_t index = 0; index < table.buckets(); ++index) count = std::max(count, table.bucket(index));
    for (bool ended = count == 0; !ended; ++count) ended = (table.link(count) & 1U) != 0;
    count = std::max(count, table.first_hashed());
  }
  return std::min<std::size_t>(count, symbols_.size() / sizeof(Elf64_Sym));
}

std::vector<std::string_view> ElfFile::defined_symbols() const {
  std::vector<std::string_view> names;
  for (std::uint32_t index = 1, count = symbol_count(); index < count; ++index) {
    if (const auto name = defined_name(index)) names.push_back(*name);
  }
  return names;
}

std::vector<std::string_view> ElfFile::required_symbols() const {
  std::vector<std::string_view> names;
  const auto count = gnu_hash_.empty() ? symbol_count() : GnuHashTable(gnu_hash_).first_hashed();
  for (std::uint64_t index = 1; index < count; ++index) {
    const auto symbol = record_at<Elf64_Sym>(symbols_, index * sizeof(Elf64_Sym));
    if (!symbol) break;
    if (symbol->st_shndx == SHN_UNDEF && ELF64_ST_BIND(symbol->st_info) == STB_GLOBAL)
      names.push_back(string_at(strings_, symbol->st_name));
  }
  return names;
}

std::vector<NeededVersion> ElfFile::needed_versions() const {
  std::vector<NeededVersion> versions;
  follow_chain(version_needs_, &Elf64_Verneed::vn_next, [&](const Elf64_Verneed& need, std::string_view at) {
    follow_chain(bytes_from(at, need.vn_aux), &Elf64_Vernaux::vna_next,
                 [&](const Elf64_Vernaux& version, std::string_view /*at*/) {
                   if ((version.vna_flags & VER_FLG_WEAK) == 0 && versions.size() < longest_chain)
                     versions.push_back({string_at(strings_, need.vn_file), string_at(strings_, version.vna_name)});
                 });
  });
  return versions;
}

bool ElfFile::offers_version(std::string_view version) const {
  bool found = version_definitions_.empty();
  follow_chain(version_definitions_, &Elf64_Verdef::vd_next, [&](const Elf64_Verdef& definition, std::string_view at) {
    const auto name = record_at<Elf64_Verdaux>(at, definition.vd_aux);
    found = found || (name && string_at(strings_, name->vda_name) == version);
  });
  return found;
}

std::string demangle(std::string_view symbol) {
  std::string mangled(symbol);
  const std::unique_ptr<char, void (*)(void*)> name(
      symbol.starts_with("_Z") ? abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr) : nullptr, std::free);
  if (!name) return mangled;
  return replace_all(name.get(), "basic_string<char, std::char_traits<char>, std::allocator<char> >", "string");
}

}  // namespace gpulaunch::libraries
