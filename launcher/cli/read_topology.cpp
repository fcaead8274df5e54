#include "launcher/cli/readers.hpp"

namespace gpulaunch {

void read_topology(const Lookup& given, Settings& settings) {
  auto& rendezvous = settings.rendezvous;
  const auto* path = given("topology");
  const auto* file = given("topology-file");
  if (path != nullptr && file != nullptr && path->source == file->source && !is_off(*path))
    reject(*path, "this cannot be used with --topology-file");
  if (file != nullptr && (path == nullptr || file->source > path->source)) {
    settings.topology_file = *file;
  } else if (path != nullptr) {
    rendezvous.follows_topology = !is_off(*path);
    if (rendezvous.follows_topology) settings.topology = *path;
  }
  const auto* segment = given("segment");
  if (segment != nullptr) rendezvous.segment = to_integer(*segment, 1, max_nodes_in_job);
  if (rendezvous.segment > 1 && !rendezvous.follows_topology)
    reject(*segment, "this cannot be used with --topology off");
}

}  // namespace gpulaunch
