#include "launcher/server/job.hpp"

#include <doctest/doctest.h>

#include <csignal>

#include "launcher/base/text.hpp"
#include "launcher/protocol/wire.hpp"

using namespace gpulaunch;

namespace {

// A job, a clock, and a mailbox for each member. Every message goes through the wire format.
class Scenario {
 public:
  explicit Scenario(message::Terms terms) : terms_(std::move(terms)), job_(terms_, 1, now_) {}

  void join(MemberId id, std::optional<int> rank = {}) {
    say(id, message::Join{.terms = terms_, .host = text("node{}", id), .workers = 2, .node_rank = rank});
  }
  void form() {
    for (int id = 0; id < terms_.max_nodes; ++id) join(id);
  }
  void run() {
    form();
    approve();
  }
  void approve(MemberId leader = 0) {
    say(leader, message::Verdict{.formation = last<message::Lead>(leader).formation});
  }
  void say(MemberId id, const message::ToServer& words) {
    deliver(job_.receive(id, wire::read_to_server(wire::encode(words)), now_));
  }
  void fail(MemberId id, FailureKind kind, int status, int attempt = 0) {
    say(id, message::WorkerFailed{attempt, {.kind = kind, .rank = static_cast<int>(id), .status = status}});
  }
  void all_gone(int attempt = 0) {
    for (int id = 0; id < terms_.max_nodes; ++id) say(id, message::WorkersGone{attempt});
  }
  void hang_up(MemberId id) { deliver(job_.disconnect(id, Disconnect::closed, now_)); }
  // Ticks only when the job asks for it, as the server does.
  void pass(Duration time) {
    const auto until = now_ + time;
    while (job_.next_tick() <= until) deliver(job_.tick(now_ = job_.next_tick()));
    now_ = until;
  }

  template <class Message>
  std::vector<Message> got(MemberId id) {
    std::vector<Message> found;
    for (const auto& letter : mail_[id]) {
      if (const auto* wanted = std::get_if<Message>(&letter)) found.push_back(*wanted);
    }
    return found;
  }
  template <class Message>
  Message last(MemberId id) {
    const auto found = got<Message>(id);
    REQUIRE(!found.empty());
    return found.back();
  }
  std::size_t letters(MemberId id) { return mail_[id].size(); }
  [[nodiscard]] int store_resets() const { return store_resets_; }

 private:
  void deliver(const Actions& actions) {
    for (const auto& step : actions) {
      store_resets_ += std::holds_alternative<action::ResetStore>(step) ? 1 : 0;
      if (const auto* send = std::get_if<action::Send>(&step)) {
        mail_[send->to].push_back(wire::read_to_agent(wire::encode(send->message)));
      }
    }
  }

  message::Terms terms_;
  Instant now_;
  Job job_;
  std::map<MemberId, std::vector<message::ToAgent>> mail_;
  int store_resets_ = 0;
};

message::Terms nodes(int least, int most, std::optional<int> restarts = {}) {
  return {.command = "run",
          .min_nodes = least,
          .max_nodes = most,
          .max_restarts = restarts,
          .join_seconds = 600,
          .last_call_seconds = 30};
}

message::OpenRound one_group(const std::vector<int>& ranks) { return {{{ranks, Strings(ranks.size())}}, 10, 1}; }

}  // namespace

TEST_CASE("asked ranks are honoured, and the others fill the gaps in natural order") {
  Scenario job(nodes(4, 4));
  job.join(66);
  job.join(70, 1);
  job.join(8);
  job.join(7);
  CHECK(job.last<message::Assigned>(7).node_rank == 0);
  CHECK(job.last<message::Assigned>(70).node_rank == 1);
  CHECK(job.last<message::Assigned>(8).node_rank == 2);
  CHECK(job.last<message::Assigned>(66).first_rank == 6);
  CHECK(job.last<message::Lead>(7).nodes.size() == 4);
  CHECK(job.got<message::Lead>(70).empty());
}

TEST_CASE("a late node is waited for until the join timeout, and no longer") {
  Scenario job(nodes(2, 2));
  job.join(0, 0);
  job.pass(599s);
  CHECK(job.got<message::End>(0).empty());
  job.pass(1s);
  CHECK(job.last<message::End>(0).status == 75);
  CHECK(contains(job.last<message::End>(0).reason, "Missing: node rank 1"));
}

TEST_CASE("the last call starts again when the job drops below its minimum") {
  Scenario job(nodes(2, 4));
  job.join(0);
  job.join(1);
  job.pass(29s);
  job.hang_up(1);
  job.join(2);
  job.pass(29s);
  CHECK(job.got<message::Assigned>(0).empty());
  job.pass(1s);
  CHECK(job.last<message::Assigned>(2).nodes == 2);
}

TEST_CASE("a member gets the same number of messages in a job of any size") {
  const auto letters_in_job_of = [](int size) {
    Scenario job(nodes(size, size));
    job.form();
    std::vector<int> everyone(size);
    for (int rank = 0; rank < size; ++rank) everyone[rank] = rank;
    job.say(0, one_group(everyone));
    for (const int rank : everyone) job.say(rank, message::Offer{1, std::to_string(rank)});
    for (const int rank : everyone) job.say(rank, message::Result{1});
    job.approve();
    job.all_gone();
    const auto offers = job.last<message::Offers>(size - 1);
    CHECK(Strings{offers.first, offers.previous, offers.next} == Strings{"0", std::to_string(size - 2), "0"});
    CHECK(job.last<message::End>(size - 1).status == 0);
    return job.letters(size - 1);
  };
  CHECK(letters_in_job_of(3) == letters_in_job_of(300));
}

TEST_CASE("rounds") {
  Scenario job(nodes(3, 3));
  job.form();
  job.say(0, one_group({1, 2}));
  SUBCASE("a node that ends without an offer releases its group") {
    job.say(1, message::Offer{1, "a"});
    job.say(2, message::Result{1});
    CHECK_FALSE(job.last<message::Offers>(1).complete);
  }
  SUBCASE("a node that halts has the others halted") {
    job.say(2, message::Result{1, true});
    job.pass(2s);
    CHECK(job.got<message::Halt>(1).size() == 1);
    CHECK(job.got<message::Halt>(2).empty());
  }
  SUBCASE("answers to another round, and from outside the group, count for nothing") {
    job.say(1, message::Result{7, false, "stale"});
    job.say(0, message::Result{1, false, "outsider"});
    job.say(2, message::Result{1, false, "b"});
    CHECK(job.got<message::Results>(0).empty());
    job.say(1, message::Result{1, false, "a"});
    CHECK(job.last<message::Results>(0).groups == std::vector<Strings>{{"a", "b"}});
  }
  SUBCASE("a silent node is named") {
    job.say(1, message::Result{1});
    job.pass(60s);
    CHECK(job.last<message::End>(1).failure.value().host == "node2");
  }
}

TEST_CASE("only the leader gives the verdict, on the job as it is") {
  Scenario job(nodes(2, 2));
  job.form();
  job.say(1, message::Verdict{.formation = 1});
  job.say(9, message::Verdict{.formation = 1});
  job.say(0, message::Verdict{.formation = 7});
  CHECK(job.got<message::Start>(0).empty());
}

TEST_CASE("the first failure gives way to one that explains more, and never to one that explains less") {
  Scenario job(nodes(3, 3));
  job.run();
  job.fail(0, FailureKind::communication, 1);
  job.pass(1s);
  CHECK(job.got<message::Stop>(1).empty());
  job.fail(1, FailureKind::error, 7);
  job.fail(2, FailureKind::error, 8);
  job.pass(200ms);
  CHECK(job.last<message::Stop>(2).signal == SIGTERM);
  job.all_gone();
  CHECK(job.last<message::End>(0).status == 7);
}

TEST_CASE("a node lost during a stop becomes the cause only if there was no better one") {
  for (const auto& [kind, status] : {std::pair(FailureKind::communication, 75), std::pair(FailureKind::error, 1)}) {
    Scenario job(nodes(2, 2));
    job.run();
    job.fail(0, kind, 1);
    job.pass(4s);
    job.hang_up(1);
    job.all_gone();
    CHECK(job.last<message::End>(0).status == status);
  }
}

TEST_CASE("restarts share one budget and one number, and each empties the store") {
  Scenario job(nodes(2, 2, 1));
  job.run();
  job.fail(1, FailureKind::killed, 137);
  job.all_gone();
  CHECK(job.last<message::Lead>(0).were_checked);
  job.approve();
  CHECK(job.last<message::Start>(0).history.attempt == 1);
  CHECK(job.store_resets() == 2);
  job.fail(1, FailureKind::killed, 137, 0);
  CHECK(job.got<message::Stop>(0).size() == 1);
  job.fail(0, FailureKind::error, 3, 1);
  job.all_gone(1);
  CHECK(job.last<message::End>(1).status == 3);
}

TEST_CASE("a signal is never restarted, and a repeat changes nothing unless it kills") {
  Scenario job(nodes(2, 2, 5));
  job.run();
  job.say(1, message::Signalled{SIGINT});
  job.say(0, message::Signalled{SIGTERM});
  CHECK(job.got<message::Stop>(0).size() == 1);
  job.say(1, message::Signalled{SIGINT, true});
  CHECK(job.last<message::Stop>(0).kill);
  job.all_gone();
  CHECK(job.last<message::End>(0).status == 130);
}

TEST_CASE("a node that has finished waits for the others however long, and may then be lost without harm") {
  Scenario job(nodes(2, 2));
  job.run();
  job.say(1, message::WorkersGone{0});
  job.pass(24h);
  CHECK(job.got<message::End>(1).empty());
  job.hang_up(1);
  job.say(0, message::WorkersGone{0});
  CHECK(job.last<message::End>(0).status == 0);
}

TEST_CASE("a node that never confirms its stop cannot hold the job") {
  Scenario job(nodes(2, 2));
  job.run();
  job.fail(0, FailureKind::killed, 137);
  job.say(0, message::WorkersGone{0});
  job.pass(60s);
  CHECK(job.last<message::End>(0).status == 137);
}

TEST_CASE("a node that quits is the job's cause, in its own words, and is waited for") {
  Scenario job(nodes(2, 2));
  job.run();
  job.say(1, message::Quit{"out of descriptors"});
  job.say(0, message::WorkersGone{0});
  CHECK(job.got<message::End>(0).empty());
  job.hang_up(1);
  CHECK(job.last<message::End>(0).failure->detail == "out of descriptors");
}

TEST_CASE("a spare takes a lost node's rank, and the others keep theirs") {
  auto terms = nodes(3, 3);
  terms.spares = 1;
  Scenario job(terms);
  job.form();
  job.join(3);
  job.approve();
  CHECK(job.got<message::Start>(3).empty());
  job.hang_up(1);
  job.all_gone();
  CHECK(job.last<message::Assigned>(3).node_rank == 1);
  CHECK(job.last<message::Assigned>(2).node_rank == 2);
  CHECK_FALSE(job.last<message::Lead>(0).were_checked);
}

TEST_CASE("a node that leaves and comes back spends the budget, and growing does not") {
  Scenario job(nodes(1, 2, 1));
  job.run();
  job.say(1, message::Signalled{SIGTERM});
  job.all_gone();
  CHECK(job.last<message::End>(1).status == 143);
  job.approve();
  job.join(2);
  job.pass(1min);
  CHECK(job.got<message::Stop>(0).size() == 1);
  job.say(2, message::SpareReady{});
  job.pass(1s);
  job.all_gone(1);
  job.approve();
  CHECK(job.last<message::Start>(2).history.restarts == 1);
  job.hang_up(2);
  job.all_gone(2);
  CHECK(job.last<message::End>(0).status == 75);
}
