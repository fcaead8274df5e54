#include "launcher/process/call.hpp"

#include <csignal>

#include "launcher/base/fd.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t kept_errors = 4096;
constexpr std::size_t errors_limit = 64U << 20U;
constexpr auto term_timeout = 500ms;
constexpr auto call_kill_timeout = 2s;

}  // namespace

// Shared with the coroutines that move the bytes, which can outlive the call by a moment.
struct Call::Pipes {
  using Descriptor = asio::posix::stream_descriptor;

  Pipes(Loop& loop, std::size_t limit) : input(loop), output(loop), errors(loop), changed(loop), output_limit(limit) {}

  void cut_short(CallOutcome::End why) {
    if (outcome.end == CallOutcome::End::exited) outcome.end = why;
    settled = true;
    changed.notify();
  }

  void offer_lines() {
    auto& pending = outcome.output;
    for (auto end = pending.find('\n'); end != std::string::npos; end = pending.find('\n')) {
      if (!take_line(pending.substr(0, end))) return void(take_line = nullptr);
      pending.erase(0, end + 1);
    }
  }

  void take(const Descriptor& from, std::string_view bytes) {
    if (&from == &errors) {
      errors_seen += bytes.size();
      outcome.errors += bytes;
      outcome.errors.erase(0, outcome.errors.size() - std::min(outcome.errors.size(), kept_errors));
    } else {
      outcome.output += bytes;
      if (take_line && contains(bytes, "\n")) offer_lines();
    }
    if (flooded()) cut_short(CallOutcome::End::flooded);
  }

  [[nodiscard]] bool flooded() const { return outcome.output.size() > output_limit || errors_seen > errors_limit; }

  // False at the end of the stream.
  bool read_available(Descriptor& from) {
    std::array<char, 65536> chunk;  // NOLINT(cppcoreguidelines-pro-type-member-init): read fills it
    while (from.is_open() && !flooded()) {
      const auto got = ::read(from.native_handle(), chunk.data(), chunk.size());
      if (got <= 0) return got < 0 && errno == EAGAIN;
      take(from, {chunk.data(), static_cast<std::size_t>(got)});
    }
    return false;
  }

  static Async<> read_all(std::shared_ptr<Pipes> self, Descriptor Pipes::* member) {
    auto& from = (*self).*member;
    ErrorCode error;
    while (!error && self->read_available(from)) co_await from.async_wait(Descriptor::wait_read, into(error));
  }

  static Async<> write_all(std::shared_ptr<Pipes> self) {
    ErrorCode error;
    while (!self->unsent.empty() && !error) {
      const auto batch = std::exchange(self->unsent, {});
      co_await asio::async_write(self->input, asio::buffer(batch), into(error));
    }
    self->writing = false;
    if (self->input_complete) self->input.close(error);
  }

  Descriptor input;
  Descriptor output;
  Descriptor errors;
  Condition changed;
  std::size_t output_limit;
  std::size_t errors_seen = 0;
  std::string unsent;
  std::function<bool(const std::string&)> take_line;
  CallOutcome outcome;
  bool writing = false;
  bool input_complete = false;
  bool exited = false;
  bool settled = false;  // exited, or to be ended
};

Call::Call(Loop& loop, Reaper& reaper, Command command, std::size_t output_limit)
    : loop_(loop), pipes_(std::make_shared<Pipes>(loop, output_limit)) {
  auto input = make_pipe();
  auto output = make_pipe();
  auto errors = make_pipe();
  command.input = input.read.get();
  command.output = output.write.get();
  command.errors = errors.write.get();
  child_.emplace(reaper, command, [pipes = pipes_] {
    pipes->exited = pipes->settled = true;
    pipes->changed.notify();
  });
  set_nonblocking(output.read.get());
  set_nonblocking(errors.read.get());
  pipes_->input.assign(input.write.release());
  pipes_->output.assign(output.read.release());
  pipes_->errors.assign(errors.read.release());
  start(loop, Pipes::read_all(pipes_, &Pipes::output));
  start(loop, Pipes::read_all(pipes_, &Pipes::errors));
}

Call::~Call() {
  ErrorCode ignored;
  for (auto* descriptor : {&pipes_->input, &pipes_->output, &pipes_->errors}) descriptor->close(ignored);
}

void Call::send(const std::string& input, bool last) {
  if (pipes_->input_complete) return;
  pipes_->unsent += input;
  pipes_->input_complete = last;
  if (!std::exchange(pipes_->writing, true)) start(loop_, Pipes::write_all(pipes_));
}

void Call::on_line(std::function<bool(const std::string&)> handler) { pipes_->take_line = std::move(handler); }

void Call::stop() {
  if (!pipes_->exited) pipes_->cut_short(CallOutcome::End::stopped);
}

Async<> Call::run_until(Instant deadline) { co_await pipes_->changed.wait_for(pipes_->settled, deadline); }

Async<> Call::end() {
  auto& pipes = *pipes_;
  if (!pipes.exited) {
    pipes.cut_short(CallOutcome::End::timed_out);
    child_->signal_group(SIGTERM);
    co_await pipes.changed.wait_for(pipes.exited, Clock::now() + term_timeout);
  }
  child_->signal_group(SIGKILL);
  co_await pipes.changed.wait_for(pipes.exited, Clock::now() + call_kill_timeout);
}

Async<CallOutcome> Call::wait(Instant deadline) {
  co_await with_cleanup(run_until(deadline), end());
  auto& pipes = *pipes_;
  const auto& child = child_.value();
  pipes.read_available(pipes.output);
  pipes.read_available(pipes.errors);
  pipes.outcome.status = child.status().value_or(ExitStatus{.signal = SIGKILL});
  if (!pipes.exited) pipes.outcome.stuck_pid = child.pid();
  co_return std::move(pipes.outcome);
}

std::optional<std::string> describe_trouble(const CallOutcome& outcome, double timeout_seconds) {
  std::string trouble;
  switch (outcome.end) {
    case CallOutcome::End::exited:
      if (outcome.status.succeeded()) return std::nullopt;
      trouble = outcome.status.describe();
      break;
    case CallOutcome::End::timed_out:
      trouble = text("gave no answer within {:g} s", timeout_seconds);
      break;
    case CallOutcome::End::flooded:
      return "printed more than the limit";
    case CallOutcome::End::stopped:
      trouble = "was stopped";
  }
  if (outcome.stuck_pid != 0) trouble += text(", and its pid {} outlasted SIGKILL", outcome.stuck_pid);
  const auto last_output = last_lines(outcome.errors, 1);
  return last_output.empty() ? trouble : text("{}: {}", trouble, last_output.substr(0, 300));
}

}  // namespace gpulaunch
