#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <future>
#include <list>

#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"
#include "launcher/inventory/python.hpp"
#include "launcher/process/keeper.hpp"
#include "launcher/process/output.hpp"
#include "launcher/starter/remote.hpp"
#include "launcher/starter/starters.hpp"

namespace gpulaunch {
namespace {

constexpr int ssh_failed = 255;
constexpr auto login_time = 30s;
// Beyond the workers' grace, for a host whose connection hangs once the job is over.
constexpr auto straggler_time = 30s;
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
  Login(ListedHost listed, const Environment& env, OutputPump& errors) : host(std::move(listed)) {
    auto [ours, theirs] = make_socket_pair();
    auto out = make_pipe();
    auto err = make_output_pipe(std::nullopt);
    pid = spawn({{"ssh", "-T", "--", host.name, remote::bootstrap_command()},
                 env,
                 theirs.get(),
                 out.write.get(),
                 err.write.get()});
    input = std::move(ours);
    output = std::move(out.read);
    errors.add({.from = std::move(err.read)});
  }
  Login(const Login&) = delete;
  Login& operator=(const Login&) = delete;
  ~Login() { hang_up(); }

  void hang_up() const {
    if (!status) signal_group(pid, SIGKILL);
  }

  // Blocks, on a thread of its own.
  void bootstrap(const std::string& program, const std::string& preamble, Instant deadline) {
    write_all(input.get(), preamble);
    LineReader lines(output.get());
    while (const auto line = lines.next(deadline)) {
      if (line->starts_with(remote::ready)) {
        connection = split_list(line->substr(remote::ready.size()), ' ');
        return;
      }
      if (*line != remote::wants_program) continue;
      deadline = never;
      write_all(input.get(), program);
    }
    timed_out = Clock::now() >= deadline;
  }

  ListedHost host;
  pid_t pid = 0;
  Fd input;
  Fd output;
  std::optional<Strings> connection;  // the client's address and port, and then the server's
  bool timed_out = false;
  std::optional<ExitStatus> status;
  std::jthread greeter;
};

// The address at which ssh reached the first host, since its name may be an alias that only this machine knows.
std::string first_address(const std::vector<Login*>& logins) {
  const auto field = [](const Login* login, std::size_t place) {
    return login->connection && login->connection->size() == 4 ? login->connection->at(place) : "";
  };
  const auto& name = logins.front()->host.name;
  auto address = field(logins.front(), 2);
  if (address.empty()) return name.substr(name.find('@') + 1);
  // It is this machine, then, which the others saw us come from.
  for (const auto* other : logins) {
    if (is_loopback_address(address) && !field(other, 0).empty()) address = field(other, 0);
  }
  return address;
}

class SshStarter {
 public:
  explicit SshStarter(const StartOrder& order)
      : order_(order),
        signals_(with_child_signal(order.signals)),
        out_(console_, Stream::out),
        err_(console_, Stream::err) {
    log::route_to([this](std::string line) { err_.say(std::move(line)); }, order.settings.verbosity);
  }

  int run() {
    log::info(text("starting {} over ssh", counted(std::ssize(order_.placement.hosts), "node")));
    auto status = log_in();
    if (!status) status = start_nodes() ? supervise() : exit_status::job_broken;
    for (const auto& login : logins_) login.hang_up();
    for (auto* pump : {&out_, &err_}) {
      std::promise<void> drained;
      pump->after_draining([&] { drained.set_value(); });
      drained.get_future().wait();
    }
    // A greeter may be blocked for ever, so nothing is joined.
    ::_exit(*status);
  }

 private:
  // A status when the launch ends here.
  std::optional<int> log_in() {
    const auto& hosts = order_.placement.hosts;
    const auto preamble = text("{} {}\n{}\n", remote::identity_of(program_), program_.size(),
                               printable(real_path("/proc/self/exe").string()));
    const auto deadline = Clock::now() + from_seconds(order_.settings.rendezvous.join_seconds);
    const auto first_answer = std::min(deadline, Clock::now() + login_time + std::ssize(hosts) * 50ms);
    auto env = order_.env;
    env.erase(token_variable);
    for (const auto& host : hosts) {
      auto& login = logins_.emplace_back(host, env, err_);
      login.greeter = std::jthread([this, &login, preamble, first_answer] {
        login.bootstrap(program_, preamble, first_answer);
        ::eventfd_write(greeted_.get(), 1);
      });
    }
    for (eventfd_t done = 0, more = 0; done < hosts.size(); done += std::exchange(more, 0)) {
      std::array<pollfd, 2> watched{{{signals_.get(), POLLIN, 0}, {greeted_.get(), POLLIN, 0}}};
      if (::poll(watched.data(), watched.size(), poll_timeout(deadline + 1s)) == 0) {
        log::error("the program could not be copied to every host within the join timeout");
        return exit_status::job_broken;
      }
      ::eventfd_read(greeted_.get(), &more);
      if (const int signal = signals_.next().value_or(SIGCHLD); has(order_.settings.workers.stop_signals, signal))
        return exit_status::from_signal(signal);
    }
    return std::nullopt;
  }

  bool start_nodes() {
    for (auto& login : logins_) {
      login.greeter.join();
      if (login.connection) nodes_.push_back(&login);
    }
    const bool enough = std::ssize(nodes_) >= order_.placement.nodes.min;
    for (const auto& login : logins_) {
      if (login.connection) continue;
      (enough ? log::warn
              : log::error)(text("cannot start a node on {}: {}", login.host.name,
                                 login.timed_out ? "ssh got no answer in time" : "ssh failed, as it says above"));
      login.hang_up();
    }
    if (!enough) return false;
    remote::Order order{fs::current_path(),
                        {0, static_cast<int>(nodes_.size()), first_address(nodes_), order_.placement.run_id},
                        order_.words,
                        environment_to_send(order_.env)};
    for (auto* login : nodes_) {
      order.node.slots = login->host.slots;
      write_all(login->input.get(), remote::encode(order));
      set_nonblocking(login->output.get());
      out_.add({.from = std::move(login->output)});
      ++order.node.index;
    }
    return true;
  }

  int supervise() {
    auto deadline = never;
    for (reap(); running() > 0 && wait_until_ready(signals_.get(), POLLIN, deadline); reap()) {
      if (const int signal = signals_.next().value_or(SIGCHLD); signal != SIGCHLD)
        tell_nodes(static_cast<char>(signal));
      reap();
      if (deadline != never || (running() >= order_.placement.nodes.min && !nodes_.front()->status)) continue;
      tell_nodes(sibling_agent_ended);
      // A program that took a node's place under --exec may run on.
      if (order_.settings.workers.exec) continue;
      const bool succeeded =
          std::ranges::any_of(nodes_, [](const Login* node) { return node->status && node->status->succeeded(); });
      deadline = Clock::now() +
                 (succeeded ? slow_reader_time : from_seconds(order_.settings.workers.grace_seconds) + straggler_time);
    }
    return common_status(collect(nodes_,
                                 [](const Login* node) {
                                   return node->status && node->status->signal == 0 && node->status->code != ssh_failed
                                              ? node->status->code
                                              : exit_status::job_broken;
                                 }),
                         order_.settings.workers.exec);
  }

  [[nodiscard]] std::ptrdiff_t running() const {
    return std::ranges::count_if(nodes_, [](const Login* node) { return !node->status; });
  }

  void tell_nodes(char byte) const {
    for (const auto* node : nodes_) ::send(node->input.get(), &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  }

  void reap() {
    int status = 0;
    for (pid_t pid = 0; (pid = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      if (auto* login = find_by(logins_, &Login::pid, pid)) login->status = ExitStatus::from_wait(status);
    }
  }

  const StartOrder& order_;
  SignalFd signals_;
  Console console_;
  OutputPump out_;
  OutputPump err_;
  std::string program_ = remote::own_program();
  Fd greeted_{checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")};
  std::list<Login> logins_;
  std::vector<Login*> nodes_;
};

}  // namespace

int start_over_ssh(const StartOrder& order) {
  block_signals({SIGPIPE});
  raise_descriptor_limit();
  return SshStarter(order).run();
}

}  // namespace gpulaunch
