#include "plugins/libs/fatbin.hpp"

#include "launcher/sdk/values.hpp"
#include "plugins/libs/elf.hpp"

namespace gpulaunch::libraries {
namespace {

constexpr std::uint32_t container_magic = 0xBA55ED50;
constexpr std::size_t most_containers = 256;

struct ContainerHeader {
  std::uint32_t magic;
  std::uint16_t version;
  std::uint16_t header_size;
  std::uint64_t body_size;
};

struct EntryHeader {
  std::uint16_t kind;
  std::uint16_t unknown_1;
  std::uint32_t header_size;
  std::uint64_t payload_size;
  std::uint64_t unknown_2;
  std::uint16_t minor;
  std::uint16_t major;
  std::uint32_t architecture;
  std::uint64_t unknown_3;
  std::uint64_t flags;
};

Container read_entries(std::string_view body) {
  constexpr int ptx_kind = 1;
  constexpr int machine_code_kind = 2;
  constexpr std::uint64_t exact_flag = 0x100000;
  constexpr std::uint64_t family_flag = 0x200000;
  Container container;
  for (auto entry = record_at<EntryHeader>(body, 0); entry && entry->header_size >= sizeof *entry;
       entry = record_at<EntryHeader>(body, 0)) {
    GpuCode code{entry->kind == ptx_kind, static_cast<int>(entry->architecture)};
    if (code.ptx) code.ptx_version = 10 * entry->major + entry->minor;
    if ((entry->flags & family_flag) != 0) code.variant = 'f';
    if ((entry->flags & exact_flag) != 0) code.variant = 'a';
    if (entry->kind == ptx_kind || entry->kind == machine_code_kind) container.push_back(code);
    body = bytes_from(bytes_from(body, entry->header_size), entry->payload_size);
  }
  return container;
}

// Each CUDA release has brought the next ISA, but for 12.6.
int newest_ptx_of(int driver_cuda) {
  const int major = driver_cuda / 1000;
  const int minor = driver_cuda % 1000 / 10;
  return 10 * (major - 4) + (major == 12 && minor >= 6 ? minor - 1 : minor);
}

bool fits_architecture(const GpuCode& code, int architecture) {
  if (code.variant == 'a') return code.architecture == architecture;
  const bool same_family = code.architecture / 10 == architecture / 10;
  return code.architecture <= architecture && (same_family || (code.ptx && code.variant == 0));
}

}  // namespace

std::string GpuCode::name() const {
  return text("{}_{}{}", ptx ? "compute" : "sm", architecture, variant != 0 ? std::string(1, variant) : "");
}

std::vector<Container> read_containers(std::string_view section) {
  std::vector<Container> containers;
  for (std::size_t count = 0; count < most_containers; ++count) {
    // The linker pads between them.
    section = bytes_from(section, section.find_first_not_of('\0'));
    const auto header = record_at<ContainerHeader>(section, 0);
    if (!header || header->magic != container_magic) break;
    section = bytes_from(section, header->header_size);
    if (auto entries = read_entries(section.substr(0, header->body_size)); !entries.empty())
      containers.push_back(std::move(entries));
    section = bytes_from(section, header->body_size);
  }
  return containers;
}

SpareReady judge_code(const std::vector<Container>& containers, int architecture, int driver_cuda) {
  const auto most_have = [&](int newest_ptx) {
    const auto served = std::ranges::count_if(containers, [&](const Container& container) {
      return std::ranges::any_of(container, [&](const GpuCode& code) {
        return fits_architecture(code, architecture) && code.ptx_version <= newest_ptx;
      });
    });
    return 2 * served >= std::ssize(containers);
  };
  if (most_have(newest_ptx_of(driver_cuda))) return SpareReady::runs;
  return most_have(INT32_MAX) ? SpareReady::ptx_too_new : SpareReady::no_code;
}

std::vector<GpuCode> usual_code(const std::vector<Container>& containers) {
  std::vector<GpuCode> all;
  for (const auto& container : containers) {
    for (const auto& code : container) add_once(all, code);
  }
  std::erase_if(all, [&](const GpuCode& code) {
    return 2 * std::ranges::count_if(containers, [&](const Container& container) { return has(container, code); }) <
           std::ssize(containers);
  });
  std::ranges::sort(all, {}, [](const GpuCode& code) { return std::pair(code.ptx, code.architecture); });
  return all;
}

}  // namespace gpulaunch::libraries
