#include "launcher/agent/caller.hpp"

#include "launcher/base/fd.hpp"
#include "launcher/base/status.hpp"
#include "launcher/base/threads.hpp"
#include "launcher/model/function_call.hpp"
#include "launcher/process/file_stream.hpp"
#include "launcher/report/text_report.hpp"

namespace gpulaunch {
namespace {

Json outcome_of(const LaunchState& state, bool awaits_every_rank) {
  const auto place = state.place.value_or(message::Assigned());
  const int own_ranks = state.place && state.attempts > 0 ? state.workers : 0;
  return {{"attempt", state.attempt},
          {"first_rank", awaits_every_rank ? 0 : place.first_rank},
          {"ranks", awaits_every_rank ? place.world_size : own_ranks},
          {"failure", state.ending.value_or(message::End()).failure},
          {"cause", join(describe_cause(state), "\n")}};
}

}  // namespace

Caller::Caller(Loop& loop, CallerSetup setup, const fs::path& scratch, Environment& env)
    : loop_(loop), setup_(std::move(setup)), directory_(value_of(env, function_call::directory_variable)) {
  if (setup_.mark.empty()) return;
  if (scratch.empty())
    throw LaunchError(exit_status::internal_error, "no temporary directory is writable on " + host_name());
  env[function_call::directory_variable] = directory_ = make_unique_directory(scratch, "call-");
  FileReceiver(directory_, function_call::input_prefix).take(std::exchange(setup_.files, {}));
}

Async<> Caller::answer(LaunchState state, bool reports) {
  if (directory_.empty()) co_return;
  const auto outcome =
      reports || !setup_.awaits_every_rank ? dump_json(outcome_of(state, setup_.awaits_every_rank)) : "";
  const auto name = text("{}outcome", function_call::output_prefix);
  // A failed job's results are of no use, and may be large.
  const bool has_succeeded = state.ending && state.ending->status == exit_status::success;
  const std::string wanted(has_succeeded ? function_call::output_prefix : name);
  const std::function<void()> send = [directory = directory_, mark = setup_.mark, outcome, name, wanted] {
    if (!outcome.empty()) replace_file(directory / name, outcome);
    if (mark.empty()) return;
    write_all(STDOUT_FILENO, mark);
    stream_files(directory, wanted, [](std::string_view bytes) { write_all(STDOUT_FILENO, bytes); });
  };
  co_await run_blocking(loop_, send, never);
}

}  // namespace gpulaunch
