// What a user's jobs remember of hosts' faults. No I/O and no clock: times are seconds since the epoch.
#pragma once

#include "launcher/diagnosis/host_faults.hpp"

namespace gpulaunch {

// One kind of fault on one host.
struct HostRecord {
  std::string host;
  std::string id;
  std::string message;
  bool proved = false;
  int times = 0;
  double last_seen = 0;
  std::string occasion;  // of the last time, which several nodes or hooks may report

  [[nodiscard]] bool counts() const { return proved || times > 1; }
  [[nodiscard]] double expires() const;
};
GPULAUNCH_JSON(HostRecord, host, id, message, proved, times, last_seen, occasion)

struct BadHosts {
  static constexpr int current_version = 1;

  int version = 0;
  std::vector<HostRecord> records;

  void record(const HostFaults& faults, const std::string& occasion, double now);
  void expire(double now);
  // False when nothing was known of it.
  bool forget(const std::string& host);
  // Of those with a fault that was proved or has repeated, the latest first.
  [[nodiscard]] Strings names() const;
};
GPULAUNCH_JSON(BadHosts, version, records)

}  // namespace gpulaunch
