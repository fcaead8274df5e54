// Loads our NCCL profiler plugin into the launch's own collective, where nothing speaks against it. For probes alone.
#pragma once

#include "launcher/sdk/hooks.hpp"
#include "launcher/sdk/profiler.hpp"

namespace gpulaunch {

// What decides whether the plugin is safe here.
struct ProfilerSetting {
  WatchLevel level = WatchLevel::on;
  int nccl_version = 0;
  std::string other_profiler;
  int most_communicators = 0;
  double cpus_for_each_worker = 0;
};

// Empty when there is none. No I/O.
std::string obstacle_to_profiler(const ProfilerSetting& setting);

class ProfiledCollective {
 public:
  ProfiledCollective(const Request& request, const std::string& nccl);

  // For the ranks. Empty where the plugin stays out.
  [[nodiscard]] Environment variables() const { return ring_ ? ring_->variables() : Environment(); }
  ProfilerTrial conclude(bool has_passed);

 private:
  ProfilerTrial trial_;
  std::optional<SharedRing> ring_;
};

}  // namespace gpulaunch
