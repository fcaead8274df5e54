// What a node has, as plain values. The field names are public: plugins and reports see them as JSON.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/base/json.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {

struct InterfaceAddress {
  std::string address;
  int prefix = 0;
};
GPULAUNCH_JSON(InterfaceAddress, address, prefix)

struct Nic {
  std::string name;
  std::vector<InterfaceAddress> addresses;  // in the order that NCCL and Gloo see them
  bool running = false;
  bool loopback = false;
  bool tunnel = false;
  int mtu = 0;
  int speed_mbps = 0;       // as advertised; 0 when unknown
  std::string pci_address;  // empty for a virtual interface
  bool default_route = false;
};
GPULAUNCH_JSON(Nic, name, addresses, running, loopback, tunnel, mtu, speed_mbps, pci_address, default_route)

// An entry of a RoCE port's address table.
struct Gid {
  int index = 0;
  std::string address;  // an IPv4 address in its own form
  int roce_version = 1;
  std::string netdev;
};
GPULAUNCH_JSON(Gid, index, address, roce_version, netdev)

struct RdmaPort {
  std::string device;
  int port = 1;
  bool active = false;
  std::string link_layer;
  double rate_gbps = 0;
  std::string pci_address;
  std::string unusable;  // why this process cannot open the device; empty when it can
  Strings netdevs;
  std::optional<std::vector<Gid>> gids;  // of a RoCE port whose table can be read
  std::map<std::string, std::int64_t> error_counters;
  bool manages_nvswitch = false;  // it leads only to the board's own switches

  [[nodiscard]] std::string name() const { return text("{}:{}", device, port); }
  [[nodiscard]] bool is_roce() const { return link_layer == "Ethernet"; }
  // EFA and some others have neither link layer, and NCCL's own RDMA transport cannot use them.
  [[nodiscard]] bool is_verbs() const { return is_roce() || link_layer == "InfiniBand"; }
};
GPULAUNCH_JSON(RdmaPort, device, port, active, link_layer, rate_gbps, pci_address, unusable, netdevs, gids,
               error_counters, manages_nvswitch)

// A GPU or a network device.
struct PciDevice {
  std::string address;
  std::string id;  // vendor:device
  bool gpu = false;
  std::optional<int> numa_node;
  Strings bridges;              // from the host bridge down
  Strings redirecting_bridges;  // those where ACS is seen to send peer traffic upstream
};
GPULAUNCH_JSON(PciDevice, address, id, gpu, numa_node, bridges, redirecting_bridges)

// Those that anyone may read, and that name a model and not one machine.
inline constexpr std::array dmi_fields{"sys_vendor", "product_name", "board_vendor", "board_name", "chassis_asset_tag"};

struct Machine {
  std::map<std::string, std::string> dmi;
  Strings pci_ids;
  bool is_virtual = false;
};
GPULAUNCH_JSON(Machine, dmi, pci_ids, is_virtual)

// Nothing where there is no limit.
struct Limits {
  std::optional<std::uint64_t> memlock_bytes;
  std::optional<std::uint64_t> free_shm_bytes;
};
GPULAUNCH_JSON(Limits, memlock_bytes, free_shm_bytes)

struct Gpu {
  std::string uuid;
  std::string name;
  std::string pci_address;
  std::string selector;  // its entry in CUDA_VISIBLE_DEVICES
  int compute_major = 0;
  int compute_minor = 0;
  std::uint64_t memory_bytes = 0;
  std::optional<int> nvml_index;  // the number that nvidia-smi shows
  bool mig = false;
  int ordinal = 0;            // CUDA's number for it, in the workers
  std::string nvlink_domain;  // empty where NVLink ends at this host

  [[nodiscard]] std::string label() const { return "GPU " + (nvml_index ? std::to_string(*nvml_index) : selector); }
};
GPULAUNCH_JSON(Gpu, uuid, name, pci_address, selector, compute_major, compute_minor, memory_bytes, nvml_index, mig,
               ordinal, nvlink_domain)

enum class DriverState {
  absent,   // libcuda does not load
  failed,   // cuInit gave an error, which may be "no device"
  crashed,  // the probe died in the driver
  hung,
  ready,
  unopened,  // under --sysroot
};
GPULAUNCH_JSON_ENUM(DriverState, "absent", "failed", "crashed", "hung", "ready", "unopened")

struct CudaDriver {
  DriverState state = DriverState::absent;
  std::string library;
  int cuda_version = 0;  // 12040 is 12.4
  int error = 0;         // from cuInit
  std::string problem;
  int nvml_gpus = 0;          // NVML ignores CUDA_VISIBLE_DEVICES
  std::string nvlink_fabric;  // after error 802: "not started", "in progress" or "completed", where NVML knows
  std::optional<bool> persistence_mode;
};
GPULAUNCH_JSON(CudaDriver, state, library, cuda_version, error, problem, nvml_gpus, nvlink_fabric, persistence_mode)

// What the kernel shows of NVIDIA hardware, whether or not CUDA starts.
struct NvidiaHardware {
  std::string module_version;
  int device_nodes = 0;
  Strings without_driver;    // PCI addresses
  bool open_module = false;  // which can export GPU memory as a DMA-BUF
  bool peer_memory = false;  // nvidia-peermem or its forerunner is loaded
  int denied_nodes = 0;      // of the device nodes, those that this process may not open
};
GPULAUNCH_JSON(NvidiaHardware, module_version, device_nodes, without_driver, open_module, peer_memory, denied_nodes)

struct Torch {
  std::string directory;
  std::string version;
  std::string cuda;  // empty in a build without CUDA
  std::string hip;   // empty in a build without ROCm
};
GPULAUNCH_JSON(Torch, directory, version, cuda, hip)

struct PythonEnvironment {
  std::string executable;
  std::string chosen_by;
  std::string problem;  // why it could not be asked for its packages
  Strings search_path;
  std::optional<Torch> torch;
  bool jax = false;
  std::string interpreter;       // behind any shim
  std::string extension_suffix;  // of the modules that were built for it
  bool prefers_jax = false;      // where torch is installed too, JAX is what runs on the GPUs
};
GPULAUNCH_JSON(PythonEnvironment, executable, chosen_by, problem, search_path, torch, jax, interpreter,
               extension_suffix, prefers_jax)

// What the entrypoint's text shows, with that of its own modules and its arguments.
struct ScriptText {
  Strings variables;  // NCCL's and Gloo's, which it sets for itself
  bool asks_for_gloo = false;
  bool names_gpus = false;
  bool imports_jax = false;

  // No check can then run NCCL as the job will.
  [[nodiscard]] bool steers_nccl() const {
    return asks_for_gloo || std::ranges::any_of(variables, [](const auto& name) { return name.starts_with("NCCL_"); });
  }
};
GPULAUNCH_JSON(ScriptText, variables, asks_for_gloo, names_gpus, imports_jax)

// The name under which this torch reads whether an NCCL error ends a worker, and then the one that it does not go by.
inline std::pair<std::string, std::string> async_error_variables(const PythonEnvironment& python) {
  std::pair<std::string, std::string> names("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING");
  if (python.torch && natural_less(python.torch->version, "2.2")) std::swap(names.first, names.second);
  return names;
}

struct UserSetting {
  std::string value;
  std::string source;
};
GPULAUNCH_JSON(UserSetting, value, source)

struct Inventory {
  std::string network_id;  // equal for nodes that share a loopback interface
  std::vector<Nic> nics;
  std::vector<RdmaPort> rdma_ports;
  std::vector<PciDevice> pci;
  Machine machine;
  Limits limits;
  NvidiaHardware nvidia;
  CudaDriver driver;
  std::vector<Gpu> gpus;  // those that the workers get, in CUDA's order
  PythonEnvironment python;
  std::map<std::string, UserSetting> nccl_conf;
  ScriptText script;
  int amd_gpus = 0;  // that a ROCm torch would count
};
GPULAUNCH_JSON(Inventory, network_id, nics, rdma_ports, pci, machine, limits, nvidia, driver, gpus, python, nccl_conf,
               script, amd_gpus)

}  // namespace gpulaunch
