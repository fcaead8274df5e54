#include "launcher/inventory/snapshot.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/commands/commands.hpp"
#include "launcher/inventory/pci.hpp"
#include "launcher/inventory/system.hpp"

namespace gpulaunch {
namespace {

// A snapshot is sent to others, and the rest of the environment may hold secrets.
Environment variables_worth_saving(Environment env) {
  std::erase_if(env, [](const auto& entry) {
    return !matches_any({"NCCL_*", "GLOO_*", "UCX_*", "FI_*", "OFI_*", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"},
                        entry.first);
  });
  return env;
}

}  // namespace

std::string take_snapshot(const Settings& settings, const std::vector<BuiltinPlugin>& builtins,
                          const Environment& env) {
  const fs::path destination = settings.snapshot_dir;
  if (!list_directory(destination).empty())
    throw UsageError(text("{} is not empty. Give the snapshot a new directory", destination.string()));

  TreeRecord record;
  const Tree tree(settings.sysroot, &record);
  Request request;
  request.job = job_info(settings);
  request.env = env;
  request.inventory = discover_hardware(tree, env);
  const auto& inventory = request.inventory;
  const auto gpus = describe_pci_gpus(tree, inventory.pci);
  for (const auto& spec : settings.checks.plugins) {
    const auto* plugin = spec.command.empty() ? find_by(builtins, &BuiltinPlugin::name, spec.name) : nullptr;
    request.settings = spec.settings;
    if (plugin != nullptr && plugin->record != nullptr) plugin->record(tree, request);
  }
  const SnapshotManifest manifest{snapshot_version, GPULAUNCH_VERSION, host_name(),
                                  inventory.nics,   inventory.limits,  variables_worth_saving(env)};
  tree.save_as(snapshot_manifest_path, dump_json(manifest, 2) + '\n');
  try {
    fs::create_directories(destination);
    write_record(tree, record, destination);
  } catch (const std::system_error& error) {
    throw UsageError(text("cannot write the snapshot to {}: {}", destination.string(), error.code().message()));
  }
  return text(
      "Saved {}, {} and {} in {}\nIt holds this host's name and addresses. To replay it: gpulaunch env --sysroot {}\n",
      counted(std::ssize(gpus), "GPU"), counted(std::ssize(inventory.nics), "interface"),
      counted(std::ssize(inventory.rdma_ports), "RDMA port"), printable(destination.string()),
      shell_quote(destination.string()));
}

}  // namespace gpulaunch
