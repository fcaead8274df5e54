#include "launcher/agent/host_memory.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/threads.hpp"
#include "launcher/diagnosis/bad_hosts_file.hpp"
#include "launcher/net/seal.hpp"

namespace gpulaunch {
namespace {

constexpr auto reading_time = 2s;
constexpr auto writing_time = 8s;
// Every node sends them to the server.
constexpr std::size_t most_names = 256;

HostFaults faults_shown_by(const Event& event) {
  const auto in = [](const std::optional<Failure>& failure) {
    return failure ? host_faults_in(*failure) : HostFaults();
  };
  return std::visit(Overloaded{
                        [](const event::Checked& checked) { return host_faults_in(checked.report.findings); },
                        [](const event::Found& found) { return host_faults_in(found.findings); },
                        [](const event::Monitored& seen) { return host_faults_in(seen.findings); },
                        [&](const event::Regrouping& regrouping) { return in(regrouping.regroup.after); },
                        [&](const event::Ended& ended) { return in(ended.ending.failure); },
                        [](const auto&) { return HostFaults(); },
                    },
                    event);
}

}  // namespace

void HostMemory::start_reading() {
  if (path_.empty()) return;
  work_.start(use_file([path = path_] { return Outcome{read_bad_hosts(path).names()}; }, reading_time));
}

void HostMemory::take(const Event& event) {
  const auto& state = reporter_.state();
  // No other node hears of those.
  const bool is_own = std::holds_alternative<event::Found>(event);
  const auto faults = !path_.empty() && (state.speaks_for_job || is_own) ? faults_shown_by(event) : HostFaults();
  if (faults.empty()) return;
  // The monitors, the diagnosis and the next checks may all tell of one fault.
  const auto instance = state.place ? state.place->history.instance : 0;
  const auto occasion = text("{:x}.{}", instance != 0 ? instance : random_number(), std::max(state.attempt, 0));
  const auto write = [path = path_, faults, occasion] {
    Outcome outcome;
    outcome.note = change_bad_hosts(path, [&](BadHosts& hosts) {
      hosts.record(faults, occasion, seconds_since_epoch());
      outcome.names = hosts.names();
    });
    return outcome;
  };
  work_.start(use_file(write, writing_time));
}

Async<> HostMemory::use_file(std::function<Outcome()> work, Duration timeout) {
  const std::function<std::optional<Outcome>()> guarded = [work] {
    try {
      return work();
    } catch (const std::runtime_error& error) {
      return Outcome{{}, error.what()};
    }
  };
  const auto answer = co_await try_blocking(loop_, guarded, timeout);
  const auto outcome = answer.value_or(Outcome{{}, path_ + " does not answer"});
  names_ = outcome.names.value_or(names_);
  names_.resize(std::min(names_.size(), most_names));
  if (outcome.note.empty() || std::exchange(has_complained_, true)) co_return;
  reporter_.publish(event::Notice{{"note: the memory of bad hosts: " + outcome.note, false}});
}

}  // namespace gpulaunch
