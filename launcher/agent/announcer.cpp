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

Announcer::Announcer(Loop& loop, Outputs& outputs, const Settings& settings, const Node& node, const Environment& env)
    : loop_(loop), outputs_(outputs), settings_(settings), node_(node), env_(env) {}

const LaunchOutcome& Announcer::current() {
  outcome_.host = node_.info().host;
  outcome_.workers = node_.info().workers;
  outcome_.inventory = node_.inventory();
  outcome_.variables = node_.variables().explained();
  return outcome_;
}

void Announcer::checked(const CheckReport& report, bool aloud) {
  outcome_.summaries = report.summaries;
  outcome_.strict = report.strict;
  if (aloud && settings_.mode == Mode::run && !report.checks_repeat) {
    log::info(describe_job(current(), settings_.workers.launch != Launch::program));
    for (const auto& line : describe_checks(outcome_)) log::info(line);
    for (const auto& line : describe_variables(outcome_)) log::debug(line);
  }
  found(report.findings, aloud);
}

void Announcer::found(const Findings& findings, bool aloud) {
  append(outcome_.findings, findings);
  if (!aloud || settings_.mode != Mode::run) return;
  for (const auto& [important, line] : describe_findings(findings, outcome_))
    (important ? log::error : log::info)(line);
}

void Announcer::ended(const message::End& ending) {
  outcome_.ending = ending;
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
