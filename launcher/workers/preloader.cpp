#include "launcher/workers/preloader.hpp"

#include <sched.h>
#include <sys/socket.h>

#include <boost/asio/read_until.hpp>
#include <cstring>

#include "launcher/base/log.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/process/probe.hpp"
#include "scripts/preload_guard_py.hpp"
#include "scripts/preload_imports_py.hpp"
#include "scripts/preload_py.hpp"
#include "scripts/preload_state_py.hpp"
#include "scripts/preload_text_py.hpp"

namespace gpulaunch {
namespace {

// The source is in a variable, which leaves __main__ empty and the script's name in ps.
constexpr const char* preload_bootstrap =
    "exec(compile(__import__('os').environ.pop('GPULAUNCH_PRELOADER'), 'gpulaunch_preload', 'exec'), {})";
constexpr auto fork_time = 30s;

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

// What preload.py needs besides its own source. A module comes after those that it imports.
std::string preload_parts() {
  const auto part = [](std::string_view name, std::string_view source) { return Json::array({name, source}); };
  const auto modules = Json::array(
      {part("preload_imports", embedded::preload_imports_py()), part("preload_state", embedded::preload_state_py()),
       part("preload_text", embedded::preload_text_py()), part("preload_guard", embedded::preload_guard_py())});
  return Json{{"modules", modules}, {"read_by_libraries", read_by_libraries()}}.dump();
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

  asio::posix::stream_descriptor control;
  Environment env;
  CapturedOutput output;
  CapturedOutput errors;
  std::optional<Child> process;
  bool has_answered = false;
  std::string problem;
  Strings looked_up;
};

Preloader::Preloader(Loop& loop, Reaper& reaper, const WorkerSettings& settings)
    : loop_(loop), reaper_(reaper), settings_(settings) {}

Preloader::~Preloader() = default;

void Preloader::end() {
  // The coroutine that waits for its answer shares it.
  if (interpreter_) std::exchange(interpreter_, nullptr)->process.reset();
}

bool Preloader::is_running() const { return interpreter_->process && !interpreter_->process->status(); }

void Preloader::prepare(const std::string& python, const Environment& env) {
  if (settings_.preload.empty() || has_declined_ || python.empty()) return;
  if (interpreter_) {
    const bool was_killed = !is_running() && interpreter_->has_answered && interpreter_->problem.empty();
    if (!was_killed && changed_variable(interpreter_->env, env, interpreter_->looked_up).empty()) return;
    interpreter_->process.reset();
  }
  auto [ours, theirs] = make_socket_pair();
  interpreter_ = std::make_shared<Interpreter>(loop_, std::move(ours), env);
  Command command{{python, "-u", "-c", preload_bootstrap, join(settings_.preload, ",")},
                  env,
                  theirs.get(),
                  interpreter_->output.descriptor(),
                  interpreter_->errors.descriptor()};
  if (settings_.launch == Launch::module) command.argv.emplace_back("-m");
  append(command.argv, settings_.entrypoint);
  command.env["GPULAUNCH_PRELOADER"] = embedded::preload_py();
  command.env["GPULAUNCH_PRELOADER_PARTS"] = preload_parts();
  interpreter_->process.emplace(reaper_, command, [] {});
  start(loop_, hear(interpreter_, reaper_.changes()));
}

Async<> Preloader::hear(std::shared_ptr<Interpreter> interpreter, Condition& changed) {
  std::string line;
  ErrorCode error;
  co_await asio::async_read_until(interpreter->control, asio::dynamic_buffer(line), '\n', into(error));
  if (error) {
    interpreter->problem = "the import failed: " + interpreter->errors.text();
  } else {
    const auto answer = parse_json(line);
    interpreter->problem = answer.at("problem").get<std::string>();
    interpreter->looked_up = answer.at("variables").get<Strings>();
  }
  interpreter->has_answered = true;
  changed.notify();
}

bool Preloader::decline(const std::string& why) {
  log::warn("--preload has no effect, and the workers start the ordinary way: " + why);
  has_declined_ = true;
  end();
  return false;
}

Async<bool> Preloader::can_fork(std::vector<Command> commands, const bool& cancelled) {
  while (interpreter_ && !interpreter_->has_answered && !cancelled) co_await reaper_.changes().wait();
  if (!interpreter_ || cancelled) co_return false;
  if (!interpreter_->problem.empty()) co_return decline(interpreter_->problem);
  for (auto& command : commands) {
    // Each worker gets its own as it starts.
    command.env["TORCHELASTIC_ERROR_FILE"] = "";
    const auto name = changed_variable(interpreter_->env, command.env, interpreter_->looked_up);
    if (!name.empty()) co_return decline(text("{} is read at import, and the workers get another value", name));
  }
  co_return true;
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
