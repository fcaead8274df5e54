#include "plugins/network/ports.hpp"

#include "launcher/sdk/machine.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/network/user_settings.hpp"

namespace gpulaunch::network {
namespace {

constexpr std::size_t most_gids_to_try = 4;

using Ports = std::vector<RdmaPort>;

IpAddress address_of(const Gid& gid) { return IpAddress::parse(gid.address).value_or(IpAddress()); }
bool is_routable(const Gid& gid) { return !address_of(gid).is_link_local(); }

std::string list_ports(const Ports& ports) { return abbreviate(collect(ports, &RdmaPort::name), 10); }

double top_rate(const Ports& ports) {
  return ports.empty() ? 0 : std::ranges::max(collect(ports, &RdmaPort::rate_gbps));
}

std::string describe_gids(const RdmaPort& port) {
  const auto entries = collect(port.gids.value_or(std::vector<Gid>()), [](const Gid& gid) {
    return text("{} is {} (v{})", gid.index, gid.address, gid.roce_version);
  });
  return entries.empty() ? "its table is empty" : abbreviate(entries);
}

class PortSurvey {
 public:
  PortSurvey(const Inventory& inventory, Fabric& fabric, Reservations& reservations)
      : inventory_(inventory),
        fabric_(fabric),
        given_(fabric.given),
        reservations_(reservations),
        ports_(fabric.ports) {}

  void run(const VerbsSurvey& verbs) {
    ports_ = inventory_.rdma_ports;
    std::erase_if(ports_, [](const RdmaPort& port) { return !port.is_verbs(); });
    fabric_.why_none = ports_.empty() ? "it has no InfiniBand or RoCE port" : "its RDMA ports are down";
    // The nodes of one host read them at different times, and must come out equal.
    for (auto& port : ports_) port.error_counters.clear();
    leave_out_down();
    // Rails are cabled in the order of the slots, whatever the devices are called.
    std::ranges::stable_sort(ports_, {}, &RdmaPort::pci_address);
    leave_out_unusable(verbs);
    follow_switch();
    follow_port_list();
    fabric_.nccl_would_try = !ports_.empty();
    rank_as_nccl_does();
    leave_out_unregistrable(verbs);
    if (!ports_are_given(fabric_)) leave_out_switch_ports();
    if (!ports_are_given(fabric_)) follow_profile();
    choose_gids();
  }

 private:
  // Returns those that it took out.
  template <class Reason>
  Ports leave_out(Reason reason_for) {
    Ports gone;
    std::erase_if(ports_, [&](const RdmaPort& port) {
      const std::string reason = reason_for(port);
      if (reason.empty()) return false;
      fabric_.left_out[port.name()] = reason;
      gone.push_back(port);
      return true;
    });
    if (ports_.empty() && !gone.empty())
      fabric_.why_none = text("{} is left out: {}", gone.front().name(), fabric_.left_out[gone.front().name()]);
    return gone;
  }

  void report_unused(const RdmaPort& port, const Hindrance& hindrance) {
    reservations_.obstacles.push_back({"network.rdma_unusable", Severity::warning,
                                       text("RDMA port {} ({}, {:g} Gb/s) is active, but goes unused: {}", port.name(),
                                            port.link_layer, port.rate_gbps, hindrance.cause),
                                       hindrance.cure});
  }

  // A container is often granted some of the host's devices. The rest matter if it has none, or only slower ones.
  template <class Hinder>
  void leave_out_hindered(Hinder hindrance_of) {
    const auto gone = leave_out([&](const RdmaPort& port) { return hindrance_of(port).cause; });
    if (gone.empty() || (!ports_.empty() && top_rate(gone) < 2 * top_rate(ports_))) return;
    const auto& fastest = *std::ranges::max_element(gone, {}, &RdmaPort::rate_gbps);
    report_unused(fastest, hindrance_of(fastest));
  }

  // Uncabled ports are normal, unless the user has asked for them by name.
  void leave_out_down() {
    const auto list = given_value(given_, "NCCL_IB_HCA");
    const auto exactly = list.starts_with('=') ? list : "=" + list;
    Strings named;
    Strings spare;
    for (const auto& port : ports_) {
      const bool is_named =
          !list.empty() && !list.starts_with('^') && nccl_list_selects(exactly, port.device, port.port);
      if (!port.active) (is_named ? named : spare).push_back(port.name());
    }
    std::erase_if(ports_, [](const RdmaPort& port) { return !port.active; });
    if (!named.empty()) {
      reservations_.obstacles.push_back(
          {"network.user_port_down", Severity::warning,
           text("{} names {}, whose link is down", cite(given_, "NCCL_IB_HCA"), abbreviate(named)),
           "check its cable and the subnet manager, or unset the variable"});
    }
    if (!spare.empty() && !ports_.empty())
      reservations_.remarks.push_back(
          {"network.rdma_port_down", Severity::note, "left out, as their links are down: " + abbreviate(spare)});
  }

  void leave_out_unusable(const VerbsSurvey& verbs) {
    const auto active = ports_;
    leave_out_hindered([](const RdmaPort& port) {
      return Hindrance{
          port.unusable.empty() ? "" : text("it cannot be opened ({})", port.unusable),
          "grant the container its device: docker run --device /dev/infiniband, or an RDMA resource on the pod"};
    });
    // Both faults at once, so that the image is not rebuilt for one and launched again for the other.
    if (ports_.empty() && !active.empty() && !verbs.library.cause.empty()) report_unused(active.front(), verbs.library);
    leave_out_hindered([&](const RdmaPort& port) {
      return verbs.unopened.contains(port.device) ? verbs.unopened.at(port.device) : verbs.library;
    });
  }

  void leave_out_unregistrable(const VerbsSurvey& verbs) {
    leave_out_hindered([&](const RdmaPort& port) {
      return verbs.unregistered.contains(port.device) ? verbs.unregistered.at(port.device) : Hindrance();
    });
  }

  void leave_out_switch_ports() {
    leave_out([](const RdmaPort& port) { return port.manages_nvswitch ? "it leads only to the NVSwitches" : ""; });
  }

  [[nodiscard]] PciDistance distance_between(const PciDevice* gpu, const RdmaPort& port) const {
    const auto* nic = find_by(inventory_.pci, &PciDevice::address, port.pci_address);
    return gpu != nullptr && nic != nullptr ? pci_distance(*gpu, *nic) : PciDistance::system;
  }

  // NCCL gives each GPU the ports with the widest and then the shortest path, so the others lie idle.
  void rank_as_nccl_does() {
    std::vector<const PciDevice*> gpus;
    for (const auto& device : inventory_.pci) {
      if (device.gpu) gpus.push_back(&device);
    }
    if (gpus.empty()) gpus.push_back(nullptr);
    for (const auto& port : ports_) {
      const auto is_outdone = [&](bool by_speed_too) {
        return std::ranges::all_of(gpus, [&](const PciDevice* gpu) {
          return std::ranges::any_of(ports_, [&](const RdmaPort& other) {
            const auto nearness = distance_between(gpu, other) <=> distance_between(gpu, port);
            if (other.rate_gbps < port.rate_gbps) return false;
            return std::is_lt(nearness) || (by_speed_too && std::is_eq(nearness) && other.rate_gbps > port.rate_gbps);
          });
        });
      };
      if (!is_outdone(true)) fabric_.picked.push_back(port.name());
      if (is_outdone(false)) fabric_.distant.push_back(port.name());
    }
  }

  void follow_switch() {
    const bool disabled = parse_integer(trim(given_value(given_, "NCCL_IB_DISABLE"))).value_or(0) != 0;
    const bool sockets = lower(given_value(given_, "NCCL_NET")) == "socket";
    if (!disabled && !sockets) return;
    fabric_.turned_off = true;
    const auto setting = cite(given_, sockets ? "NCCL_NET" : "NCCL_IB_DISABLE");
    const auto gone = leave_out([&](const RdmaPort& /*port*/) { return setting + " turns RDMA off"; });
    if (gone.empty()) return;
    reservations_.obstacles.push_back(
        {"network.user_rdma_off", Severity::warning,
         text("{} turns RDMA off, so NCCL uses TCP although this node has {}", setting, list_ports(gone)),
         "unset it, if you did not mean that"});
  }

  void follow_port_list() {
    if (!ports_are_given(fabric_) || fabric_.turned_off) return;
    const auto list = given_value(given_, "NCCL_IB_HCA");
    const auto setting = cite(given_, "NCCL_IB_HCA");
    const auto usable = ports_;
    leave_out([&](const RdmaPort& port) {
      return nccl_list_selects(list, port.device, port.port) ? "" : setting + " does not select it";
    });
    if (ports_.empty()) {
      // Images carry this variable to machines that have no RDMA to lose.
      (usable.empty() ? reservations_.across_hosts : reservations_.obstacles)
          .push_back({"network.user_port_missing", usable.empty() ? Severity::note : Severity::warning,
                      text("{} selects no usable RDMA port{}", setting,
                           usable.empty() ? "" : ", so NCCL uses TCP. This node has " + list_ports(usable)),
                      "unset it, and the ports are chosen for each node"});
      return;
    }
    const auto names = collect(usable, [](const RdmaPort& port) { return Named{port.device, port.port}; });
    if (auto finding = check_prefixes(given_, "NCCL_IB_HCA", names)) reservations_.across_hosts.push_back(*finding);
    const auto* roce = find_by(ports_, &RdmaPort::link_layer, "Ethernet");
    const auto* infiniband = find_by(ports_, &RdmaPort::link_layer, "InfiniBand");
    if (roce == nullptr || infiniband == nullptr) return;
    reservations_.across_hosts.push_back(
        {"network.user_matches_too_much", Severity::warning,
         text("{} selects both InfiniBand ({}) and RoCE ({}), and NCCL fails when it pairs one with the other", setting,
              infiniband->name(), roce->name()),
         "unset it, or list the ports of one kind after a ="});
  }

  void follow_profile() {
    const auto& platform = fabric_.platform;
    const auto keep = [&](auto fits, const std::string& what) {
      if (std::ranges::none_of(ports_, fits)) return;
      leave_out([&](const RdmaPort& port) {
        return fits(port) ? "" : text("the {} profile takes only {}", platform.name, what);
      });
    };
    keep([&](const RdmaPort& port) { return port.link_layer == platform.link_layer; }, platform.link_layer);
    keep(
        [&](const RdmaPort& port) {
          return std::ranges::any_of(port.netdevs,
                                     [&](const auto& name) { return matches_any(platform.port_interfaces, name); });
        },
        "the ports of " + join(platform.port_interfaces, ", "));
  }

  void choose_gids() {
    const auto index = given_gid_index(given_);
    for (auto& port : ports_) {
      if (port.gids) port.gids = index ? given_slot(port, *index) : gids_to_try(*port.gids);
    }
    const auto has_none = [](const RdmaPort& port) { return port.gids && port.gids->empty(); };
    if (index) {
      leave_out([&](const RdmaPort& port) { return has_none(port) ? text("its GID {} is empty", *index) : ""; });
      return;
    }
    leave_out_hindered([&](const RdmaPort& port) {
      return Hindrance{has_none(port) ? "it has no GID that this process can see" : "",
                       "RoCE needs an interface on that port with an IP address; in a pod, attach its network"};
    });
    if (ports_are_given(fabric_) ||
        std::ranges::none_of(ports_, [](const RdmaPort& port) { return port.is_roce() && has_routable_address(port); }))
      return;
    leave_out(
        [](const RdmaPort& port) { return has_routable_address(port) ? "" : "it has only a link-local address"; });
  }

  std::vector<Gid> given_slot(const RdmaPort& port, int index) {
    const auto setting = cite(given_, "NCCL_IB_GID_INDEX");
    const auto* slot = find_by(*port.gids, &Gid::index, index);
    const char* fix = "unset it: the index differs between machines and pods, and is read on each";
    if (slot == nullptr) {
      // A port with no routable address is left out in any case, and one of another link layer may be.
      auto& findings = has_routable_address(port) && std::ranges::all_of(ports_, &RdmaPort::is_roce)
                           ? reservations_.obstacles
                           : reservations_.doubts;
      findings.push_back({"network.user_gid_invalid", Severity::warning,
                          text("{} is an empty slot on {}, where {}", setting, port.name(), describe_gids(port)), fix});
      return {};
    }
    const auto routes = [](const Gid& gid) { return is_routable(gid) && gid.roce_version == 2; };
    if (!routes(*slot) && std::ranges::any_of(*port.gids, routes)) {
      reservations_.doubts.push_back(
          {"network.user_gid_invalid", Severity::warning,
           text("{} does not cross a router on {}, where {}", setting, port.name(), describe_gids(port)), fix});
    }
    return {*slot};
  }

  [[nodiscard]] std::vector<Gid> gids_to_try(std::vector<Gid> gids) const {
    // A pod can use the host's GIDs too: Linux finds the peer in the namespace of the GID's own interface.
    const auto is_own = [&](const Gid& gid) { return is_routable(gid) && has_address(inventory_.nics, gid.address); };
    const auto search = given_gid_search(given_);
    // What the user has asked for is what NCCL will use, where the table has it.
    const auto prefer = [&](auto test) {
      if (std::ranges::any_of(gids, test)) std::erase_if(gids, std::not_fn(test));
    };
    if (std::ranges::any_of(gids, is_own)) prefer(is_routable);
    if (given_.contains("NCCL_IB_ADDR_FAMILY"))
      prefer([&](const Gid& gid) { return address_of(gid).is_v6() == search.v6; });
    if (search.range) prefer([&](const Gid& gid) { return search.range->holds(address_of(gid)); });
    prefer([&](const Gid& gid) { return gid.roce_version == search.roce_version; });
    std::ranges::stable_sort(
        gids, {}, [&](const Gid& gid) { return std::tuple(!is_own(gid), !is_routable(gid), address_of(gid).is_v6()); });
    gids.resize(std::min(gids.size(), most_gids_to_try));
    return gids;
  }

  const Inventory& inventory_;
  Fabric& fabric_;
  const GivenVariables& given_;
  Reservations& reservations_;
  Ports& ports_;
};

}  // namespace

void survey_ports(const Inventory& inventory, const VerbsSurvey& verbs, Fabric& fabric, Reservations& reservations) {
  PortSurvey(inventory, fabric, reservations).run(verbs);
}

GidSearch given_gid_search(const GivenVariables& given) {
  GidSearch search{.v6 = given_value(given, "NCCL_IB_ADDR_FAMILY") == "AF_INET6"};
  const auto range = given_value(given, "NCCL_IB_ADDR_RANGE");
  const auto subnet = contains(range, "/") ? Subnet::parse(range) : std::nullopt;
  if (subnet && subnet->network.is_v6() == search.v6) search.range = subnet;
  search.roce_version = static_cast<int>(parse_integer(given_value(given, "NCCL_IB_ROCE_VERSION_NUM")).value_or(2));
  return search;
}

std::optional<int> given_gid_index(const GivenVariables& given) {
  const auto index = parse_integer(trim(given_value(given, "NCCL_IB_GID_INDEX")));
  return index >= 0 ? std::optional(static_cast<int>(*index)) : std::nullopt;
}

bool has_routable_address(const RdmaPort& port) { return !port.gids || std::ranges::any_of(*port.gids, is_routable); }

}  // namespace gpulaunch::network
