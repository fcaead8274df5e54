// Replays made-up jobs through the meters and the judge.

#include <doctest/doctest.h>

#include <numeric>
#include <random>

#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/long_waits.hpp"
#include "launcher/watch/pace.hpp"

using namespace gpulaunch;

namespace {

constexpr std::int64_t nanoseconds(double seconds) { return static_cast<std::int64_t>(seconds * 1e9); }

std::vector<int> ranks_below(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

class Replay {
 public:
  struct Naming {
    int rank;
    double time;
    Lateness lateness;
  };

  explicit Replay(int size) : everyone_(ranks_below(size)), ranks_(size) {}

  void work(int rank, double seconds) { ranks_[rank].host = ranks_[rank].gpu += seconds; }
  // The host runs ahead.
  void work_on_gpu(int rank, double seconds) { ranks_[rank].gpu += seconds; }
  void wait_for_cpu(int rank, int permille) { ranks_[rank].summary.cpu_wait_permille = permille; }
  void share_one_gpu() {
    for (auto& rank : ranks_) rank.summary.gpu_rivals = ranks_.size() - 1;
  }
  double between(double least, double most) { return std::uniform_real_distribution(least, most)(random_); }

  void meet(const std::vector<int>& members, std::uint64_t bytes,
            profiler::Operation operation = profiler::Operation::all_reduce) {
    const GroupId group{static_cast<std::uint32_t>(1 + members.front() + 1000 * members.back()),
                        static_cast<std::uint32_t>(members.size())};
    const double end = std::ranges::max(collect(members, [this](int rank) { return ranks_[rank].gpu; })) + 0.0005;
    for (const int member : members) {
      auto& rank = ranks_[member];
      rank.fresh.calls.push_back(
          {group, 0, bytes, nanoseconds(rank.host), nanoseconds(rank.gpu), nanoseconds(end), 0, operation});
      rank.host = rank.gpu = end;
    }
  }
  void meet_all(std::uint64_t bytes = 1U << 20U) { meet(everyone_, bytes); }

  // Each rank works for `seconds_of(rank)`, and then all reduce their gradients.
  void train(double seconds, const std::function<double(int)>& seconds_of) {
    repeat(seconds, [&] {
      for (const int rank : everyone_) work(rank, seconds_of(rank));
      meet_all();
    });
  }

  void repeat(double seconds, const std::function<void()>& step) {
    for (const double end = now + seconds; now < end; ++now) {
      while (ranks_.front().gpu < now + 1) step();
      judge();
    }
  }

  [[nodiscard]] const Pace& pace_of(int rank) const { return ranks_[rank].summary.pace; }
  [[nodiscard]] std::vector<int> named_ranks() const { return collect(named, &Naming::rank); }

  double now = 0;
  std::vector<Naming> named;
  std::vector<int> recovered;

 private:
  struct Rank {
    double host = 0;
    double gpu = 0;
    NewCalls fresh;
    PaceMeter meter;
    RankSummary summary;
  };

  void judge() {
    std::vector<const RankSummary*> summaries;
    for (int number = 0; auto& rank : ranks_) {
      rank.meter.add(std::exchange(rank.fresh, {}));
      rank.summary.rank = number++;
      rank.summary.pace = rank.meter.pace();
      rank.summary.step_groups = rank.meter.groups().size();
      std::ranges::copy(rank.meter.groups(), rank.summary.groups.begin());
      summaries.push_back(&rank.summary);
    }
    const auto changes = judge_.judge(summaries, Instant() + from_seconds(now));
    for (const int rank : changes.slowed) named.push_back({rank, now + 1, *judge_.lateness_of(rank)});
    append(recovered, changes.recovered);
  }

  std::vector<int> everyone_;
  std::vector<Rank> ranks_;
  SlowRanks judge_;
  std::mt19937 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): a replay
};

RankSummary rank_that(int rank, Doing doing, std::uint32_t seconds, GroupId awaited, std::vector<GroupId> groups) {
  RankSummary summary{.awaited_number = 7, .awaited_group = awaited, .awaited_name = {"all_reduce"}};
  std::ranges::copy(groups, summary.groups.begin());
  summary.rank = rank;
  summary.still_seconds = seconds;
  summary.doing = doing;
  summary.wait_has_two_witnesses = 1;
  return summary;
}

std::optional<LongWait> wait_among(const std::vector<RankSummary>& ranks) {
  return find_long_wait(collect(ranks, [](const RankSummary& rank) { return &rank; }), static_cast<int>(ranks.size()));
}

}  // namespace

TEST_CASE("a rank that is a tenth slower is named once within 10 s, and again when it has recovered") {
  for (const double step : {0.02, 0.1, 0.5, 1.0}) {
    for (const int size : {2, 4}) {
      CAPTURE(step);
      CAPTURE(size);
      Replay job(size);
      const auto usual = [&](int /*rank*/) { return step * job.between(0.99, 1.01); };
      job.train(15, usual);
      job.train(30, [&](int rank) { return usual(rank) * (rank == 1 ? 1.1 : 1); });
      REQUIRE(job.named_ranks() == std::vector{1});
      CHECK(job.named[0].time - 15 <= 10);
      CHECK(job.named[0].lateness.seconds == doctest::Approx(step / 10).scale(0).epsilon(0.25));
      CHECK(!job.named[0].lateness.is_on_gpu);
      CHECK(job.recovered.empty());
      job.train(15, usual);
      CHECK(job.recovered == std::vector{1});
    }
  }
}

TEST_CASE("a rank whose host is on time is late on its GPU") {
  Replay job(3);
  job.repeat(10, [&] {
    for (const int rank : {0, 1, 2}) job.work_on_gpu(rank, rank == 2 ? 0.22 : 0.2);
    job.meet_all();
  });
  REQUIRE(job.named_ranks() == std::vector{2});
  CHECK(job.named[0].lateness.is_on_gpu);
}

TEST_CASE("a step is found among repeated layers, and among losses that are reduced now and then") {
  Replay job(2);
  int steps = 0;
  job.repeat(12, [&] {
    for (int layer = 0; layer < 12; ++layer) {
      for (const int rank : {0, 1}) job.work(rank, 0.02);
      job.meet({0, 1}, 1U << 20U, profiler::Operation::all_gather);
    }
    job.meet_all(1U << 22U);
    if (++steps % 7 == 0) job.meet_all(4);
  });
  CHECK(job.pace_of(0).usual_work == doctest::Approx(240'000).epsilon(0.01));
  CHECK(job.named.empty());
}

TEST_CASE("a slow rank is named where the collectives' sizes follow the batch's length") {
  for (const int layers : {0, 1, 12}) {
    CAPTURE(layers);
    Replay job(4);
    const auto step = [&](double slowness) {
      const auto bytes = static_cast<std::uint64_t>(job.between(1, 8)) << 20U;
      for (const int rank : {0, 1, 2, 3}) job.work(rank, rank == 2 ? 0.2 * slowness : 0.2);
      for (int layer = 0; layer < layers; ++layer) {
        for (const auto& pair : {std::vector{0, 1}, {2, 3}}) job.meet(pair, bytes, profiler::Operation::all_gather);
      }
      job.meet_all(layers == 0 ? bytes : 1U << 24U);
    };
    job.repeat(15, [&] { step(1); });
    job.repeat(10, [&] { step(1.1); });
    CHECK(job.named_ranks() == std::vector{2});
  }
}

TEST_CASE("a long step's buckets are not taken for steps, though a slow rank is on time for most of them") {
  Replay job(2);
  const auto step = [&] {
    job.work(1, 0.4);
    for (const unsigned megabytes : {1, 25, 26, 27, 9}) {
      for (const int rank : {0, 1}) job.work(rank, 0.6);
      job.meet_all(megabytes << 20U);
    }
  };
  job.repeat(40, step);
  CHECK(job.pace_of(0).usual_work == doctest::Approx(3'000'000).epsilon(0.01));
  job.meet({0, 1}, 1U << 26U, profiler::Operation::broadcast);
  job.repeat(40, step);
  CHECK(job.named_ranks() == std::vector{1});
  CHECK(job.recovered.empty());
}

TEST_CASE("a rank that is late only because it waited in another group is not named") {
  Replay job(4);
  job.repeat(60, [&] {
    for (const int rank : {0, 1, 2, 3}) job.work(rank, rank == 3 ? 0.24 : 0.2);
    for (const auto& pair : {std::vector{0, 1}, {2, 3}}) job.meet(pair, 1U << 20U);
    for (const auto& pair : {std::vector{0, 2}, {1, 3}}) job.meet(pair, 1U << 21U);
  });
  CHECK(job.named_ranks() == std::vector{3});
}

TEST_CASE("nobody is slow in a healthy job") {
  Replay job(4);
  SUBCASE("with uneven batches") {
    job.train(3600, [&](int /*rank*/) { return job.between(0.15, 0.85); });
  }
  SUBCASE("with batches of two lengths") {
    job.train(20'000, [&](int /*rank*/) { return job.between(0, 1) < 0.5 ? 0.6 : 1; });
  }
  SUBCASE("with uneven batches, whose features are gathered") {
    job.repeat(3600, [&] {
      for (const int rank : {0, 1, 2, 3}) job.work(rank, job.between(0.15, 0.85));
      job.meet({0, 1, 2, 3}, static_cast<std::uint64_t>(job.between(1e6, 1e7)), profiler::Operation::all_gather);
      job.meet_all();
    });
  }
  SUBCASE("with a garbage collection on one rank after another") {
    job.train(600, [&](int /*rank*/) { return job.between(0, 1) < 0.05 ? 0.6 : 0.2; });
  }
  SUBCASE("while rank 0 evaluates and the others only wait") {
    job.train(60, [](int rank) { return rank == 0 ? 0.2 : 0.001; });
  }
  SUBCASE("with a subgroup that has more to do") {
    job.repeat(60, [&] {
      for (const int rank : {0, 1, 2, 3}) job.work(rank, rank < 2 ? 0.2 : 0.3);
      for (const auto& pair : {std::vector{0, 1}, {2, 3}}) job.meet(pair, 1U << 20U);
      job.meet_all();
    });
  }
  SUBCASE("with a pipeline whose last stage has more to do") {
    job.repeat(60, [&] {
      for (const int rank : {0, 1, 2, 3}) job.work(rank, rank == 3 ? 0.3 : 0.2);
      for (const int rank : {0, 1, 2}) job.meet({rank, rank + 1}, 1U << 20U, profiler::Operation::send);
      job.meet_all();
    });
  }
  SUBCASE("on busy cores") {
    for (const int rank : {0, 1, 2, 3}) job.wait_for_cpu(rank, rank == 2 ? 500 : 300);
    job.train(120, [](int rank) { return rank == 2 ? 0.24 : 0.2; });
  }
  CHECK(job.pace_of(0).steps > 0);
  CHECK(job.named.empty());
}

TEST_CASE("the turns that ranks take on one GPU make none of them slow") {
  // As measured under DDP.
  const auto train = [](Replay& job) {
    job.train(30, [](int rank) { return std::array{0.143, 0.156, 0.143, 0.165}.at(rank); });
  };
  Replay apart(4);
  train(apart);
  CHECK(apart.named_ranks() == std::vector{1, 3});

  Replay together(4);
  together.share_one_gpu();
  train(together);
  CHECK(together.named.empty());
  together.train(10, [](int rank) { return rank == 2 ? 0.18 : 0.143; });
  CHECK(together.named_ranks() == std::vector{2});
}

TEST_CASE("a rank that alone has too few processors is named, after half a minute") {
  Replay job(4);
  job.wait_for_cpu(2, 500);
  job.train(60, [](int rank) { return rank == 2 ? 0.4 : 0.2; });
  REQUIRE(job.named_ranks() == std::vector{2});
  CHECK(job.named[0].time > 30);
}

TEST_CASE("a rank that comes and goes is named ever more rarely") {
  Replay job(2);
  for (int round = 0; round < 20; ++round) {
    job.train(25, [](int rank) { return rank == 1 ? 0.3 : 0.2; });
    job.train(15, [](int /*rank*/) { return 0.2; });
  }
  CHECK(job.named_ranks() == std::vector{1, 1});
}

TEST_CASE("a long wait leads through other groups to the rank that waits for nobody") {
  constexpr GroupId first{1, 2};
  constexpr GroupId second{3, 2};
  std::vector ranks{rank_that(0, Doing::in_collective, 30, first, {first}),
                    rank_that(1, Doing::in_collective, 29, second, {first, second}),
                    rank_that(2, Doing::working, 29, {}, {second}), rank_that(3, Doing::working, 500, {}, {{5, 1}})};
  const auto wait = wait_among(ranks).value_or(LongWait());
  CHECK(wait.waiting == std::vector{0, 1});
  CHECK(wait.awaited == std::vector{2});
  CHECK(wait.call == "all_reduce number 7");
  ranks[0].still_seconds = 29;
  CHECK(!wait_among(ranks));
}

TEST_CASE("a wait is hopeless only when all wait in collectives, and one of those needs a rank that has exited") {
  constexpr GroupId pair{1, 2};
  std::vector ranks{rank_that(0, Doing::in_collective, 40, pair, {pair}), rank_that(1, Doing::finished, 40, {}, {pair}),
                    rank_that(2, Doing::finished, 40, {}, {})};
  const auto is_hopeless = [&] { return wait_among(ranks).value_or(LongWait()).is_hopeless; };
  REQUIRE(is_hopeless());
  SUBCASE("a rank that still works") { ranks[2].doing = Doing::working; }
  SUBCASE("a receive, which may be left open") { ranks[0].doing = Doing::in_send_or_receive; }
  SUBCASE("a group that the rank was never in") { ranks[1].groups = {}; }
  SUBCASE("a wait that only one source has seen") { ranks[0].wait_has_two_witnesses = 0; }
  SUBCASE("a group that is not known") { ranks[0].awaited_group = {}; }
  CHECK(!is_hopeless());
}
