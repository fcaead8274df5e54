#include "launcher/report/reporter.hpp"

#include "launcher/base/files.hpp"
#include "launcher/base/status.hpp"
#include "launcher/report/console_view.hpp"
#include "launcher/report/html_report.hpp"
#include "launcher/report/json_report.hpp"
#include "launcher/report/leave_cause.hpp"
#include "launcher/report/text_report.hpp"
#include "launcher/slurm/job_record.hpp"

namespace gpulaunch {
namespace {

constexpr auto file_time = 10s;

bool replace_files(const std::map<std::string, std::string>& files) {
  bool wrote_all = true;
  for (const auto& [path, content] : files) {
    try {
      replace_file(path, content);
    } catch (const std::system_error& error) {
      log::warn(text("cannot write {}: {}", path, error.code().message()));
      wrote_all = false;
    }
  }
  return wrote_all;
}

}  // namespace

Reporter::Reporter(Loop& loop, Outputs& outputs, const ReportSettings& settings, const Environment& env,
                   LaunchState state)
    : loop_(loop),
      outputs_(outputs),
      settings_(settings),
      env_(env),
      state_(std::move(state)),
      events_(loop, settings.events_file),
      page_(loop, state_.mode == Mode::run ? settings.html_file : "", state_,
            {0, value_of(env, "SLURM_JOB_ID"), slurm_restarts(env)}) {}

void Reporter::publish(const Event& event) {
  if (!state_.apply(event)) return;
  show_on_console(event, state_);
  page_.add(event);
  on_event_(event);
  if (auto line = state_.prints ? event_json(event) : Json(); !line.is_null()) {
    line["node"] = state_.host;
    events_.add(std::move(line));
  }
}

void Reporter::print_result() {
  auto& out = outputs_[Stream::out];
  if (settings_.json) {
    out.say(dump_json(json_report(state_), 2) + '\n');
  } else if (state_.mode == Mode::env && state_.ending->reason.empty()) {
    out.say(shell_script(state_));
    show_findings(state_.findings, state_);
  } else if (state_.mode == Mode::doctor && state_.place) {
    out.say(doctor_report(state_));
  }
}

Async<> Reporter::write_files() {
  std::map<std::string, std::string> files;
  if (!settings_.report_file.empty()) files[settings_.report_file] = dump_json(json_report(state_), 2) + '\n';
  if (!settings_.html_file.empty() && state_.mode != Mode::run) files[settings_.html_file] = html_report(state_);
  if (state_.ending && state_.ending->status != exit_status::success) {
    write_termination_log(env_, join(describe_cause(state_), "\n"));
    if (const auto path = value_of(env_, "TORCHELASTIC_ERROR_FILE"); !path.empty())
      files[path] = dump_json(torchelastic_error(state_, std::time(nullptr)));
  }
  if (!files.empty()) {
    lost_a_file_ = true;
    const auto write = [files] { return replace_files(files); };
    const auto wrote_all = co_await call_blocking(loop_, write, Clock::now() + file_time);
    if (!wrote_all) log::warn(text("gave up waiting to write {}", files.begin()->first));
    lost_a_file_ = wrote_all != true;
  }
  if (!state_.ending) co_return;
  co_await events_.flush(Clock::now() + file_time);
  co_await page_.flush(Clock::now() + file_time);
}

}  // namespace gpulaunch
