#include "launcher/node/discovery.hpp"

#include <cuda.h>

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/inventory/gpus.hpp"
#include "launcher/node/neighbours.hpp"
#include "launcher/node/reminder.hpp"
#include "launcher/process/probe.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t max_probe_reply = 16U << 20U;
// For what the job cannot start without, in units of --check-timeout.
constexpr int timeouts_in_long_wait = 10;
constexpr double noticeable_start_seconds = 3;

SystemQuery system_query(const NodeSettings& settings, const Placement& placement) {
  const auto& workers = settings.workers;
  if (settings.job.command != Mode::run) {
    return {.wants_packages = true,
            .sysroot = settings.job.sysroot,
            .will_connect = settings.job.command == Mode::doctor && placement.nodes.max > 1};
  }
  const auto& first = workers.entrypoint.front();
  if (workers.launch == Launch::program) return {.program = first, .entrypoint = workers.entrypoint};
  // Python's own options, and a name with a macro in it, are not paths.
  const bool is_path = workers.launch != Launch::module && !first.starts_with('-') && !contains(first, "$");
  return {.needs_python = true,
          .wants_packages = true,
          .script = is_path ? first : "",
          .python = workers.python,
          .entrypoint = workers.entrypoint};
}

std::optional<Json> answer_in(const std::string& line) {
  auto answer = Json::parse(line, nullptr, false);
  return answer.is_object() ? std::optional<Json>(std::in_place, std::move(answer)) : std::nullopt;
}

bool hides_all_gpus(const Environment& env) {
  const auto visible = lookup(env, "CUDA_VISIBLE_DEVICES");
  return visible && (visible->empty() || visible->starts_with('-'));
}

// CUDA may start in the job although it did not in our probe.
bool probe_may_be_wrong(const CudaDriver& driver) {
  return driver.state == DriverState::crashed ||
         (driver.state != DriverState::ready && driver.nvml_gpus > 0 && driver.error != CUDA_ERROR_NO_DEVICE);
}

EntrypointProblem unknown_count(const std::string& why) {
  return {exit_status::check_failed,
          text("the number of workers follows from the GPUs, which could not be counted: {}. To start anyway, give "
               "--nproc-per-node a number",
               why)};
}

}  // namespace

// It has answered with its first line, and may then stay.
struct Discovery::Probe {
  Probe(Loop& loop, Reaper& reaper, Command command)
      : call(loop, reaper, std::move(command), max_probe_reply), changed(loop) {}

  bool take(const std::string& line) {
    if (is_settled) return false;
    answer = answer_in(line);
    is_settled = answer.has_value();
    changed.notify();
    // A preloaded library has spoken first. The answer is then the last line, which only the probe's end shows.
    if (!is_settled && may_stay) call.send("", true);
    return is_settled;
  }

  Call call;
  Condition changed;
  Instant started = Clock::now();
  bool may_stay = false;
  bool is_settled = false;
  bool has_crashed = false;
  std::optional<Json> answer;
  std::string trouble;  // without an answer
};

Discovery::Discovery(Loop& loop, Reaper& reaper, const NodeSettings& settings, const Placement& placement,
                     bool prints_progress)
    : loop_(loop),
      reaper_(reaper),
      settings_(settings),
      placement_(placement),
      prints_progress_(prints_progress),
      probes_(loop),
      release_(loop) {}

bool Discovery::needs_count() const {
  return settings_.job.command == Mode::run && size_depends_on_gpus(settings_.workers);
}

double Discovery::long_limit() const { return timeouts_in_long_wait * settings_.checks.timeout_seconds; }

Discovery::ProbePointer Discovery::launch(const std::string& name, const Json& query, const Environment& env) {
  auto probe = std::make_shared<Probe>(loop_, reaper_, Command{probe_command(name), env});
  probe->call.on_line([own = std::weak_ptr(probe)](const std::string& line) {
    const auto heard = own.lock();
    return heard && heard->take(line);
  });
  probe->call.send(dump_json(query) + '\n', false);
  probes_.start(follow(probe));
  return probe;
}

Async<> Discovery::follow(ProbePointer probe) {
  const auto outcome = co_await probe->call.wait(never);
  if (std::exchange(probe->is_settled, true)) co_return;
  probe->answer = answer_in(last_lines(outcome.output, 1));
  probe->has_crashed = outcome.end == CallOutcome::End::exited;
  probe->trouble = describe_trouble(outcome, 0).value_or("gave no answer");
  probe->changed.notify();
}

Async<> Discovery::await_answer(ProbePointer probe, std::string what, double seconds) {
  const Reminder reminder(loop_, prints_progress_ ? what : "", settings_.checks);
  co_await probe->changed.wait_for(probe->is_settled, probe->started + from_seconds(seconds));
  if (std::exchange(probe->is_settled, true)) co_return;
  probe->trouble = text("gave no answer within {:g} s", seconds);
  probe->call.stop();
}

void Discovery::start_neighbour_probe(const Environment& env) {
  const auto& [index, count] = placement_.task;
  if (count > 1)
    neighbours_ = launch("neighbours",
                         NeighboursQuery{placement_.task_group, index, count, settings_.checks.timeout_seconds}, env);
}

Async<Discovered> Discovery::run(Environment env, std::function<void(const Discovered&)> meanwhile) {
  Discovered found;
  const auto system = launch("system", system_query(settings_, placement_), env);
  const GpuQuery query{settings_.checks.timeout_seconds / 2, settings_.job.command != Mode::env};
  if (settings_.job.sysroot.empty()) {
    driver_ = launch("gpus", query, env);
    driver_->may_stay = query.hold_driver;
  }
  co_await read_system(system, found);
  meanwhile(found);
  if (driver_) co_await read_gpus(env, found);
  for (const auto& gpu : found.inventory.gpus)
    found.resources.gpus.push_back({gpu.uuid.empty() ? gpu.pci_address : gpu.uuid, gpu.selector});
  if (driver_ && found.resources.gpus.empty() && !found.problem) co_await count_with_torch(env, found);
  // With a fixed count the job goes on, and its nodes must still keep off each other's GPUs.
  if (found.inventory.driver.state == DriverState::hung && !hides_all_gpus(env) && found.resources.gpus.empty())
    found.resources.gpus = listed_gpus(env, false);
  if (neighbours_) co_await hear_neighbours(found);
  found.resources.listed_gpus = hides_all_gpus(env) ? 0 : static_cast<int>(listed_gpus(env, found.is_rocm).size());
  found.resources.is_jax = found.inventory.python.jax;
  co_return found;
}

Async<> Discovery::read_system(ProbePointer probe, Discovered& found) {
  co_await await_answer(probe, "this node's file systems or Python are slow to answer", long_limit());
  if (!probe->answer) {
    found.problem = {exit_status::check_failed,
                     text("the probe that reads this node's devices and Python {}. A file system may be hanging; if it "
                          "is only slow, raise --check-timeout",
                          probe->trouble)};
    co_return;
  }
  auto system = probe->answer->get<SystemDiscovery>();
  found.inventory = std::move(system.inventory);
  found.problem = std::move(system.entrypoint_problem);
}

Async<> Discovery::read_gpus(const Environment& env, Discovered& found) {
  const bool waits_long = needs_count() && !hides_all_gpus(env) && !found.problem;
  const std::string what = waits_long ? "the GPU driver is slow to start, and the number of workers depends on it"
                                      : "the GPU driver is slow to start";
  co_await await_answer(driver_, what, waits_long ? long_limit() : settings_.checks.timeout_seconds);
  auto& driver = found.inventory.driver;
  if (!driver_->answer) {
    driver.state = driver_->has_crashed ? DriverState::crashed : DriverState::hung;
    driver.problem = driver_->trouble;
    if (waits_long && !driver_->has_crashed)
      found.problem = unknown_count("the probe that starts CUDA " + driver.problem);
    co_return;
  }
  auto gpus = driver_->answer->get<GpuDiscovery>();
  driver = gpus.driver;
  found.inventory.gpus = std::move(gpus.gpus);
  if (driver.persistence_mode != false || gpus.start_seconds < noticeable_start_seconds) co_return;
  found.findings.push_back(
      {"launcher.persistence_off", Severity::note,
       text("the GPU driver took {:.0f} s to start, and persistence mode is off", gpus.start_seconds),
       "as root, start nvidia-persistenced"});
}

Async<> Discovery::count_with_torch(const Environment& env, Discovered& found) {
  const auto& inventory = found.inventory;
  const auto& python = inventory.python;
  const bool is_rocm = python.torch && !python.torch->hip.empty();
  const bool doubts_probe = needs_count() && !hides_all_gpus(env) && probe_may_be_wrong(inventory.driver);
  const bool has_crashed = doubts_probe && inventory.driver.state == DriverState::crashed;
  // A Python that was too slow to name its torch may have one for ROCm.
  const bool torch_is_unknown = needs_count() && !python.problem.empty() && !python.torch;
  if (!is_rocm && !torch_is_unknown && !(doubts_probe && python.torch)) {
    if (has_crashed) found.problem = unknown_count("the probe that starts CUDA " + inventory.driver.problem);
    co_return;
  }
  const bool is_shared = placement_.local_nodes > 1 || placement_.task.count > 1;
  const TorchGpusQuery query{python.executable, is_rocm, size_depends_on_gpus(settings_.workers) || is_shared};
  const auto probe = launch("torch-gpus", query, env);
  co_await await_answer(probe, "torch is counting the GPUs",
                        needs_count() ? long_limit() : settings_.checks.timeout_seconds);
  TorchGpus counted_gpus;
  counted_gpus.problem = "the probe that asks torch " + probe->trouble;
  if (probe->answer) counted_gpus = probe->answer->get<TorchGpus>();
  if (!counted_gpus.problem.empty() && needs_count() && (is_rocm || has_crashed))
    found.problem = unknown_count(counted_gpus.problem);
  found.resources.gpus = std::move(counted_gpus.gpus);
  found.is_rocm = is_rocm || counted_gpus.is_rocm;
  if (found.is_rocm && !found.resources.gpus.empty() && settings_.checks.level != CheckLevel::off) {
    found.findings.push_back({"launcher.gpu_checks_skipped", Severity::skipped,
                              "the GPUs are AMD's, and the checks of GPUs and their libraries know only NVIDIA's"});
  }
}

Async<> Discovery::hear_neighbours(Discovered& found) {
  neighbours_->call.send(dump_json(collect(found.resources.gpus, &SeenGpu::id)) + '\n', true);
  neighbours_->started = Clock::now();
  co_await await_answer(neighbours_, "this host's other tasks have not said which GPUs they see", long_limit());
  if (neighbours_->answer) found.resources.views = neighbours_->answer->at("views").get<std::vector<Strings>>();
}

Async<std::optional<Inventory>> Discovery::read_again(Inventory known, Environment env) {
  const auto probe = launch("system", system_query(settings_, placement_), env);
  co_await await_answer(probe, "this node's file systems or Python are slow to answer",
                        settings_.checks.timeout_seconds);
  if (!probe->answer) co_return std::nullopt;
  auto system = probe->answer->get<SystemDiscovery>();
  auto& fresh = system.inventory;
  if (system.entrypoint_problem || !fresh.python.problem.empty()) {
    fresh.python = std::move(known.python);
    fresh.script = std::move(known.script);
  }
  fresh.driver = std::move(known.driver);
  fresh.gpus = std::move(known.gpus);
  fresh.amd_gpus = known.amd_gpus;
  co_return std::move(fresh);
}

void Discovery::hold_driver(const Environment& env, Duration time) {
  if (!driver_) driver_ = launch("gpus", GpuQuery{.hold_driver = true}, env);
  release_.set(Clock::now() + time, [this] { std::exchange(driver_, nullptr)->call.stop(); });
}

void serve_discovery(const std::string& name) {
  auto agent = JsonLines::standard();
  const auto query = agent.receive().value_or(Json::object());
  const auto env = current_environment();
  if (name == "gpus") {
    const auto [fabric_seconds, hold_driver] = query.get<GpuQuery>();
    const auto found = discover_gpus(env, from_seconds(fabric_seconds));
    agent.send(found);
    if (hold_driver && !found.gpus.empty()) agent.receive();
  } else if (name == "torch-gpus") {
    agent.send(count_torch_gpus(query.get<TorchGpusQuery>(), env));
  } else if (name == "neighbours") {
    Json answer;
    answer["views"] = exchange_views(query.get<NeighboursQuery>(), agent);
    agent.send(answer);
  } else {
    agent.send(discover_system(query.get<SystemQuery>(), env));
  }
}

}  // namespace gpulaunch
