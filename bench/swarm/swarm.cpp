// Forms a job of N simulated nodes, and prints its time and memory as JSON. This process is node rank 0, with the real
// server, leader and plugins' decisions. A second one has all the other nodes, each with the real Session on a
// socket of its own. Only what the probes would measure is made up, and the workers end at once.

#include <poll.h>
#include <sys/resource.h>

#include <iostream>

#include "bench/swarm/simulated_node.hpp"
#include "launcher/base/log.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/checks/leadership.hpp"
#include "launcher/cli/read_settings.hpp"
#include "launcher/commands/builtin_plugins.hpp"
#include "launcher/net/socket.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/protocol/session.hpp"
#include "launcher/server/server.hpp"

namespace gpulaunch::swarm {
namespace {

constexpr const char* loopback = "127.0.0.1";

struct Meeting {
  message::Terms terms;
  std::string token;
  int port = 0;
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
  }

  // Throws unless the job ends well.
  Async<> take_part() {
    const Credentials credentials{meeting_.token, {meeting_.terms.run_id, random_number(), 1}};
    const auto connection = co_await dial_server(loop_, Strings(1, loopback), meeting_.port, credentials, 60s);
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
    if (overhear_) overhear_(incoming);
  }

  void carry_out(const NodeAction& action) {
    if (std::holds_alternative<node_action::StartWorkers>(action)) session_.workers_gone();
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
  bool has_finished_ = false;
};

class FirstNode {
 public:
  FirstNode(Loop& loop, const Meeting& meeting, Fd listener, const Settings& settings)
      : loop_(loop),
        reaper_(loop),
        node_(loop, reaper_, {job_info(settings), settings.workers, settings.checks}, builtins_, {}, placement_, {},
              ""),
        server_(loop, std::move(listener), meeting.terms, meeting.token, {}),
        agent_(loop, meeting, 0, [this](message::ToAgent& incoming) { hear(incoming); }),
        leadership_(loop, node_, {}, [this](message::ToServer outgoing) { agent_.send(std::move(outgoing)); }) {}

  Async<> run(Json& figures) {
    const auto started = Clock::now();
    co_await agent_.take_part();
    co_await server_.wait_for_agents_to_leave(never);
    figures["seconds"] = to_seconds(Clock::now() - started);
    figures["summaries"] = collect(report_.summaries, &PluginSummary::summary);
    figures["alarms"] = alarms_;
    loop_.stop();
  }

 private:
  void hear(message::ToAgent& incoming) {
    if (auto* lead = std::get_if<message::Lead>(&incoming)) leadership_.take(std::move(*lead));
    if (auto* results = std::get_if<message::Results>(&incoming)) leadership_.take(std::move(*results));
    if (const auto* notice = std::get_if<message::Notice>(&incoming)) alarms_.push_back(notice->words);
    if (const auto* checked = std::get_if<message::Checked>(&incoming)) {
      report_ = parse_json(checked->payload).get<CheckReport>();
      append(alarms_, collect(report_.findings, &Finding::message));
    }
  }

  Loop& loop_;
  std::vector<BuiltinPlugin> builtins_ = builtin_plugins();
  Placement placement_;
  Reaper reaper_;
  Node node_;
  Server server_;
  SimulatedAgent agent_;
  Leadership leadership_;
  CheckReport report_;
  Strings alarms_;
};

// Says on the pipe when every node is ready to dial.
[[noreturn]] void be_the_other_nodes(const Meeting& meeting, Fd ready) {
  Loop loop(1);
  std::list<SimulatedAgent> agents;
  for (int number = 1; number < meeting.terms.max_nodes; ++number)
    start(loop, agents.emplace_back(loop, meeting, number).take_part());
  ready.reset();
  loop.run();
  ::_exit(0);
}

Json form_job(int nodes, Strings flags) {
  flags.emplace_back("train.py");
  const auto settings = make_settings(parse_arguments(flags), default_configuration(), {});
  log::set_verbosity(settings.reports.verbosity);
  raise_descriptor_limit();
  auto listener = listen_on(loopback, 0);
  const Meeting meeting{
      {.run_id = "swarm", .command = "run", .min_nodes = nodes, .max_nodes = nodes, .join_seconds = 900},
      hexadecimal(random_bytes(32)),
      local_port(listener)};
  auto ready = make_pipe();
  const pid_t parent = ::getpid();
  if (checked(::fork(), "fork") == 0) {
    die_with(parent);
    be_the_other_nodes(meeting, std::move(ready.write));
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

// Arguments: the number of nodes, and then gpulaunch's flags.
int main(int argc, char** argv) try {
  const gpulaunch::Strings words(argv + 1, argv + argc);
  const int nodes = std::stoi(words.at(0));
  std::cout << gpulaunch::swarm::form_job(nodes, {words.begin() + 1, words.end()}) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
