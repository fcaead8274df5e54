#include "launcher/workers/preloader.hpp"

#include <sched.h>
#include <sys/socket.h>

#include <boost/asio/read_until.hpp>
#include <csignal>
#include <cstring>

#include "launcher/base/log.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/stacks.hpp"
#include "launcher/process/probe.hpp"
#include "scripts/preload_guard_py.hpp"
#include "scripts/preload_imports_py.hpp"
#include "scripts/preload_plan_py.hpp"
#include "scripts/preload_py.hpp"
#include "scripts/preload_server_py.hpp"
#include "scripts/preload_state_py.hpp"
#include "scripts/preload_steps_py.hpp"
#include "scripts/preload_text_py.hpp"
#include "scripts/preload_worker_py.hpp"

namespace gpulaunch {
namespace {

// The source is in a variable, which leaves __main__ empty and the script's name in ps.
constexpr const char* preload_bootstrap =
    "exec(compile(__import__('os').environ.pop('GPULAUNCH_PRELOADER'), 'gpulaunch_preload', 'exec'), {})";
constexpr auto fork_time = 30s;
constexpr auto stack_time = 200ms;

// How the names of variables start that native libraries read as they load, where Python cannot see the look-up.
Strings read_by_libraries() {
  return {"OMP_", "GOMP_", "KMP_",  "MKL_",   "OPENBLAS_", "GOTO_",      "BLIS_",
          "NPY_", "GLOG_", "ATEN_", "ARROW_", "TF_CPP_",   "TORCH_CPP_", "PYTORCH_"};
}

bool is_read_at_load(const std::string& name) {
  Strings starts{"LD_", "GLIBC_", "MALLOC_", "PYTHON"};
  append(starts, read_by_libraries());
  return std::ranges::any_of(starts, [&](const std::string& start) { return name.starts_with(start); });
}

// How the names of variables start that tell workers or attempts apart.
Strings workers_variables() {
  return {"RANK",  "WORLD_SIZE", "LOCAL_RANK",    "LOCAL_WORLD_SIZE", "GROUP_RANK",          "GROUP_WORLD_SIZE",
          "ROLE_", "MASTER_",    "TORCHELASTIC_", "JAX_COORDINATOR_", "JAX_LOCAL_DEVICE_IDS"};
}

// preload.py's other files. Each comes after those that it imports.
Json preload_parts() {
  const auto part = [](std::string_view name, std::string_view source) { return Json::array({name, source}); };
  return Json::array(
      {part("preload_plan", embedded::preload_plan_py()), part("preload_imports", embedded::preload_imports_py()),
       part("preload_state", embedded::preload_state_py()), part("preload_text", embedded::preload_text_py()),
       part("preload_guard", embedded::preload_guard_py()), part("preload_worker", embedded::preload_worker_py()),
       part("preload_steps", embedded::preload_steps_py()), part("preload_server", embedded::preload_server_py())});
}

// Empty when none did.
std::string changed_variable(const Environment& before, const Environment& after, const Strings& looked_up) {
  for (const auto* env : {&before, &after}) {
    for (const auto& [name, value] : *env) {
      if (lookup(before, name) != lookup(after, name) && (is_read_at_load(name) || has(looked_up, name))) return name;
    }
  }
  return "";
}

void send_descriptors(int socket, const std::array<int, 4>& descriptors) {
  char byte = 0;
  iovec content{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof descriptors)> control{};
  msghdr message{.msg_iov = &content, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
  const cmsghdr header{.cmsg_len = CMSG_LEN(sizeof descriptors), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(control.data(), &header, sizeof header);
  std::memcpy(&control[CMSG_LEN(0)], descriptors.data(), sizeof descriptors);
  ::sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
}

}  // namespace

struct Preloader::Interpreter {
  Interpreter(Loop& loop, Fd socket, Environment variables)
      : control(loop, socket.release()), env(std::move(variables)) {}

  void take(const Json& answer) {
    problem = answer.value("problem", "");
    staleness = answer.value("staleness", "");
    looked_up = answer.value("variables", Strings());
    has_answered = has_imported = true;
    if (const auto summary = answer.value("summary", ""); !summary.empty() && problem.empty())
      log::debug(text("preloading took {:.3f} s: {}", to_seconds(Clock::now() - started), summary));
  }

  [[nodiscard]] std::string whereabouts() const {
    for (const auto& line : split(stack, '\n')) {
      if (const auto frame = parse_frame(line); frame && !frame->file.starts_with('<'))
        return text(", at {}:{}", frame->file, frame->line);
    }
    return "";
  }

  asio::posix::stream_descriptor control;
  Environment env;
  CapturedOutput output;
  CapturedOutput errors;
  std::optional<Child> process;
  Instant started = Clock::now();
  bool has_imported = false;
  bool has_answered = false;  // our last question
  std::string problem;
  std::string staleness;
  std::string stack;
  // Until it says, those that choose the GPUs are likely.
  Strings looked_up{"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"};
};

Preloader::Preloader(Loop& loop, Reaper& reaper, const WorkerSettings& settings, const CheckSettings& checks,
                     const OutputSettings& output)
    : loop_(loop),
      reaper_(reaper),
      settings_(settings),
      output_(output),
      patience_(from_seconds(checks.timeout_seconds)) {}

Preloader::~Preloader() = default;

void Preloader::end() {
  // The coroutine that waits for its answer shares it.
  if (interpreter_) std::exchange(interpreter_, nullptr)->process.reset();
}

void Preloader::retire() {
  if (interpreter_ && interpreter_->has_imported) end();
}

void Preloader::prepare(const std::string& python, const Environment& env) {
  if (has_declined_ || python.empty()) return;
  python_ = python;
  env_ = env;
  if (!interpreter_ || !changed_variable(interpreter_->env, env, interpreter_->looked_up).empty()) launch();
}

void Preloader::launch() {
  end();
  auto [ours, theirs] = make_socket_pair();
  interpreter_ = std::make_shared<Interpreter>(loop_, std::move(ours), env_);
  Command command{{python_, "-u", "-c", preload_bootstrap},
                  env_,
                  theirs.get(),
                  interpreter_->output.descriptor(),
                  interpreter_->errors.descriptor()};
  if (settings_.launch == Launch::module) command.argv.emplace_back("-m");
  append(command.argv, settings_.entrypoint);
  const bool is_direct = output_.tee.selects_none() && output_.redirects.selects_none();
  const Json given{
      {"parts", preload_parts()},
      {"modules", settings_.preload.value_or(Strings())},
      {"python", python_},
      {"terminals", {is_direct && ::isatty(STDOUT_FILENO) != 0, is_direct && ::isatty(STDERR_FILENO) != 0}},
      {"read_by_libraries", read_by_libraries()},
      {"workers_variables", workers_variables()}};
  command.env["GPULAUNCH_PRELOADER"] = embedded::preload_py();
  command.env["GPULAUNCH_PRELOADER_PARTS"] = dump_json(given);
  interpreter_->process.emplace(reaper_, command, [] {});
  log::debug(text("preloading has begun, in pid {}", interpreter_->process->pid()));
  start(loop_, hear(interpreter_, reaper_.changes()));
}

// Its lines are answers, or a stack that we asked for.
Async<> Preloader::hear(std::shared_ptr<Interpreter> interpreter, Condition& changed) {
  std::string heard;
  for (ErrorCode error; !error; changed.notify()) {
    const auto size =
        co_await asio::async_read_until(interpreter->control, asio::dynamic_buffer(heard), '\n', into(error));
    if (const auto answer = Json::parse(heard.substr(0, size), nullptr, false); answer.is_object()) {
      interpreter->take(answer);
    } else {
      interpreter->stack += heard.substr(0, size);
    }
    heard.erase(0, size);
  }
  if (!interpreter->has_imported) interpreter->problem = "the import failed: " + interpreter->errors.text();
  interpreter->staleness = "the preloading Python has ended";
  interpreter->has_answered = interpreter->has_imported = true;
  changed.notify();
}

bool Preloader::decline(const std::string& why) {
  if (settings_.preload.value_or(Strings()).empty()) {
    log::debug("nothing is preloaded, and the workers start the ordinary way: " + why);
  } else {
    log::warn("--preload has no effect, and the workers start the ordinary way: " + why);
  }
  has_declined_ = true;
  end();
  return false;
}

// A slow import goes on, for the next attempt. Ordinary workers then stall as it does, where the watch can see them.
Async<bool> Preloader::await_answer(const bool& cancelled) {
  const auto since = Clock::now();
  const auto is_awaited = [&] { return interpreter_ && !interpreter_->has_answered && !cancelled; };
  for (const auto time : {patience_ / 4, patience_ / 2, patience_}) {
    while (is_awaited() && Clock::now() < since + time) co_await reaper_.changes().wait(since + time);
    if (!is_awaited()) break;
    interpreter_->stack.clear();
    if (interpreter_->process) interpreter_->process->signal(SIGURG);
    co_await pause_for(loop_, stack_time);
    if (!is_awaited()) break;
    const auto where = interpreter_->whereabouts();
    log::info(
        time == patience_
            ? text("preloading has not ended within --check-timeout{}, so the workers start the ordinary way", where)
            : text("waiting, {:.0f} s so far: preloading is still in an import{}", to_seconds(time), where));
  }
  co_return interpreter_ && interpreter_->has_answered && !cancelled;
}

std::string Preloader::obstacle_in(std::vector<Command> commands) const {
  if (!interpreter_->problem.empty()) return interpreter_->problem;
  if (!interpreter_->staleness.empty()) return interpreter_->staleness;
  for (auto& command : commands) {
    // Libraries size their pools of threads as they load, and their memory stays where it was first touched.
    if (!command.cpus.empty() && settings_.preload == Strings()) return "--numa-binding must come before the imports";
    // Each worker gets its own as it starts.
    command.env["TORCHELASTIC_ERROR_FILE"] = "";
    const auto name = changed_variable(interpreter_->env, command.env, interpreter_->looked_up);
    if (!name.empty()) return text("{} is read at import, and the workers get another value", name);
  }
  return "";
}

Async<bool> Preloader::can_fork(std::vector<Command> commands, const bool& cancelled) {
  if (interpreter_ && interpreter_->has_answered && interpreter_->problem.empty() && interpreter_->staleness.empty()) {
    interpreter_->has_answered = false;
    ::send(interpreter_->control.native_handle(), "?", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
  }
  bool has_answer = co_await await_answer(cancelled);
  if (has_answer && interpreter_->problem.empty()) {
    const auto name = changed_variable(interpreter_->env, env_, interpreter_->looked_up);
    if (const auto why = name.empty() ? interpreter_->staleness : name + " has changed"; !why.empty()) {
      log::debug("preloading again: " + why);
      launch();
      has_answer = co_await await_answer(cancelled);
    }
  }
  if (!has_answer) co_return false;
  const auto obstacle = obstacle_in(std::move(commands));
  co_return obstacle.empty() || decline(obstacle);
}

Async<bool> Preloader::fork(Command command, std::function<void(pid_t)> adopt) {
  if (!interpreter_) co_return false;
  auto sockets = make_socket_pair();
  asio::posix::stream_descriptor link(loop_, sockets.first.release());
  const std::array descriptors{STDIN_FILENO, command.output < 0 ? STDOUT_FILENO : command.output,
                               command.errors < 0 ? STDERR_FILENO : command.errors, sockets.second.get()};
  send_descriptors(interpreter_->control.native_handle(), descriptors);
  sockets.second.reset();
  Alarm alarm(loop_);
  alarm.set(Clock::now() + fork_time, [&link] { link.close(); });
  std::string digits(10, ' ');
  ErrorCode error;
  co_await asio::async_read(link, asio::buffer(digits), into(error));
  const auto worker = static_cast<pid_t>(parse_integer(trim(digits)).value_or(0));
  co_await throw_if_cancelled();
  if (error || worker <= 0) co_return decline("the interpreter did not fork");
  adopt(worker);
  cpu_set_t cpus{};
  for (const int cpu : command.cpus) CPU_SET(cpu, &cpus);
  if (!command.cpus.empty()) ::sched_setaffinity(worker, sizeof cpus, &cpus);
  const auto bytes = encode_command(command);
  co_await asio::async_write(link, asio::buffer(bytes), into(error));
  co_return true;
}

}  // namespace gpulaunch
