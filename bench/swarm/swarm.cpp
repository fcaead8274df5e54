// Forms a job of N simulated nodes, and prints its time and memory as JSON. This process is node rank 0, with the real
// server, leader and plugins' decisions. Others share the other nodes, each with the real Session on a
// socket of its own. Only what the probes would measure and what the workers do is made up.

#include <poll.h>
#include <sys/resource.h>

#include <iostream>
#include <thread>

#include "bench/swarm/simulated_node.hpp"
#include "launcher/base/log.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/checks/leadership.hpp"
#include "launcher/cli/read_settings.hpp"
#include "launcher/commands/builtin_plugins.hpp"
#include "launcher/net/socket.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/protocol/session.hpp"
#include "launcher/report/job_page.hpp"
#include "launcher/server/server.hpp"

namespace gpulaunch::swarm {
namespace {

constexpr const char* loopback = "127.0.0.1";

struct Meeting {
  message::Terms terms;
  std::string token;
  int port = 0;
  int run_seconds = 0;

  // One rank is slow for the middle half of the run.
  [[nodiscard]] int slow_rank() const { return terms.max_nodes * SimulatedNode::gpus * 2 / 3; }
  [[nodiscard]] int slow_from() const { return run_seconds / 4; }
  [[nodiscard]] int slow_until() const { return run_seconds * 3 / 4; }
};

class SimulatedAgent {
 public:
  SimulatedAgent(Loop& loop, const Meeting& meeting, int number, Session::OnMessage overhear = nullptr)
      : loop_(loop),
        meeting_(meeting),
        node_(number),
        overhear_(std::move(overhear)),
        session_(
            loop, node_.host(), meeting.terms.join_seconds, [this](message::ToAgent& incoming) { hear(incoming); },
            [this](const NodeAction& action) { carry_out(action); }) {
    join_ = {.terms = meeting.terms,
             .host = node_.host(),
             .role = "default",
             .workers = SimulatedNode::gpus,
             .scheduler_index = number,
             .hosts_server = number == 0,
             .payload = dump_json(node_.report())};
    join_.wants_overview = number == 0;
  }

  // Throws unless the job ends well.
  Async<> take_part() {
    const Credentials credentials{meeting_.token, {meeting_.terms.run_id, random_number(), 1}};
    // When so many dial at once the listener's queue overflows, and a real node dials again too.
    ServerConnection connection;
    for (int dial = 0; dial < 20 && !connection.channel; ++dial)
      connection = co_await dial_server(loop_, Strings(1, loopback), meeting_.port, credentials, 60s);
    if (!connection.channel) throw std::runtime_error(connection.problem);
    co_await session_.run(connection, std::move(join_));
    if (!has_finished_) throw std::runtime_error("the server hung up");
    session_.close();
  }

  void send(message::ToServer outgoing) { session_.send(std::move(outgoing)); }

 private:
  struct Response {
    std::string task;
    std::string offer;
    std::string result;
  };

  void begin(const message::Task& task) {
    // Thousands of nodes share this core, and equal tasks have equal answers.
    static Response last;
    if (last.task != task.payload) {
      const auto order = parse_json(task.payload).get<Order>();
      last = {task.payload, order.exchange ? node_.offer(order) : "", dump_json(node_.answer(order))};
    }
    result_ = {task.round, false, last.result};
    last.offer.empty() ? answer() : send(message::Offer{task.round, last.offer});
  }

  void answer() { send(std::move(result_)); }

  void hear(message::ToAgent& incoming) {
    if (const auto* task = std::get_if<message::Task>(&incoming)) begin(*task);
    if (std::holds_alternative<message::Offers>(incoming)) answer();
    if (const auto* place = std::get_if<message::Assigned>(&incoming)) place_ = *place;
    if (const auto* look = std::get_if<message::Look>(&incoming)) send(message::Seen{look->attempt, look->look});
    if (overhear_) overhear_(incoming);
  }

  Async<> train() {
    for (int second = 0; second < meeting_.run_seconds; ++second) {
      const bool is_slowed = second >= meeting_.slow_from() && second < meeting_.slow_until();
      session_.report({.attempt = 0, .ranks = simulated_ranks(place_, second, is_slowed ? meeting_.slow_rank() : -1)});
      co_await pause_for(loop_, 1s);
    }
    session_.workers_gone();
  }

  void carry_out(const NodeAction& action) {
    if (std::holds_alternative<node_action::StartWorkers>(action)) start(loop_, train());
    const auto* finish = std::get_if<node_action::Finish>(&action);
    if (finish == nullptr) return;
    const auto& ending = finish->ending;
    if (ending.status != 0) throw std::runtime_error(text("the job ended with {}: {}", ending.status, ending.reason));
    has_finished_ = true;
    session_.close();
  }

  Loop& loop_;
  const Meeting& meeting_;
  SimulatedNode node_;
  Session::OnMessage overhear_;
  Session session_;
  message::Join join_;
  message::Result result_;
  message::Assigned place_;
  bool has_finished_ = false;
};

class FirstNode {
 public:
  FirstNode(Loop& loop, const Meeting& meeting, Fd listener, const Settings& settings)
      : loop_(loop),
        meeting_(meeting),
        page_file_(settings.reports.html_file),
        reaper_(loop),
        node_(loop, reaper_, {job_info(settings), settings.workers, settings.checks}, builtins_, {}, placement_, {},
              ""),
        server_(loop, std::move(listener), meeting.terms, meeting.token, {}),
        agent_(loop, meeting, 0, [this](message::ToAgent& incoming) { hear(incoming); }),
        leadership_(loop, node_, {}, [this](message::ToServer outgoing) {
          seconds_at_.emplace_back("decided", to_seconds(Clock::now() - created_));
          agent_.send(std::move(outgoing));
        }) {}

  Async<> run(Json& figures) {
    co_await agent_.take_part();
    co_await server_.wait_for_agents_to_leave(never);
    figures["seconds"] = to_seconds(Clock::now() - created_);
    figures["seconds_at"] = seconds_at_;
    figures["summaries"] = collect(report_.summaries, &PluginSummary::summary);
    figures["alarms"] = alarms_;
    figures.update(watch_figures_);
    if (!page_file_.empty()) replace_file(page_file_, job_page(state_, timeline_, seconds_since_epoch()));
    loop_.stop();
  }

 private:
  void hear(message::ToAgent& incoming) {
    if (std::holds_alternative<message::Lead>(incoming) || std::holds_alternative<message::Results>(incoming))
      seconds_at_.emplace_back("gathered", to_seconds(Clock::now() - created_));
    if (auto* lead = std::get_if<message::Lead>(&incoming)) leadership_.take(std::move(*lead));
    if (auto* results = std::get_if<message::Results>(&incoming)) leadership_.take(std::move(*results));
    if (const auto* place = std::get_if<message::Assigned>(&incoming)) record(event::Formed{*place});
    if (const auto* notice = std::get_if<message::Notice>(&incoming)) take(*notice);
    if (auto* overview = std::get_if<message::Overview>(&incoming)) record(event::Overview{std::move(overview->ranks)});
    if (const auto* ending = std::get_if<message::End>(&incoming)) record(event::Ended{*ending});
    if (std::holds_alternative<message::Start>(incoming)) {
      record(event::Started());
      std::tie(started_, cpu_at_start_) = std::pair(Clock::now(), std::clock());
    }
    if (const auto* checked = std::get_if<message::Checked>(&incoming)) {
      report_ = parse_json(checked->payload).get<CheckReport>();
      append(alarms_, collect(report_.findings, &Finding::message));
      record(event::Checked{report_});
    }
  }

  void take(const message::Notice& notice) {
    record(event::Notice{notice});
    const double seconds = to_seconds(Clock::now() - started_);
    if (notice.ranks != std::vector{meeting_.slow_rank()}) {
      alarms_.push_back(notice.words);
    } else if (notice.is_warning) {
      watch_figures_["seconds_to_name"] = seconds - meeting_.slow_from();
    } else {
      watch_figures_["share_of_a_core"] = static_cast<double>(std::clock() - cpu_at_start_) / CLOCKS_PER_SEC / seconds;
    }
  }

  void record(const Event& event) {
    if (!page_file_.empty() && state_.apply(event)) timeline_.add(event, state_, seconds_since_epoch());
  }

  Loop& loop_;
  const Meeting& meeting_;
  std::string page_file_;
  std::vector<BuiltinPlugin> builtins_ = builtin_plugins();
  Placement placement_;
  Reaper reaper_;
  Node node_;
  Server server_;
  SimulatedAgent agent_;
  Leadership leadership_;
  CheckReport report_;
  Strings alarms_;
  LaunchState state_;
  Timeline timeline_;
  Instant created_ = Clock::now();
  std::vector<std::pair<std::string, double>> seconds_at_;  // the turns of the server and the leader
  Instant started_;
  std::clock_t cpu_at_start_ = 0;
  Json watch_figures_ = Json::object();
};

// Says on the pipe when every node is ready to dial.
[[noreturn]] void be_other_nodes(const Meeting& meeting, int first, int stride, Fd ready) {
  Loop loop(1);
  std::list<SimulatedAgent> agents;
  for (int number = first; number < meeting.terms.max_nodes; number += stride)
    start(loop, agents.emplace_back(loop, meeting, number).take_part());
  ready.reset();
  loop.run();
  ::_exit(0);
}

Json run_job(int nodes, int seconds, Strings flags) {
  flags.emplace_back("train.py");
  const auto settings = make_settings(parse_arguments(flags), default_configuration(), {});
  log::set_verbosity(settings.reports.verbosity);
  raise_descriptor_limit();
  auto listener = listen_on(loopback, 0);
  const Meeting meeting{{.run_id = "swarm",
                         .command = "run",
                         .min_nodes = nodes,
                         .max_nodes = nodes,
                         .join_seconds = 900,
                         .takes_evidence = true},
                        hexadecimal(random_bytes(32)),
                        local_port(listener),
                        seconds};
  auto ready = make_pipe();
  const pid_t parent = ::getpid();
  const int processes = std::max(static_cast<int>(std::thread::hardware_concurrency()) * 3 / 4, 1);
  for (int first = 1; first <= processes; ++first) {
    if (checked(::fork(), "fork") != 0) continue;
    die_with(parent);
    be_other_nodes(meeting, first, processes, std::move(ready.write));
  }
  ready.write.reset();
  wait_until_ready(ready.read.get(), POLLIN, never);

  Loop loop(1);
  FirstNode first(loop, meeting, std::move(listener), settings);
  Json figures;
  start(loop, first.run(figures));
  loop.run();
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  figures["mebibytes"] = static_cast<double>(usage.ru_maxrss) / 1024;
  return figures;
}

}  // namespace
}  // namespace gpulaunch::swarm

// Arguments: the number of nodes, the seconds for which their workers run, and then gpulaunch's flags.
int main(int argc, char** argv) try {
  const gpulaunch::Strings words(argv + 1, argv + argc);
  const int nodes = std::stoi(words.at(0));
  const int seconds = std::stoi(words.at(1));
  std::cout << gpulaunch::swarm::run_job(nodes, seconds, {words.begin() + 2, words.end()}) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
