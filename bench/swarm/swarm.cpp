// Forms a job of N simulated nodes, and prints its time and memory as JSON. This process is node rank 0, with the real
// server, leader and plugins' decisions. A second one has all the other nodes, each with the real Membership on a
// socket of its own. Only what the probes would measure is made up, and the workers end at once.

#include <poll.h>
#include <sys/resource.h>

#include <iostream>

#include "bench/swarm/simulated_node.hpp"
#include "launcher/agent/leader.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/socket.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/rendezvous/dial.hpp"
#include "launcher/rendezvous/membership.hpp"
#include "launcher/rendezvous/server.hpp"
#include "launcher/rendezvous/wire.hpp"
#include "launcher/report/log.hpp"
#include "plugins/builtin.hpp"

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
  SimulatedAgent(Loop& loop, const Meeting& meeting, int number)
      : loop_(loop),
        meeting_(meeting),
        node_(number),
        membership_(node_.host(), meeting.terms.join_seconds, Clock::now()),
        tick_(loop) {
    join_ = {.terms = meeting.terms,
             .host = node_.host(),
             .role = "default",
             .workers = SimulatedNode::gpus,
             .scheduler_index = number,
             .hosts_server = number == 0,
             .payload = dump_json(node_.report())};
  }

  // Throws unless the job ends well.
  Async<> take_part(std::function<void(message::ToAgent&)> overhear) {
    const Caller caller{meeting_.token, {meeting_.terms.run_id, random_number(), 1}};
    const auto connection = co_await dial_server(loop_, Strings(1, loopback), meeting_.port, caller, 60s);
    if (!connection.channel) throw std::runtime_error(connection.problem);
    channel_ = connection.channel;
    act(membership_.connect(std::move(join_), false, Clock::now()));
    while (!has_finished_) {
      const auto body = co_await channel_->read_frame();
      if (!body) throw std::runtime_error("the server hung up");
      auto incoming = wire::read_to_agent(*body);
      act(membership_.receive(incoming, Clock::now()));
      if (const auto* task = std::get_if<message::Task>(&incoming)) begin(*task);
      if (std::holds_alternative<message::Offers>(incoming)) answer();
      if (overhear) overhear(incoming);
    }
    tick_.cancel();
    channel_->close();
  }

  void send(message::ToServer outgoing) {
    membership_.note_speech();
    channel_->send_frame(wire::encode(std::move(outgoing)));
  }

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

  void act(const Duties& duties) {
    bool was_started = false;
    for (const auto& next : duties) {
      if (const auto* order = std::get_if<duty::Send>(&next)) send(order->message);
      if (const auto* end = std::get_if<duty::Finish>(&next)) finish(end->ending);
      was_started = was_started || std::holds_alternative<duty::StartWorkers>(next);
    }
    if (was_started) act(membership_.workers_gone(Clock::now()));
    if (const auto due = membership_.next_tick(); due < tick_at_) {
      tick_.set(tick_at_ = due, [this] {
        tick_at_ = never;
        act(membership_.tick(Clock::now()));
      });
    }
  }

  void finish(const message::End& ending) {
    if (ending.status != 0) throw std::runtime_error(text("the job ended with {}: {}", ending.status, ending.reason));
    has_finished_ = true;
  }

  Loop& loop_;
  const Meeting& meeting_;
  SimulatedNode node_;
  Membership membership_;
  message::Join join_;
  std::shared_ptr<Channel> channel_;
  Alarm tick_;
  Instant tick_at_ = never;
  message::Result result_;
  bool has_finished_ = false;
};

class FirstNode {
 public:
  FirstNode(Loop& loop, const Meeting& meeting, Fd listener, const Settings& settings)
      : loop_(loop),
        settings_(settings),
        reaper_(loop),
        node_(loop, reaper_, settings, builtins_, {}, placement_, {}, ""),
        server_(loop, std::move(listener), meeting.terms, meeting.token, {}),
        agent_(loop, meeting, 0),
        changed_(loop) {}

  Async<> run(Json& figures) {
    const auto started = Clock::now();
    const std::function<void(message::ToAgent&)> overhear = [this](message::ToAgent& incoming) { hear(incoming); };
    co_await agent_.take_part(overhear);
    co_await server_.wait_for_agents_to_leave(never);
    figures["seconds"] = to_seconds(Clock::now() - started);
    figures["summaries"] = collect(report_.summaries, &PluginSummary::summary);
    figures["alarms"] = alarms_;
    loop_.stop();
  }

 private:
  void hear(message::ToAgent& incoming) {
    if (auto* lead = std::get_if<message::Lead>(&incoming)) start(loop_, conduct(std::move(*lead)));
    if (const auto* notice = std::get_if<message::Notice>(&incoming)) alarms_.push_back(notice->words);
    if (const auto* checked = std::get_if<message::Checked>(&incoming)) {
      report_ = parse_json(checked->payload).get<CheckReport>();
      append(alarms_, collect(report_.findings, &Finding::message));
    }
    if (auto* results = std::get_if<message::Results>(&incoming)) {
      results_ = std::move(*results);
      changed_.notify();
    }
  }

  Async<> conduct(message::Lead lead) {
    formation_ = lead.formation;
    Leader leader(node_, settings_, placement_, std::move(lead),
                  [this](message::OpenRound round) { return run_round(std::move(round)); });
    auto verdict = co_await leader.conduct();
    verdict.formation = formation_;
    agent_.send(verdict);
  }

  Async<message::Results> run_round(message::OpenRound round) {
    round.formation = formation_;
    results_.reset();
    agent_.send(std::move(round));
    while (!results_) co_await changed_.wait();
    co_return std::move(*results_);
  }

  Loop& loop_;
  const Settings& settings_;
  std::vector<BuiltinPlugin> builtins_ = builtin_plugins();
  Placement placement_;
  Reaper reaper_;
  Node node_;
  Server server_;
  SimulatedAgent agent_;
  Condition changed_;
  int formation_ = 0;
  std::optional<message::Results> results_;
  CheckReport report_;
  Strings alarms_;
};

// Says on the pipe when every node is ready to dial.
[[noreturn]] void be_the_other_nodes(const Meeting& meeting, Fd ready) {
  Loop loop(1);
  std::list<SimulatedAgent> agents;
  for (int number = 1; number < meeting.terms.max_nodes; ++number)
    start(loop, agents.emplace_back(loop, meeting, number).take_part(nullptr));
  ready.reset();
  loop.run();
  ::_exit(0);
}

Json form_job(int nodes, Strings flags) {
  flags.emplace_back("train.py");
  const auto settings = make_settings(parse_arguments(flags), default_configuration(), {});
  log::route_to([](const std::string& line) { std::cerr << line; }, settings.verbosity);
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
