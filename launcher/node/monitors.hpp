#pragma once

#include <set>

#include "launcher/node/node.hpp"

namespace gpulaunch {

// The plugins' monitors, for one attempt.
class Monitors {
 public:
  using OnFindings = std::function<void(Findings)>;

  Monitors(Loop& loop, Node& node) : loop_(loop), node_(node), running_(loop) {}

  // Each finding is passed on once.
  void start(const OnFindings& on_findings);
  Async<> close() { return running_.close(); }
  // The last that they saw of that GPU, and of the node.
  [[nodiscard]] Strings readings_for(const std::string& gpu) const;

 private:
  Async<> run(PluginRunner& plugin, OnFindings on_findings);

  Loop& loop_;
  Node& node_;
  Scope running_;
  std::map<std::string, std::vector<Reading>> readings_;  // by plugin
  std::set<std::string> told_;
};

}  // namespace gpulaunch
