#pragma once

#include "launcher/base/address.hpp"
#include "launcher/process/probe.hpp"
#include "launcher/protocol/job_address.hpp"

namespace gpulaunch {

// The server of one job, as a child of the command that starts its nodes. Any node may then die. The first node to join
// gives it the job's terms. Destroying this kills it.
class StartersServer {
 public:
  struct Setup {
    std::string token;
    Environment env;
    // Given where the server is on rank 0's machine for certain, and so can serve the workers' store.
    std::optional<std::vector<Subnet>> store_clients;
  };

  StartersServer(Fd listener, const Setup& setup);
  StartersServer(const StartersServer&) = delete;
  StartersServer& operator=(const StartersServer&) = delete;
  ~StartersServer();

  [[nodiscard]] int port() const { return address_.port; }
  // For gpulaunch status on this machine, which may have no node, or lose it.
  void publish_address();
  // Once the nodes have exited. Nothing for a job that never came to an end.
  std::optional<int> job_status();

 private:
  JobAddress address_;
  TemporaryPath scratch_;
  CapturedOutput errors_;  // so that a blocked console cannot hold it up
  Fd orders_;
  pid_t pid_ = 0;
};

}  // namespace gpulaunch
