#include "launcher/diagnosis/cause.hpp"

#include <doctest/doctest.h>

#include <set>

#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/post_mortem.hpp"
#include "launcher/diagnosis/ranks.hpp"

namespace gpulaunch {
namespace {

RankEvidence rank_in(int rank, std::vector<Collective> collectives, Strings groups = {}) {
  RankEvidence evidence;
  evidence.ranks = {rank};
  evidence.host = text("n{}", rank);
  evidence.place = "train.py:1";
  evidence.hook.collectives = std::move(collectives);
  evidence.hook.groups = std::move(groups);
  return evidence;
}

Collective waiting_in(const std::string& group, std::int64_t number, const std::string& name = "nccl:all_reduce",
                      const std::string& input = "8 x Float") {
  return {group, name, number, input};
}

Collective done_with(const std::string& group, std::int64_t number) {
  auto collective = waiting_in(group, number);
  collective.finished = true;
  return collective;
}

Diagnosis diagnose(std::vector<RankEvidence> ranks, const std::string& error = "Timed out waiting") {
  JobEvidence evidence;
  evidence.world_size = static_cast<int>(ranks.size());
  evidence.ranks = std::move(ranks);
  Failure failure;
  failure.kind = FailureKind::communication;
  failure.exception = error;
  // As it would come from a file.
  return find_cause(failure, Json(evidence).get<JobEvidence>()).diagnosis.value_or(Diagnosis());
}

std::string known_as(const std::string& exception, const HeldFacts& facts = {}, const std::string& function = "f") {
  ExitEvidence evidence;
  evidence.status.code = 1;
  evidence.errors = text("Traceback (most recent call last):\n  File \"t.py\", line 1, in {}\n    Bus error\n{}\n",
                         function, exception);
  evidence.facts = facts;
  return explain_exit(evidence, candidates_for(evidence, {})).diagnosis.value_or(Diagnosis()).id;
}

}  // namespace

TEST_CASE("in a chain of waits only its head is blamed, and no rank of a group that nobody waits in") {
  const auto found = diagnose({rank_in(0, {waiting_in("a", 5)}, {"a"}),
                               rank_in(1, {done_with("a", 4), waiting_in("b", 9)}, {"a", "b"}),
                               rank_in(2, {done_with("b", 8)}, {"b"}), rank_in(3, {done_with("c", 1)}, {"c"})});
  CHECK(found.id == "ranks.late");
  CHECK(found.ranks == std::vector{2});
  CHECK(found.host == "n2");
}

TEST_CASE("the ranks that are behind are blamed, even when they are most") {
  const auto found =
      diagnose({rank_in(0, {waiting_in("0", 4)}), rank_in(1, {done_with("0", 3)}), rank_in(2, {done_with("0", 3)})});
  CHECK(found.ranks == std::vector{1, 2});
}

TEST_CASE("a closed connection does not blame a rank that merely runs") {
  const auto found =
      diagnose({rank_in(0, {waiting_in("0", 4)}), rank_in(1, {done_with("0", 3)})}, "Connection closed by peer");
  CHECK(found.confidence == Confidence::unknown);
  CHECK(found.ranks.empty());
  CHECK(found.evidence.size() == 2);
}

TEST_CASE("sizes must agree only where the collective needs that") {
  const auto with_sizes = [](const std::string& name) {
    return diagnose({rank_in(0, {waiting_in("0", 4, name)}), rank_in(1, {waiting_in("0", 4, name, "9 x Float")}),
                     rank_in(2, {waiting_in("0", 4, name)})});
  };
  CHECK(with_sizes("nccl:all_reduce").id == "ranks.different_collectives");
  CHECK(with_sizes("nccl:all_reduce").ranks == std::vector{1});
  CHECK(with_sizes("nccl:all_to_all").id == "ranks.all_in_one_collective");
}

TEST_CASE("two backends of a group count apart, and ranks that wait in different groups are deadlocked") {
  CHECK(diagnose({rank_in(0, {waiting_in("0", 4)}), rank_in(1, {waiting_in("0", 4, "gloo:barrier")})}).id ==
        "ranks.deadlock");
  CHECK(diagnose({rank_in(0, {waiting_in("a", 1)}), rank_in(1, {waiting_in("b", 1)})}).id == "ranks.deadlock");
}

TEST_CASE("a large job's evidence stays small, and keeps the rank that nobody resembles") {
  std::vector<RankEvidence> all;
  for (int rank = 9999; rank > 0; --rank) add_evidence(all, rank_in(rank, {waiting_in(text("{}", rank % 500), 4)}), 16);
  add_evidence(all, rank_in(0, {}), 16);
  REQUIRE(all.size() == 17);
  CHECK(all.front().host == "n499");
  const auto found = diagnose(all);
  CHECK(found.ranks == std::vector{0});
  CHECK(found.evidence.size() <= 8);
  CHECK(describe_ranks({8, 0, 1, 2, 5, 7}) == "0-2, 5, 7-8");
}

TEST_CASE("a known error needs its facts, and is not found in the code that a traceback quotes") {
  const std::string ordinal = "torch.AcceleratorError: CUDA error: invalid device ordinal";
  CHECK(known_as(ordinal, {{Fact::too_few_gpus, ""}}) == "cuda.too_few_gpus");
  CHECK(known_as(ordinal) == "cuda.wrong_ordinal");
  CHECK(known_as("OSError: [Errno 28] No space left on device", {{Fact::disk_full, ""}}) == "system.disk_full");
  CHECK(known_as("FileNotFoundError: 'data.bin'", {{Fact::several_workers, ""}}).empty());
  CHECK(known_as("KeyError: 'labels'", {{Fact::shm_short, ""}}).empty());
}

TEST_CASE("each text in the catalogue leads to its own entry, when its facts alone hold") {
  std::set<std::string> ids;
  for (const auto& error : builtin_errors()) {
    CHECK(ids.insert(error.id).second);
    CHECK_FALSE(error.cure.empty());
    HeldFacts facts;
    for (const auto fact : error.when) facts[fact] = "";
    for (const auto& pattern : error.texts)
      CHECK(known_as("Error: " + replace_all(pattern, "*", "1"), facts,
                     error.inside.empty() ? "f" : error.inside.front()) == error.id);
  }
}

TEST_CASE("restarts keep each distinct cause once, the first ones and the last") {
  std::vector<RepeatedFailure> causes;
  const auto fail = [&](const std::string& exception, int attempt) {
    Failure failure;
    failure.exception = exception;
    remember_failure(causes, failure, attempt);
  };
  for (int attempt = 0; attempt < 3; ++attempt) fail(text("bad step {}", attempt), attempt);
  for (char letter = 'a'; letter <= 'z'; ++letter) fail({letter}, letter);
  REQUIRE(causes.size() == 8);
  CHECK(causes.front().times == 3);
  CHECK(causes.back().failure.exception == "z");
}

TEST_CASE("without a recorder, the stacks still tell which calls the ranks wait in") {
  const auto in_calls = [](const std::string& first, const std::string& second) {
    std::vector ranks{rank_in(0, {}), rank_in(1, {})};
    ranks[0].call = first;
    ranks[1].call = second;
    return diagnose(ranks);
  };
  CHECK(in_calls("barrier", "all_reduce").id == "ranks.deadlock");
  CHECK(contains(in_calls("send", "send").cure, "batch_isend_irecv"));
  CHECK(in_calls("new_group", "barrier").id == "ranks.different_groups");
  CHECK(in_calls("init_process_group", "init_process_group").id == "ranks.not_connected");
  CHECK(in_calls("init_process_group", "").id == "ranks.late");
  CHECK(in_calls("all_reduce", "all_reduce").id == "ranks.unknown");
}

TEST_CASE("a script that differs is suspected only under one name, and when the ranks are out of step") {
  std::vector ranks{rank_in(0, {waiting_in("0", 1)}), rank_in(1, {waiting_in("0", 1, "nccl:broadcast")})};
  ranks[0].script = ranks[1].script = "train.py";
  ranks[1].script_digest = 1;
  CHECK(diagnose(ranks).id == "ranks.different_scripts");
  ranks[1].script = "serve.py";
  CHECK(diagnose(ranks).id == "ranks.different_collectives");
  ranks[1].script = "train.py";
  ranks[1].hook.collectives.clear();
  CHECK(diagnose(ranks).id == "ranks.late");
}

TEST_CASE("a finding from before the start is offered for a failure of its kind, and not for the script's") {
  const Findings findings{{"network.slow", Severity::note},
                          {"network.mtu", Severity::warning},
                          {"health.ecc", Severity::warning, "", "", "n1"}};
  const auto offered = [&](const std::string& exception, const std::string& host, const std::string& id = "") {
    Failure failure;
    failure.kind = FailureKind::error;
    failure.host = host;
    failure.exception = exception;
    if (!id.empty()) failure.diagnosis = Diagnosis{id};
    const auto* finding = fitting_finding(failure, findings);
    return finding == nullptr ? "" : finding->id;
  };
  CHECK(offered("NCCL error: unhandled system error", "n0") == "network.mtu");
  CHECK(offered("Timed out", "n0", "ranks.all_in_one_collective") == "network.mtu");
  CHECK(offered("CUDA error: unknown error", "n1") == "health.ecc");
  CHECK(offered("CUDA error: unknown error", "n0").empty());
  CHECK(offered("CUDA out of memory", "n1", "cuda.out_of_memory").empty());
  CHECK(offered("NCCL timed out", "n1", "ranks.late").empty());
  CHECK(offered("KeyError: 'labels'", "n1").empty());
}

}  // namespace gpulaunch
