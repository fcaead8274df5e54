// Runs the probes that learn what this node has. An unknown count of GPUs is never taken for none.
#pragma once

#include <list>

#include "launcher/inventory/system.hpp"
#include "launcher/node/sizing.hpp"
#include "launcher/process/call.hpp"

namespace gpulaunch {

struct Discovered {
  Inventory inventory;  // with every visible GPU
  Resources resources;
  bool is_rocm = false;
  std::optional<EntrypointProblem> problem;
  Findings findings;
};

class Discovery {
 public:
  Discovery(Loop& loop, Reaper& reaper, const NodeSettings& settings, const Placement& placement, bool prints_progress);

  // Lets the host's other tasks find this one, however long it then takes to be ready.
  void start_neighbour_probe(const Environment& env);
  // `meanwhile` gets all but the GPUs, which take longer.
  Async<Discovered> run(Environment env, std::function<void(const Discovered&)> meanwhile);
  // All but the GPUs, on which the job's size rests. Nothing when the probe gives no answer.
  Async<std::optional<Inventory>> read_again(Inventory known, Environment env);
  Scope& probes() { return probes_; }
  // Without persistence mode, the driver stops a GPU when its last user leaves, and takes seconds to start it again.
  // Even with it, cuInit is slower for a process that is alone. So the probe that found the GPUs stays, with no
  // context, for this much longer. If it has left, another takes its place.
  void hold_driver(const Environment& env, Duration time);

 private:
  struct Probe;
  using ProbePointer = std::shared_ptr<Probe>;

  ProbePointer launch(const std::string& name, const Json& query, const Environment& env);
  static Async<> follow(ProbePointer probe);
  Async<> await_answer(ProbePointer probe, std::string what, double seconds);
  Async<> read_system(ProbePointer probe, Discovered& found);
  Async<> read_gpus(const Environment& env, Discovered& found);
  Async<> count_with_torch(const Environment& env, Discovered& found);
  Async<> hear_neighbours(Discovered& found);
  [[nodiscard]] bool needs_count() const;
  [[nodiscard]] double long_limit() const;

  Loop& loop_;
  Reaper& reaper_;
  const NodeSettings& settings_;
  const Placement& placement_;
  bool prints_progress_;
  Scope probes_;
  ProbePointer neighbours_;
  ProbePointer driver_;
  Alarm release_;
};

// In a probe: answers what a Discovery asks of the probe of this name.
void serve_discovery(const std::string& name);

}  // namespace gpulaunch
