#include <sys/socket.h>

#include <atomic>
#include <csignal>
#include <list>

#include <boost/asio/read_until.hpp>
#include <boost/asio/write.hpp>
#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"
#include "launcher/inventory/python.hpp"
#include "launcher/placement/remote.hpp"
#include "launcher/placement/results.hpp"
#include "launcher/placement/starters.hpp"
#include "launcher/process/file_stream.hpp"
#include "launcher/process/keeper.hpp"
#include "launcher/process/keeper_link.hpp"
#include "launcher/process/outputs.hpp"
#include "launcher/process/reaper.hpp"
#include "launcher/report/leave_cause.hpp"

namespace gpulaunch {
namespace {

constexpr int ssh_failed = 255;
constexpr auto login_time = 30s;
// Beyond the workers' grace, for a host whose connection hangs once the job is over.
constexpr auto straggler_time = 30s;
constexpr Duration draining_time = 5s;
constexpr Duration slow_reader_time = 10min;

// These describe this machine or this login, and the other end has its own.
bool stays_here(const std::string& name) {
  const Strings whole{"HOME", "USER",    "LOGNAME",    "HOSTNAME",   "HOST", "SHELL", "TMPDIR",
                      "TERM", "DISPLAY", "XAUTHORITY", "KRB5CCNAME", "MAIL", "_"};
  const Strings starts{"SSH_", "XDG_", "DBUS_", "SLURM", "KUBERNETES_", "TMUX"};
  return has(whole, name) ||
         std::ranges::any_of(starts, [&](const std::string& start) { return name.starts_with(start); });
}

Environment environment_to_send(Environment env) {
  // A copy of the program has no Python beside it.
  const auto own_directory = real_path("/proc/self/exe").parent_path();
  if (const auto python = choose_python(env, own_directory).executable; fs::path(python).parent_path() == own_directory)
    env["PYTHON_EXEC"] = python;
  std::erase_if(env, [](const auto& entry) { return stays_here(entry.first); });
  return env;
}

// One ssh. Destroying this ends it, and with it the node.
struct Login {
  Login(Loop& loop, Reaper& reaper, ListedHost listed, const Environment& env, OutputPump& errors)
      : host(std::move(listed)), input(loop), output(loop), timeout(loop) {
    auto [ours, theirs] = make_socket_pair();
    auto out = make_pipe();
    auto err = make_output_pipe(std::nullopt);
    const Command command{{"ssh", "-T", "--", host.name, remote::bootstrap_command()},
                          env,
                          theirs.get(),
                          out.write.get(),
                          err.write.get()};
    ssh.emplace(reaper, command, [] {});
    input.assign(ours.release());
    output.assign(out.read.release());
    errors.add({.from = std::move(err.read)});
  }

  Async<> send(std::string_view bytes) {
    ErrorCode ignored;
    co_await asio::async_write(input, asio::buffer(bytes), into(ignored));
  }

  Async<std::optional<std::string>> next_line() {
    ErrorCode error;
    const auto size = co_await asio::async_read_until(output, asio::dynamic_buffer(unread), '\n', into(error));
    if (error) co_return std::nullopt;
    co_return std::exchange(unread, unread.substr(size)).substr(0, size - 1);
  }

  // Of SSH_CONNECTION; empty where the server did not set it.
  [[nodiscard]] std::string address(std::size_t place) const {
    return connection && connection->size() == 4 ? connection->at(place) : "";
  }
  // Where the host saw us come from, and where ssh reached it.
  [[nodiscard]] std::string our_address() const { return address(0); }
  [[nodiscard]] std::string its_address() const { return address(2); }

  Async<> invite(remote::Invitation invitation) {
    const auto bytes = remote::encode(invitation);
    co_await send(bytes);
    if (invitation.port == 0) co_return;
    const auto line = co_await next_line();
    reaches_server = line == text("{}1", remote::reaches_server);
  }

  Async<> bootstrap(std::string_view program, std::string preamble, Instant deadline) {
    timeout.set(deadline, [this] {
      timed_out = true;
      output.close();
    });
    co_await send(preamble);
    while (!connection) {
      const auto line = co_await next_line();
      if (!line) break;
      if (line->starts_with(remote::ready)) connection = split_list(line->substr(remote::ready.size()), ' ');
      if (line != remote::wants_program) continue;
      timeout.cancel();
      co_await send(program);
    }
    timeout.cancel();
  }

  [[nodiscard]] const std::optional<ExitStatus>& status() const { return ssh->status(); }

  ListedHost host;
  asio::posix::stream_descriptor input;
  asio::posix::stream_descriptor output;
  Alarm timeout;
  std::optional<Child> ssh;
  std::optional<Strings> connection;  // the client's address and port, and then the server's
  std::string unread;
  bool timed_out = false;
  bool reaches_server = false;
};

// The address at which ssh reached the first host, since its name may be an alias that only this machine knows.
std::string first_address(const std::vector<Login*>& logins) {
  const auto& name = logins.front()->host.name;
  auto address = logins.front()->its_address();
  if (address.empty()) return name.substr(name.find('@') + 1);
  // It is this machine, then, which the others saw us come from.
  for (const auto* other : logins) {
    if (is_loopback_address(address) && !other->our_address().empty()) address = other->our_address();
  }
  return address;
}

class SshStarter {
 public:
  SshStarter(Loop& loop, const StartOrder& order)
      : loop_(loop),
        order_(order),
        stop_(order.signals),
        signals_(stop_.all()),
        has_signal_(loop, signals_.duplicate()),
        reaper_(loop),
        outputs_(loop, console_),
        stage_(loop),
        greetings_(loop),
        results_(loop),
        deadline_(loop) {}

  Async<> live() {
    start(loop_, pass_on_signals());
    stage_.start(run_job());
    co_await stage_.wait();
    if (!status_) status_ = status_of_nodes();
    for (auto& login : logins_) login.ssh->signal_group(SIGKILL);
    server_.reset();
    // A slow reader gets all the output, unless we were told to stop.
    give_up_at_ = never;
    if (stopped_at_) give_up_at(std::max(*stopped_at_ + draining_time, Clock::now() + 1s));
    stage_.start(drain());
    co_await stage_.wait();
    const bool lost_result = order_.output_is_the_result && console_.has_failed(Stream::out);
    // No destructor runs: a thread may be blocked on the console.
    ::_exit(lost_result && status_ == exit_status::success ? exit_status::output_failed : *status_);
  }

  void fail(const LaunchError& error) {
    log::error(error.what());
    leave_cause(order_.env, error.what());
    status_ = status_.value_or(error.status());
    stage_.cancel();
  }

 private:
  Async<> run_job() {
    log::info(text("starting {} over ssh", counted(std::ssize(order_.placement.hosts), "node")));
    co_await log_in();
    if (choose_nodes()) {
      co_await offer_server();
      co_await start_nodes();
      co_await supervise();
    } else {
      status_ = exit_status::job_broken;
    }
  }

  Async<> drain() {
    co_await outputs_.drain(never);
    co_await results_.wait(Clock::now() + draining_time);
    co_await outputs_.drain(never);
  }

  Async<> log_in() {
    const auto& hosts = order_.placement.hosts;
    const auto preamble = text("{} {}\n{}\n", remote::identity_of(program_), program_.size(),
                               printable(real_path("/proc/self/exe").string()));
    const auto deadline = Clock::now() + from_seconds(order_.join_seconds);
    const auto first_answer = std::min(deadline, Clock::now() + login_time + std::ssize(hosts) * 50ms);
    auto env = order_.env;
    env.erase(token_variable);
    for (const auto& host : hosts) {
      auto& login = logins_.emplace_back(loop_, reaper_, host, env, outputs_[Stream::err]);
      greetings_.start(login.bootstrap(program_, preamble, first_answer));
    }
    co_await greetings_.wait(deadline + 1s);
    co_await throw_if_cancelled();
    if (Clock::now() >= deadline + 1s)
      throw LaunchError(exit_status::job_broken,
                        "the program could not be copied to every host within the join timeout");
  }

  // False when too few hosts have answered.
  bool choose_nodes() {
    for (auto& login : logins_) {
      if (login.connection) nodes_.push_back(&login);
    }
    const bool enough = std::ssize(nodes_) >= order_.placement.nodes.min;
    for (auto& login : logins_) {
      if (login.connection) continue;
      const auto problem = text("cannot start a node on {}: {}", login.host.name,
                                login.timed_out ? "ssh got no answer in time" : "ssh failed, as it says above");
      (enough ? log::warn : log::error)(problem);
      if (!enough) leave_cause(order_.env, problem);
      login.ssh->signal_group(SIGKILL);
    }
    return enough;
  }

  // A laptop behind a firewall or a jump host cannot be reached.
  Async<> offer_server() {
    server_ = host_server(order_);
    for (auto* node : nodes_) {
      const int port = server_ && !node->our_address().empty() ? server_->port() : 0;
      greetings_.start(node->invite({node->our_address(), port, order_.env.at(token_variable)}));
    }
    co_await greetings_.wait(Clock::now() + login_time);
    co_await greetings_.close();
    const auto cut_off = std::ranges::find(nodes_, false, &Login::reaches_server);
    if (!server_ || cut_off == nodes_.end()) co_return;
    log::info(text("{} cannot reach this machine, so {} hosts the rendezvous, and the job cannot outlive it",
                   (*cut_off)->host.name, nodes_.front()->host.name));
    server_.reset();
  }

  Async<> start_nodes() {
    remote::Order order{fs::current_path(),
                        {0, static_cast<int>(nodes_.size()), first_address(nodes_), order_.placement.run_id},
                        order_.words,
                        environment_to_send(order_.env)};
    const auto callers_directory = lookup(order_.env, function_call::directory_variable);
    if (callers_directory) {
      order.node.results_mark = make_results_mark();
      stream_files(*callers_directory, function_call::input_prefix, [&](auto bytes) { order.callers_files += bytes; });
    }
    for (auto* login : nodes_) {
      order.node.slots = login->host.slots;
      order.node.starter = {to_seconds(Clock::now() - order_.launched), login->our_address(),
                            server_ ? server_->port() : 0};
      const auto bytes = remote::encode(order);
      co_await login->send(bytes);
      set_nonblocking(login->output.native_handle());
      Fd output(login->output.release());
      if (callers_directory) {
        auto console = make_output_pipe(std::nullopt);
        results_.start(receive_results(loop_, std::exchange(output, std::move(console.read)), std::move(console.write),
                                       order.node.results_mark, *callers_directory));
      }
      outputs_[Stream::out].add({.from = std::move(output)});
      ++order.node.index;
    }
    have_started_ = true;
  }

  Async<> supervise() {
    while (running() >= order_.placement.nodes.min && (server_ || !nodes_.front()->status()) && !has_succeeded())
      co_await reaper_.changes().wait();
    tell_nodes(sibling_agent_ended);
    // A program that took a node's place under --exec may run on.
    if (!order_.hands_over)
      give_up_at(Clock::now() + (has_succeeded() ? slow_reader_time : stop_.grace() + straggler_time));
    // The ssh of a host that has died may never end. Only a slow reader is a reason to wait for long.
    for (auto reader_was_slow = Clock::now(); running() > 0;) {
      co_await reaper_.changes().wait(Clock::now() + 100ms);
      if (outputs_.is_blocked()) reader_was_slow = Clock::now();
      if (server_ && Clock::now() - reader_was_slow > stop_.grace() + straggler_time) break;
    }
  }

  [[nodiscard]] bool has_succeeded() const {
    return std::ranges::any_of(nodes_, [](const Login* node) { return node->status() && node->status()->succeeded(); });
  }

  Async<> pass_on_signals() {
    while (true) {
      co_await has_signal_.async_wait(asio::posix::stream_descriptor::wait_read, asio::use_awaitable);
      while (const auto signal = signals_.next()) {
        if (have_started_) tell_nodes(static_cast<char>(*signal));
        if (!stop_.hear(*signal)) continue;
        stopped_at_ = stopped_at_.value_or(Clock::now());
        if (status_) {
          give_up_at(Clock::now() + (stop_.is_urgent() ? 0s : draining_time));
        } else if (!have_started_) {
          give_up_at(Clock::now());
        } else if (!order_.hands_over || stop_.is_urgent()) {
          // An ssh outlasts its node when nobody reads its output.
          give_up_at(Clock::now() + stop_.grace() + (stop_.is_urgent() ? 1 : 2) * draining_time);
        }
      }
    }
  }

  void give_up_at(Instant when) {
    deadline_.set(give_up_at_ = std::min(give_up_at_, when), [this] {
      if (give_up_at_ != never) stage_.cancel();
    });
  }

  [[nodiscard]] int status_of_nodes() const {
    const int unknown = stop_.first() != 0 ? exit_status::from_signal(stop_.first()) : exit_status::job_broken;
    if (!have_started_) return unknown;
    const auto status_of = [&](const Login* node) {
      const auto& status = node->status();
      return status && status->signal == 0 && status->code != ssh_failed ? status->code : unknown;
    };
    return common_status(collect(nodes_, status_of), order_.any_failure_counts);
  }

  [[nodiscard]] std::ptrdiff_t running() const {
    return std::ranges::count_if(nodes_, [](const Login* node) { return !node->status(); });
  }

  void tell_nodes(char byte) const {
    for (auto* node : nodes_) ::send(node->input.native_handle(), &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  }

  Loop& loop_;
  const StartOrder& order_;
  StopSignals stop_;
  SignalFd signals_;
  asio::posix::stream_descriptor has_signal_;
  Reaper reaper_;
  Console console_;
  Outputs outputs_;
  std::string program_ = remote::own_program();
  std::unique_ptr<StartersServer> server_;
  std::list<Login> logins_;
  std::vector<Login*> nodes_;
  Scope stage_;
  Scope greetings_;
  Scope results_;
  Alarm deadline_;
  Instant give_up_at_ = never;
  std::optional<Instant> stopped_at_;
  bool have_started_ = false;
  std::optional<int> status_;
};

}  // namespace

int start_over_ssh(const StartOrder& order) {
  block_signals({SIGPIPE});
  raise_descriptor_limit();
  Loop loop(1);
  SshStarter starter(loop, order);
  run_for_ever(loop, starter.live(), [&](const std::exception& error) { starter.fail(as_launch_error(error)); });
}

}  // namespace gpulaunch
