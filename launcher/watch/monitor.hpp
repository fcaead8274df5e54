#pragma once

#include <map>

#include "launcher/base/listener.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {

struct Gauge {
  std::string name;  // after "gpulaunch_"
  std::string help;
  double value = 0;
  std::map<std::string, std::string> labels;
};

struct Readout {
  std::string trouble;  // empty when healthy
  std::vector<Gauge> gauges;
};

// In Prometheus's text format.
std::string prometheus_text(std::vector<Gauge> gauges);

// Serves /healthz and /metrics, one request to a connection.
class Monitor {
 public:
  Monitor(Loop& loop, Fd socket, std::function<Readout()> read);

 private:
  Async<> answer(Tcp::socket socket);

  Loop& loop_;
  std::function<Readout()> read_;
  int connections_ = 0;
  Listener listener_;
};

}  // namespace gpulaunch
