#include "launcher/agent/announcer.hpp"

#include <ctime>
#include <system_error>

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/report/html_report.hpp"
#include "launcher/report/json_report.hpp"
#include "launcher/report/termination_log.hpp"
#include "launcher/report/text_report.hpp"

namespace gpulaunch {
namespace {

constexpr auto file_time = 10s;

}  // namespace

Announcer::Announcer(Loop& loop, Outputs& outputs, const Settings& settings, const Node& node, const Environment& env,
                     bool shares_console)
    : loop_(loop),
      outputs_(outputs),
      settings_(settings),
      node_(node),
      env_(env),
      shares_console_(shares_console),
      speaks_(node.speaks_first()),
      events_(loop, settings.events_file) {}

const LaunchOutcome& Announcer::current() {
  outcome_.host = node_.info().host;
  outcome_.workers = node_.info().workers;
  outcome_.inventory = node_.inventory();
  outcome_.variables = node_.variables().explained();
  return outcome_;
}

void Announcer::record(const char* event, Json fields) {
  fields.update({{"event", event}, {"node", node_.info().host}});
  if (speaks_) events_.add(std::move(fields));
}

void Announcer::waiting(const std::string& attendance) const {
  if (speaks_) log::info("waiting: " + attendance);
}

void Announcer::formed(const message::Assigned& place) {
  outcome_.place = place;
  speaks_ = !shares_console_ || place.node_rank == 0;
  phase_ = "checking";
  record("formed", {{"node_rank", place.node_rank}, {"nodes", place.nodes}, {"world_size", place.world_size}});
}

void Announcer::is_spare() {
  speaks_ = !shares_console_;
  if (std::exchange(phase_, "spare") == "spare") return;
  record("spare");
  log::info(text("{} waits as a spare", shares_console_ ? node_.info().host : "this node"));
}

void Announcer::checked(const CheckReport& report) {
  if (!report.earlier_checks_stand) outcome_.summaries = report.summaries;
  outcome_.strict = report.strict;
  if (speaks_ && settings_.mode == Mode::run && !report.checks_repeat && !report.earlier_checks_stand) {
    log::info(describe_job(current(), settings_.workers.launch != Launch::program));
    for (const auto& line : describe_checks(outcome_)) log::info(line);
    for (const auto& line : describe_variables(outcome_)) log::debug(line);
  }
  found(report.findings, speaks_);
  record(report.earlier_checks_stand ? "diagnosed" : "checked", {{"findings", report.findings}});
}

bool Announcer::started(const WorkerContext& context) {
  phase_ = "running";
  record("started",
         {{"attempt", context.attempt}, {"first_rank", context.place.first_rank}, {"workers", context.workers}});
  if (std::exchange(has_started_, true)) return false;
  if (speaks_ && context.workers_on_machine > 1 && !context.env.contains("OMP_NUM_THREADS"))
    log::info("OMP_NUM_THREADS is 1, since the workers share this machine; set it yourself to change that");
  return true;
}

void Announcer::notice(const message::Notice& notice, bool is_own) {
  record(notice.is_warning ? "warning" : "note", {{"message", notice.words}});
  // Node rank 0 may be the one that fell silent, so the next passes on what it sees for itself.
  const bool stands_in = is_own && outcome_.place && outcome_.place->node_rank == 1;
  if (speaks_ || stands_in) (notice.is_warning ? log::warn : log::info)(notice.words);
}

void Announcer::stopping(const message::Stop& order, bool by_own_signal) {
  if (std::exchange(phase_, "stopping") == "stopping") return;
  record("stopping", {{"attempt", order.attempt}, {"message", order.reason}});
  if (speaks_ && !by_own_signal) log::info("stopping the workers: " + order.reason);
}

void Announcer::regrouping(const message::Regroup& regroup) {
  if (phase_ != "spare") phase_ = "waiting";
  if (regroup.reason.empty()) return;
  record("restarting",
         {{"message", regroup.reason}, {"restarts", regroup.history.restarts}, {"failure", regroup.after}});
  if (!speaks_) return;
  for (const auto& line : regroup.after ? describe_failure(*regroup.after) : Strings()) log::error(line);
  log::error(regroup.reason);
}

Readout Announcer::readout(const Membership& membership) const {
  const auto history = membership.history().value_or(message::History());
  const auto place = outcome_.place.value_or(message::Assigned{.nodes = 0, .world_size = 0});
  Readout readout;
  if (membership.is_cut_off()) readout.trouble = "this node is cut off from its job";
  const auto add = [&](const char* name, const char* help, double value,
                       std::map<std::string, std::string> labels = {}) {
    labels.emplace("node", node_.info().host);
    readout.gauges.push_back({name, help, value, std::move(labels)});
  };
  add("phase", "1 for this node's phase", 1, {{"phase", std::string(phase_)}, {"job_id", place.run_id}});
  add("attempt", "The last attempt that started, from 0", history.attempt);
  add("restarts_total", "Restarts after a failure", history.restarts);
  add("nodes", "Nodes in the job", place.nodes);
  add("world_size", "Workers in the job", place.world_size);
  add("server_silence_seconds", "Since the server was last heard", to_seconds(membership.silence()));
  const auto findings = condense(outcome_.findings);
  for (const auto severity : {Severity::error, Severity::warning})
    add("findings", "Findings of the checks",
        static_cast<double>(std::ranges::count(findings, severity, &Finding::severity)),
        {{"severity", std::string(name_of(severity))}});
  return readout;
}

void Announcer::found(const Findings& findings, bool aloud) {
  append(outcome_.findings, findings);
  if (!aloud || settings_.mode != Mode::run) return;
  for (const auto& [important, line] : describe_findings(findings, outcome_))
    (important ? log::error : log::info)(line);
}

void Announcer::ended(const message::End& ending) {
  outcome_.ending = ending;
  speaks_ = true;
  phase_ = "ended";
  record("ended", {{"status", ending.status}, {"message", ending.reason}, {"failure", ending.failure}});
  outcome_.findings = condense(std::move(outcome_.findings));
  const bool was_checked = ending.reason.empty() && !ending.failure;
  if (settings_.json) {
    outputs_[Stream::out].say(dump_json(json_report(current()), 2) + '\n');
  } else if (settings_.mode == Mode::env && was_checked) {
    outputs_[Stream::out].say(shell_script(current()));
    for (const auto& [important, line] : describe_findings(outcome_.findings, outcome_))
      (important ? log::error : log::info)(line);
  } else if (settings_.mode == Mode::doctor && outcome_.place) {
    outputs_[Stream::out].say(doctor_report(current()));
  }
  if (settings_.mode == Mode::run && ending.status == exit_status::check_failed && was_checked) {
    log::error("a check failed, so the entrypoint did not run on any node");
  }
  if (ending.told_by_another) return;
  for (const auto& line : describe_ending(ending)) log::error(line);
}

Async<> Announcer::write_files() {
  std::map<std::string, std::string> files;
  if (!settings_.report_file.empty()) files[settings_.report_file] = dump_json(json_report(current()), 2) + '\n';
  if (!settings_.html_file.empty()) files[settings_.html_file] = html_report(current());
  if (outcome_.ending && outcome_.ending->status != exit_status::success) {
    write_termination_log(env_, join(describe_cause(outcome_), "\n"));
    if (const auto path = value_of(env_, "TORCHELASTIC_ERROR_FILE"); !path.empty())
      files[path] = dump_json(torchelastic_error(outcome_, std::time(nullptr)));
  }
  if (outcome_.ending) co_await events_.flush(Clock::now() + file_time);
  if (files.empty()) co_return;
  const std::function<void()> write = [files] {
    for (const auto& [path, content] : files) {
      try {
        replace_file(path, content);
      } catch (const std::system_error& error) {
        log::warn(text("cannot write {}: {}", path, error.code().message()));
      }
    }
  };
  const bool written = co_await run_blocking(loop_, write, Clock::now() + file_time);
  if (!written) log::warn(text("gave up waiting to write {}", files.begin()->first));
}

}  // namespace gpulaunch
