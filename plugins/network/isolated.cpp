#include "plugins/network/isolated.hpp"

#include "launcher/sdk/probe.hpp"
#include "launcher/sdk/values.hpp"

namespace gpulaunch::network {

Isolated run_isolated(const std::function<Json(const Exchange&)>& work, const Exchange& exchange, double seconds) {
  const CapturedOutput output;
  Subprobe child([&](JsonLines& parent) {
    output.take_over_streams();
    Isolated outcome;
    try {
      outcome.result = work([&](const Json& offer) {
        parent.send({{"exchange", offer}});
        return parent.receive().value_or(Json::object()).get<Exchanged>();
      });
    } catch (const std::exception& error) {
      outcome.problem = error.what();
    }
    parent.send(outcome);
  });
  while (true) {
    const auto deadline = Clock::now() + from_seconds(seconds);
    const auto said = child.lines().receive(deadline);
    if (said && said->contains("exchange")) {
      child.lines().send(exchange(said->at("exchange")));
      continue;
    }
    Isolated outcome;
    if (said) {
      outcome = said->get<Isolated>();
    } else {
      outcome.problem =
          Clock::now() >= deadline ? text("it did not finish within {:g} s", seconds) : "its process " + child.end();
    }
    const auto words = outcome.problem.empty() ? "" : output.text({"Fatal", "Assertion", "ERROR"});
    if (!words.empty()) outcome.problem += text(" ({})", words);
    return outcome;
  }
}

std::vector<Isolated> isolated_results(const PluginRound& round) {
  return collect_in_parallel(round.groups.front().results, [](const NodeResult& node) {
    if (node.outcome == Outcome::ok && node.result.is_object()) return node.result.get<Isolated>();
    return Isolated{Json(), node.outcome == Outcome::stopped ? "" : "the probe " + node.problem};
  });
}

std::vector<std::uint32_t> test_pattern(std::uint32_t seed, std::size_t words) {
  std::vector<std::uint32_t> pattern(words);
  for (auto& word : pattern) word = ++seed * 0x9E3779B1U;
  return pattern;
}

}  // namespace gpulaunch::network
