#pragma once

#include "launcher/base/status.hpp"
#include "launcher/model/settings.hpp"
#include "launcher/process/outputs.hpp"
#include "launcher/process/reaper.hpp"
#include "launcher/protocol/messages.hpp"

namespace gpulaunch {

inline constexpr std::string_view server_argument = "--internal-server";

class PortBusy : public LaunchError {
 public:
  explicit PortBusy(int port)
      : LaunchError(exit_status::job_broken,
                    text("port {} is already in use on {}. Stop what is using it, or give this job another port", port,
                         host_name())) {}
};

// Throws LaunchError, which is a PortBusy for a port in use.
Fd listen_for_nodes(const std::string& address, int port);

// The server of one job, as a child of the agent that hosts it. Nothing that the agent does can then delay a heartbeat
// or the workers' store. Destroying this kills it.
class ServerProcess {
 public:
  struct Setup {
    message::Terms terms;
    std::string token;
    std::vector<Subnet> store_clients;
    log::Verbosity verbosity = log::Verbosity::normal;
    Environment env;
  };

  // If the server dies, a LaunchError leaves Loop::run.
  ServerProcess(Loop& loop, Reaper& reaper, Outputs& outputs, Fd listener, const Setup& setup);

  [[nodiscard]] pid_t pid() const { return child_->pid(); }
  void say_if_store_is_unused(const std::string& line);
  // Lets it exit, once its job has ended and the agents have read all that it sent. Waits for that.
  Async<> finish(Instant deadline);

 private:
  Reaper& reaper_;
  Fd orders_;
  std::optional<Child> child_;
};

// In that child.
[[noreturn]] void serve_hosted_job();

}  // namespace gpulaunch
