#include "launcher/inventory/snapshot.hpp"

#include "launcher/base/status.hpp"

namespace gpulaunch {

std::optional<SnapshotManifest> read_snapshot_manifest(const Tree& tree) {
  const auto content = tree.is_live() ? std::nullopt : read_file(tree.host_path(snapshot_manifest_path));
  if (!content) return std::nullopt;
  try {
    auto manifest = parse_json(*content).get<SnapshotManifest>();
    if (manifest.version > snapshot_version)
      throw std::runtime_error(
          text("it is of version {}, and this gpulaunch reads {}", manifest.version, snapshot_version));
    std::erase_if(manifest.nics, [](const Nic& nic) { return nic.addresses.empty(); });
    return manifest;
  } catch (const std::exception& error) {
    throw UsageError(
        text("--sysroot: cannot read {}: {}", tree.host_path(snapshot_manifest_path).string(), json_problem(error)));
  }
}

}  // namespace gpulaunch
