// The one file of a snapshot that is ours: what discovery learns from system calls and not from files.
#pragma once

#include "launcher/base/environment.hpp"
#include "launcher/inventory/tree.hpp"
#include "launcher/model/inventory.hpp"

namespace gpulaunch {

inline constexpr const char* snapshot_manifest_path = "/snapshot.json";
inline constexpr int snapshot_version = 1;

struct SnapshotManifest {
  int version = snapshot_version;
  std::string gpulaunch;
  std::string host;
  std::vector<Nic> nics;
  Limits limits;
  Environment variables;  // for whoever reads the report; a replay has its own
};
GPULAUNCH_JSON(SnapshotManifest, version, gpulaunch, host, nics, limits, variables)

// Nothing for a tree without one. Throws UsageError for one that cannot be read.
std::optional<SnapshotManifest> read_snapshot_manifest(const Tree& tree);

}  // namespace gpulaunch
