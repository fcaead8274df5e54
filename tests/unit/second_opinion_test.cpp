#include "launcher/checks/second_opinion.hpp"

#include <doctest/doctest.h>

#include "launcher/inventory/script.hpp"
#include "plugins/libs/nccl_log.hpp"

using namespace gpulaunch;

namespace {

// What the job's stack does under each set of variables: its rate, or 0 for a failure.
using Rates = std::map<Setup, double>;

struct Hearing {
  Ruling ruling;
  std::vector<OpinionRequest> requests;
};

Hearing hear_out(const OpinionTerms& terms, const Rates& rates) {
  SecondOpinion opinion(terms);
  Hearing hearing;
  for (auto next = opinion.next(); std::holds_alternative<OpinionRequest>(next); next = opinion.next()) {
    const auto setup = hearing.requests.emplace_back(std::get<OpinionRequest>(next)).setup;
    const auto result = rates.at(setup) > 0 ? OpinionResult::passed : OpinionResult::failed;
    opinion.hear(setup, {.result = result, .bus_gigabytes_per_second = rates.at(setup)}, 1);
    REQUIRE(hearing.requests.size() <= 3);
  }
  hearing.ruling = std::get<Ruling>(opinion.next());
  return hearing;
}

void check_ruling(const OpinionTerms& terms, const Rates& rates) {
  const auto ruling = hear_out(terms, rates).ruling;
  const double wide = rates.at(rates.at(Setup::ours) > 0 ? Setup::ours : Setup::users);
  if (wide > 0 || terms.script_steers_nccl) CHECK(ruling.kind != Ruling::Kind::failed);
  if (ruling.kind == Ruling::Kind::passed) CHECK(rates.at(ruling.setup) >= std::max(wide, 1.0));
  if (ruling.setup == Setup::downgraded) CHECK(rates.at(Setup::downgraded) > 1.5 * wide);
  if (ruling.kind == Ruling::Kind::failed) CHECK(rates.at(Setup::downgraded) == 0);
}

}  // namespace

TEST_CASE("whatever is heard, a job that works is not refused, and a downgrade is clearly better") {
  for (const auto only_if : {OnlyIf::failing, OnlyIf::better}) {
    for (const bool steers : {false, true}) {
      constexpr std::array rates{0.0, 10.0, 12.0, 30.0};
      for (std::size_t all = 0; all < 64; ++all) {
        check_ruling({{true, {"NCCL_IB_HCA"}, only_if}, steers, false, 60}, {{Setup::ours, rates.at(all % 4)},
                                                                             {Setup::users, rates.at(all / 4 % 4)},
                                                                             {Setup::downgraded, rates.at(all / 16)}});
      }
    }
  }
}

TEST_CASE("the user's variables get torch's ten minutes, and are not tried when RDMA is required") {
  const Rates only_users{{Setup::ours, 0}, {Setup::users, 1}};
  const auto plain = hear_out({{true}, false, false, 60}, only_users);
  CHECK(plain.ruling.setup == Setup::users);
  CHECK(collect(plain.requests, [](const auto& asked) { return asked.timeouts.starting; }) ==
        std::vector{240.0, 600.0});
  CHECK(hear_out({{true}, false, true, 60}, only_users).ruling.kind == Ruling::Kind::failed);
}

TEST_CASE("what a script's text shows") {
  CHECK(judge_script({"os.environ.update(NCCL_P2P_DISABLE='1')\r\n"}, {}).variables == Strings{"NCCL_P2P_DISABLE"});
  CHECK(judge_script({"export NCCL_NET=Socket\necho $NCCL_IB_HCA"}, {}).variables == Strings{"NCCL_NET"});
  CHECK_FALSE(judge_script({"os.environ['TORCH_NCCL_AVOID_RECORD_STREAMS'] = '1'  # NCCL_NET"}, {}).steers_nccl());
  CHECK(judge_script({"dist.init_process_group(\n  backend = 'gloo',\n)\n'nccl'"}, {}).asks_for_gloo);
  CHECK_FALSE(judge_script({"init_process_group('nccl'); new_group(backend='gloo')"}, {}).asks_for_gloo);
  CHECK_FALSE(judge_script({"add_argument('-b', default='gloo')"}, {"-b", "nccl"}).asks_for_gloo);
  CHECK(judge_script({"import os, jax.numpy as jnp"}, {}).imports_jax);
  CHECK_FALSE(judge_script({"import jaxtyping\nfrom mine import jax"}, {}).imports_jax);
}

TEST_CASE("NCCL's warnings are kept whole, and the last of equal ones") {
  const auto warnings = read_nccl_warnings(
      "\nh:1:1 [0] a.cc:1 NCCL WARN again\nh:1:1 [0] NCCL INFO a.cc:2 -> 2\n"
      "\n[2026-01-01 10:00:00] h:1:1 [0] b.cc:1 (bind) NCCL WARN two\nlines\n\nh:1:1 [0] a.cc:1 NCCL WARN again\n");
  CHECK(warnings == Strings{"two lines", "again"});
}
