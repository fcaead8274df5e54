#include "plugins/libs/nccl_log.hpp"

#include <optional>

#include "launcher/sdk/values.hpp"

namespace gpulaunch {
namespace {

std::optional<std::string_view> after(std::string_view line, std::string_view marker) {
  const auto at = line.find(marker);
  return at == std::string_view::npos ? std::nullopt : std::optional(trim(line.substr(at + marker.size())));
}

// "NET/IB/0/GDRDMA", "P2P/CUMEM/read", "direct shared memory"
std::string transport_of(std::string_view via) {
  const auto parts = split(via, '/');
  if (parts.size() >= 2 && parts.front() == "NET")
    return text("NET/{}{}", parts[1], contains(via, "/GDRDMA") ? "/GDRDMA" : "");
  return parts.empty() || contains(via, "shared memory") ? "SHM" : parts.front();
}

// "[0]eth0:10.0.0.1<0> [1]net1:10.1.0.1<0>", or "[0]mlx5_0:1/IB [RO]; OOB eth0:10.0.0.1<0>"
void read_devices(std::optional<std::string_view> list, char end_of_name, Strings& names) {
  for (const auto& entry : split_list(list.value_or(""), ' ')) {
    const auto name = after(entry, "]").value_or("");
    if (contains(name, {&end_of_name, 1})) add_once(names, std::string(name.substr(0, name.find(end_of_name))));
  }
}

}  // namespace

void read_nccl_log(std::string_view log, NcclChoices& choices) {
  for (const auto& line : split(log, '\n')) {
    if (const auto warning = after(line, "NCCL WARN "); warning && choices.first_warning.empty()) {
      choices.first_warning = warning->substr(0, 300);
    }
    const auto info = after(line, "NCCL INFO ").value_or("");
    if (const auto network = after(info, "Using network ")) choices.network = *network;
    if (const auto via = after(info, " via "); via && (info.starts_with("Channel ") || info.starts_with("Ring "))) {
      add_once(choices.transports, transport_of(*via));
    }
    read_devices(after(info, "NET/Socket : Using "), ':', choices.socket_interfaces);
    read_devices(after(info, "NET/IB : Using "), '/', choices.rdma_ports);
    if (const auto used = info.starts_with("Bootstrap") ? after(info, ": Using ") : std::nullopt) {
      const auto name = after(*used, "]").value_or(*used);
      choices.bootstrap_interface = name.substr(0, name.find(':'));
    }
    if (const auto rest = contains(info, "NET/OFI Selected ") ? after(info, "rovider is ") : std::nullopt)
      choices.provider = rest->substr(0, rest->find_first_of(" ,;"));
  }
}

Strings read_nccl_warnings(std::string_view log) {
  constexpr std::size_t most = 8;
  constexpr std::size_t longest = 600;
  Strings warnings;
  bool goes_on = false;
  for (const auto& line : split(log, '\n')) {
    if (const auto warning = after(line, "NCCL WARN ")) {
      std::erase(warnings, *warning);
      warnings.emplace_back(*warning);
      goes_on = true;
    } else if (goes_on = goes_on && !line.empty() && !contains(line, " NCCL "); goes_on) {
      warnings.back() += text(" {}", trim(line));
    }
    if (warnings.size() > most) warnings.erase(warnings.begin());
  }
  return collect(warnings, [](const std::string& warning) { return warning.substr(0, longest); });
}

}  // namespace gpulaunch
