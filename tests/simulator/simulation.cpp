// Runs the real Job, Membership and Lease against each other through seeded faults, in steps of simulated time.
// Arguments: how many seeds, and optionally a bug to plant, with which the run must fail.

#include <csignal>
#include <deque>
#include <iostream>
#include <list>
#include <memory>
#include <random>

#include "launcher/protocol/membership.hpp"
#include "launcher/server/job.hpp"

namespace {

using namespace gpulaunch;

constexpr Duration step = 50ms;
constexpr double lease_seconds = 4;
constexpr Duration work = 12s;
constexpr Duration faults_end = 25s;
constexpr Duration longest_job = 300s;

enum class Bug { none, keeper_ignores_lease, reset_taken_for_close };

// Where the server is.
enum class Home { node, standalone, starter };

// One direction of a TCP connection. An outage holds its bytes back, and loses none.
template <class Message>
struct Flow {
  std::deque<std::pair<Instant, Message>> queue;
  std::optional<Disconnect> end;

  std::optional<Message> next(Instant now) {
    if (queue.empty() || queue.front().first > now) return std::nullopt;
    auto first = std::move(queue.front().second);
    queue.pop_front();
    return first;
  }
};

struct Connection {
  Flow<message::ToServer> up;
  Flow<message::ToAgent> down;
  int dial = 0;
  bool is_known = false;  // to the server, by its Join
};

struct SimulatedWorkers {
  message::Assigned place;
  int attempt = 0;
  bool frozen = false;
  Instant exit_at = never;
  std::optional<FailureKind> failure;
};

struct SimulatedNode {
  SimulatedNode(MemberId number, Instant now) : id(number), membership(text("n{}", number), 20, now) {}
  MemberId id;
  Membership membership;
  Lease keeper;
  std::shared_ptr<Connection> connection;
  std::list<std::shared_ptr<Connection>> at_server;
  int dials = 0;
  Instant born;
  Instant cut_until;
  Instant frozen_until;
  Instant agent_frozen_until;
  std::optional<SimulatedWorkers> workers;
  std::optional<std::pair<Instant, message::Verdict>> verdict;
  std::optional<int> status;
  bool gone = false;
};

class World {
 public:
  World(unsigned seed, Bug bug)
      : random_(seed),
        bug_(bug),
        home_(std::array{Home::node, Home::standalone, Home::node, Home::standalone, Home::starter}.at(seed % 5)) {
    const int most = 2 + pick(3);
    terms_ = {.run_id = "job",
              .command = "run",
              .min_nodes = chance(0.5) ? most : 1 + pick(most),
              .max_nodes = most,
              .max_restarts = chance(0.2) ? std::nullopt : std::optional(pick(12)),
              .join_seconds = 20,
              .last_call_seconds = 1,
              .spares = pick(2),
              .lease_seconds = lease_seconds};
    terms_.takes_evidence = pick(4) != 0;
    terms_.all_were_started = home_ == Home::starter;
    terms_.server_is_standalone = home_ != Home::node;
    for (int node = 0; node < most + terms_.spares; ++node) add_node();
    fault_rate_ = 0.002 * (1 + pick(10));
  }

  // What went wrong, or nothing.
  std::string run() {
    for (; now_ < Instant(longest_job) && violation_.empty(); now_ += step) {
      if (now_ < Instant(faults_end) && !has_ended_ && chance(fault_rate_)) inject_fault();
      serve();
      for (auto& node : nodes_) live(node);
      train();
      if (std::ranges::all_of(nodes_, &SimulatedNode::gone)) return violation_;
    }
    return violation_.empty() ? "a node waits for ever" : violation_;
  }

  [[nodiscard]] bool finished_its_work() const { return trained_ >= work; }
  [[nodiscard]] bool outlived_its_first_node() const { return finished_its_work() && has_lost_first_node_; }
  [[nodiscard]] Home home() const { return home_; }
  [[nodiscard]] int faults() const { return faults_; }

 private:
  int pick(int below) { return static_cast<int>(random_() % below); }
  bool chance(double share) { return static_cast<double>(random_()) < share * std::mt19937::max(); }
  Instant soon() { return now_ + step * (chance(0.02) ? pick(20) : pick(3)); }
  // As often shorter than the lease as longer.
  Instant in_a_while() { return now_ + step * pick(chance(0.5) ? 80 : 300); }
  void require(bool condition, const char* otherwise) {
    violation_ = condition || !violation_.empty()
                     ? violation_
                     : text("{}, at {:g} s", otherwise, to_seconds(now_.time_since_epoch()));
  }

  void add_node() { nodes_.emplace_back(nodes_.size() + 1, now_).born = now_; }
  [[nodiscard]] const SimulatedNode& host() const { return *std::next(nodes_.begin(), static_cast<int>(host_) - 1); }
  [[nodiscard]] bool hosts_server(const SimulatedNode& node) const { return home_ == Home::node && node.id == host_; }

  void inject_fault() {
    ++faults_;
    auto& node = *std::next(nodes_.begin(), pick(static_cast<int>(nodes_.size())));
    const bool is_awake = !node.gone && !node.status && now_ >= std::max(node.frozen_until, node.agent_frozen_until);
    switch (pick(11)) {
      case 0:
        if (node.workers) end_workers(*node.workers, FailureKind::killed, now_);
        break;
      case 1:
        kill_node(chance(0.3) ? *std::next(nodes_.begin(), static_cast<int>(host_) - 1) : node);
        break;
      case 2:
        node.cut_until = in_a_while();
        break;
      case 3:
        (chance(0.5) ? node.frozen_until : node.agent_frozen_until) = in_a_while();
        break;
      case 4:
        // As by a firewall, which tells the server at once and may cut the node off too.
        if (node.connection && !hosts_server(node)) reset_from_outside(node);
        break;
      case 5:
        if (home_ == Home::standalone) kill_server(in_a_while());
        break;
      case 6:
        if (home_ != Home::starter) add_node();
        break;
      case 7:
        server_frozen_until_ = in_a_while();
        for (auto& each : nodes_)
          each.frozen_until = chance(0.9) || hosts_server(each) ? server_frozen_until_ : each.frozen_until;
        break;
      case 8:
        if (is_awake && chance(0.4)) act(node, node.membership.signal(signal_or_time_limit(), now_));
        break;
      case 9:
        if (is_awake && chance(0.3)) act(node, node.membership.quit({70, "out of memory"}, now_));
        break;
      default:
        if (home_ != Home::node) server_frozen_until_ = in_a_while();
    }
  }

  message::Signalled signal_or_time_limit() {
    return {SIGTERM, false, chance(0.5) ? std::optional(PlannedStop{3}) : std::nullopt};
  }

  // A scheduler then starts it again, as a rule.
  void kill_node(SimulatedNode& node) {
    if (node.gone) return;
    const bool took_server = hosts_server(node) && !node.status;
    const bool loses_power = chance(0.3);
    has_lost_first_node_ = has_lost_first_node_ || (node.id == 1 && node.workers && !finished_its_work());
    // Its peers hear nothing at all.
    for (auto& each : nodes_) {
      if (took_server && loses_power) each.at_server.clear();
    }
    if (took_server) server_is_dark_ = loses_power;
    bury(node, loses_power ? Disconnect::broken : Disconnect::closed);
    if (home_ == Home::starter || chance(0.2)) return;
    add_node();
    if (!took_server) return;
    host_ = nodes_.back().id;
    nodes_.back().frozen_until = server_back_at_ = in_a_while();
  }

  void reset_from_outside(SimulatedNode& node) {
    node.connection->up = {{}, Disconnect::broken};
    node.connection->down = {{}, Disconnect::broken};
    serve();
    if (chance(0.5)) node.cut_until = in_a_while();
  }

  void bury(SimulatedNode& node, Disconnect how) {
    if (node.connection) std::exchange(node.connection, nullptr)->up.end = how;
    node.workers.reset();
    node.gone = true;
    if (hosts_server(node) && !node.status) kill_server(never);
  }

  void kill_server(Instant back_at) {
    job_.reset();
    server_back_at_ = back_at;
    for (auto& node : nodes_) {
      for (const auto& connection : std::exchange(node.at_server, {})) connection->down.end = Disconnect::closed;
    }
  }

  // The server's side

  [[nodiscard]] bool server_is_awake() const {
    // It has its own process, so a frozen agent does not stop it.
    return now_ >= server_frozen_until_ &&
           (home_ != Home::node || now_ < server_back_at_ || now_ >= host().frozen_until);
  }
  [[nodiscard]] bool reaches_server(const SimulatedNode& node) const {
    return hosts_server(node) || (now_ >= node.cut_until && (home_ != Home::node || now_ >= host().cut_until));
  }

  void serve() {
    if (!server_is_awake() || now_ < server_back_at_) return;
    for (auto& node : nodes_) {
      if (reaches_server(node))
        node.at_server.remove_if([&](const auto& connection) { return !read(node, *connection); });
    }
    if (job_ && now_ >= job_->next_tick()) perform(job_->tick(now_));
  }

  // False when the connection is over.
  bool read(SimulatedNode& node, Connection& connection) {
    const auto is_outdated = [&] {
      return std::ranges::any_of(node.at_server,
                                 [&](const auto& other) { return other->is_known && other->dial > connection.dial; });
    };
    if (is_outdated()) return false;
    while (auto incoming = connection.up.next(now_)) {
      const auto* join = std::get_if<message::Join>(&*incoming);
      if (join != nullptr && (!job_ || (home_ == Home::standalone && !join->rejoin && job_->is_over() && !has_ended_)))
        job_.emplace(terms_, random_() + 1, now_);
      connection.is_known = true;
      if (job_) perform(job_->receive(node.id, std::move(*incoming), now_));
    }
    if (!connection.up.end || !connection.up.queue.empty()) return true;
    if (job_ && connection.is_known)
      perform(job_->disconnect(node.id, bug_ == Bug::reset_taken_for_close ? Disconnect::closed : *connection.up.end,
                               now_));
    return false;
  }

  void perform(const Actions& actions) {
    has_ended_ = has_ended_ || (job_ && job_->ended());
    for (const auto& next : actions) {
      const auto* send = std::get_if<action::Send>(&next);
      if (send == nullptr) continue;
      const auto& connections = std::next(nodes_.begin(), static_cast<int>(send->to) - 1)->at_server;
      Connection* newest = nullptr;
      for (const auto& connection : connections) newest = connection->is_known ? connection.get() : newest;
      if (newest != nullptr) newest->down.queue.emplace_back(soon(), send->message);
    }
  }

  // A node's side

  void live(SimulatedNode& node) {
    if (node.gone || now_ < node.frozen_until) return;
    const auto order = node.keeper.look(now_);
    if (node.workers && order != Lease::Step::none && bug_ != Bug::keeper_ignores_lease) {
      node.workers->frozen = order == Lease::Step::freeze;
      if (order == Lease::Step::kill) end_workers(*node.workers, FailureKind::killed, now_);
    }
    if (now_ < node.agent_frozen_until) return;
    if (node.workers && now_ >= node.workers->exit_at) {
      const auto failure = node.workers->failure;
      node.workers.reset();
      if (failure) act(node, node.membership.worker_failed({.kind = *failure}, now_));
      act(node, node.membership.workers_gone({}, now_));
    }
    if (now_ >= node.membership.next_tick()) act(node, node.membership.tick(now_));
    if (node.status) {
      if (!node.workers) bury(node, Disconnect::closed);
    } else if (reaches_server(node)) {
      node.connection ? listen(node) : dial(node);
    }
    // The agent's own dialling has this deadline.
    if (!node.status && !node.connection && !node.membership.history() && now_ > node.born + 60s) node.status = 75;
  }

  void dial(SimulatedNode& node) {
    if (now_ < server_back_at_) {
      if (node.membership.history() && !server_is_dark_)
        act(node, node.membership.disconnect(Membership::Loss::nobody_listens, now_));
      return;
    }
    // New nodes could form a job of their own on a restarted server, until the old ones have told it of theirs.
    const bool is_too_early = server_back_at_ != Instant() && !node.membership.history() &&
                              (!hosts_server(node) || terms_.min_nodes == 1) &&
                              now_ < server_back_at_ + Timing(lease_seconds).certainty();
    if (!server_is_awake() || is_too_early) return;
    node.at_server.push_back(node.connection = std::make_shared<Connection>());
    node.connection->dial = ++node.dials;
    act(node, node.membership.connect({.terms = terms_,
                                       .host = text("n{}", node.id),
                                       .hosts_server = hosts_server(node),
                                       .grace_seconds = 2,
                                       .decision_seconds = 20},
                                      home_ == Home::standalone, now_));
  }

  void listen(SimulatedNode& node) {
    const auto connection = node.connection;
    while (node.connection == connection && !node.status) {
      const auto incoming = connection->down.next(now_);
      if (!incoming) break;
      if (const auto* lead = std::get_if<message::Lead>(&*incoming))
        node.verdict = {now_ + step * pick(20), {.formation = lead->formation}};
      // Some never answer.
      if (const auto* request = std::get_if<message::CollectEvidence>(&*incoming); request != nullptr && pick(4) != 0)
        connection->up.queue.emplace_back(soon(), message::Evidence{request->attempt});
      act(node, node.membership.receive(*incoming, now_));
    }
    if (node.connection != connection || node.status) return;
    if (node.verdict && now_ >= node.verdict->first)
      connection->up.queue.emplace_back(
          soon(), std::exchange(node.verdict, {}).value_or(std::pair(now_, message::Verdict())).second);
    if (const auto end = connection->down.end; end && connection->down.queue.empty())
      act(node, node.membership.disconnect(
                    *end == Disconnect::closed ? Membership::Loss::closed : Membership::Loss::broken, now_));
  }

  void act(SimulatedNode& node, const NodeActions& actions) {
    for (const auto& next : actions) std::visit([&](const auto& content) { carry_out(node, content); }, next);
  }

  static void carry_out(SimulatedNode& /*node*/, const node_action::Say& /*order*/) {}
  static void carry_out(SimulatedNode& node, const node_action::TellKeeper& order) {
    node.keeper.renew(order.lease_end);
  }
  void carry_out(SimulatedNode& node, const node_action::Send& order) {
    if (node.connection && !node.connection->up.end) node.connection->up.queue.emplace_back(soon(), order.message);
  }
  void carry_out(SimulatedNode& node, const node_action::Redial& /*order*/) const {
    node.verdict.reset();
    if (!node.connection) return;
    // A reset is sent once, so an outage loses it.
    node.connection->up = {{}, reaches_server(node) ? std::optional(Disconnect::broken) : node.connection->up.end};
    node.connection.reset();
  }
  static void carry_out(SimulatedNode& node, const node_action::FreezeWorkers& order) {
    if (node.workers) node.workers->frozen = order.frozen;
  }
  void carry_out(SimulatedNode& node, const node_action::StartWorkers& order) {
    require(!node.workers, "a node started workers beside its old ones");
    node.workers = {order.place, order.attempt};
  }
  void carry_out(SimulatedNode& node, const node_action::StopWorkers& order) {
    if (!node.workers) return;
    // As the agent's own stop does.
    node.workers->frozen = false;
    end_workers(*node.workers, std::nullopt, now_ + step * (order.kill ? 0 : pick(40)));
  }
  void carry_out(SimulatedNode& node, const node_action::Finish& order) {
    require(order.ending.status != 0 || finished_its_work(), "a node reported success before the work was done");
    node.status = order.ending.status;
    // With its server, the job is over.
    if (hosts_server(node) && !order.from_server && !order.ending.left_out) kill_server(never);
    carry_out(node, node_action::StopWorkers{SIGTERM});
  }

  static void end_workers(SimulatedWorkers& workers, std::optional<FailureKind> failure, Instant when) {
    if (when >= workers.exit_at) return;
    workers.exit_at = when;
    workers.failure = failure;
  }

  // The workers

  void train() {
    std::vector<SimulatedWorkers*> active;
    for (auto& node : nodes_) {
      if (node.workers && !node.workers->frozen && now_ < node.workers->exit_at && now_ >= node.frozen_until)
        active.push_back(&*node.workers);
    }
    if (active.empty()) return;
    const auto& first = *active.front();
    std::set<int> ranks;
    for (const auto* workers : active) {
      require(workers->attempt == first.attempt && workers->place.history.instance == first.place.history.instance,
              "two attempts train at once");
      require(ranks.insert(workers->place.node_rank).second, "two nodes have one rank");
    }
    const bool is_whole = std::ssize(active) == first.place.nodes;
    if (is_whole) trained_ += step;
    for (auto* workers : active) {
      if (finished_its_work()) end_workers(*workers, std::nullopt, soon());
      if (!is_whole && chance(0.002)) end_workers(*workers, FailureKind::communication, now_ + step);
    }
  }

  std::mt19937 random_;
  Bug bug_;
  Home home_;
  MemberId host_ = 1;
  message::Terms terms_;
  double fault_rate_ = 0;
  Instant now_;
  std::list<SimulatedNode> nodes_;
  std::optional<Job> job_;
  Instant server_back_at_;
  Instant server_frozen_until_;
  bool server_is_dark_ = false;
  bool has_lost_first_node_ = false;
  bool has_ended_ = false;
  Duration trained_{};
  int faults_ = 0;
  std::string violation_;
};

}  // namespace

int main(int argc, char** argv) try {
  const Strings words(argv + 1, argv + argc);
  const auto seeds = parse_integer(words.at(0)).value_or(0);
  const std::map<std::string, Bug> bugs{{"keeper-ignores-lease", Bug::keeper_ignores_lease},
                                        {"reset-taken-for-close", Bug::reset_taken_for_close}};
  int finished = 0;
  int faults = 0;
  std::map<Home, int> outlived;
  for (unsigned seed = 0; seed < seeds; ++seed) {
    World world(seed, words.size() > 1 ? bugs.at(words[1]) : Bug::none);
    if (const auto violation = world.run(); !violation.empty()) {
      std::cout << text("seed {}: {}\n", seed, violation);
      return 1;
    }
    finished += world.finished_its_work() ? 1 : 0;
    faults += world.faults();
    outlived[world.home()] += world.outlived_its_first_node() ? 1 : 0;
  }
  std::cout << text("{} seeds, {} faults: {} jobs finished their work, and the rest ended with a failure\n", seeds,
                    faults, finished);
  std::cout << text(
      "the first node was killed and the job finished: {} times with the server in it, {} in the starter\n",
      outlived[Home::node], outlived[Home::starter]);
  return 2 * finished > seeds ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
