#pragma once

#include <map>

#include "launcher/base/text.hpp"
#include "launcher/net/listener.hpp"
#include "launcher/protocol/membership.hpp"
#include "launcher/report/launch_state.hpp"

namespace gpulaunch {

struct Gauge {
  std::string name;  // after "gpulaunch_"
  std::string help;
  double value = 0;
  std::map<std::string, std::string> labels;
};

struct Metrics {
  std::string trouble;  // empty when healthy
  std::vector<Gauge> gauges;
  std::vector<Gauge> of_ranks;  // which the user's token guards
};

Metrics node_metrics(const LaunchState& state, const Membership& membership);
Metrics server_metrics(const std::vector<message::JobView>& jobs);
// In Prometheus's text format.
std::string prometheus_text(std::vector<Gauge> gauges);

// Serves /healthz and /metrics, one request to a connection.
class MetricsServer {
 public:
  MetricsServer(Loop& loop, Fd socket, std::string token, std::function<Metrics()> read);

 private:
  Async<> answer(Tcp::socket socket);

  Loop& loop_;
  std::string token_;
  std::function<Metrics()> read_;
  int connections_ = 0;
  Listener listener_;
};

}  // namespace gpulaunch
