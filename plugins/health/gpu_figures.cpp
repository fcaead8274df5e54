#include "plugins/health/gpu_figures.hpp"

#include <unordered_map>

#include "launcher/sdk/values.hpp"

namespace gpulaunch::health {
namespace {

using kernels::LocalResult;

constexpr const char* bad_gpu_cure = "that GPU computes wrong results. Take the node out of service";

struct Figure {
  double LocalResult::* value;
  const char* name;
  const char* unit;
  const char* floor;
};

constexpr auto compared_figures = std::to_array<Figure>({
    {&LocalResult::verify_rate, "memory bandwidth", "GB/s", "least_memory_gigabytes_per_second"},
    {&LocalResult::teraflops, "matrix rate", "TFLOP/s", "least_teraflops"},
    {&LocalResult::upload_rate, "bandwidth from the host", "GB/s", "least_host_gigabytes_per_second"},
});

// Ranks that share a GPU slow each other.
std::vector<const RankReport*> alone_on_their_gpus(const std::vector<RankReport>& ranks) {
  std::unordered_map<std::string_view, int> users;
  for (const auto& rank : ranks) ++users[rank.gpu];
  auto alone = collect(ranks, [](const RankReport& rank) { return &rank; });
  std::erase_if(alone, [&](const RankReport* rank) { return users[rank->gpu] > 1; });
  return alone;
}

void compare_with_peers(const DecideRequest& request, const std::vector<const RankReport*>& ranks, const Figure& figure,
                        Findings& findings) {
  std::map<std::string, std::vector<double>> by_model;
  for (const auto* rank : ranks) {
    if (const double value = rank->result.local.*figure.value; value > 0) by_model[rank->model].push_back(value);
  }
  std::map<std::string, double> usual;
  for (const auto& [model, values] : by_model) usual[model] = values.size() >= 3 ? median(values) : 0;
  const double floor = request.settings.at(figure.floor).get<double>();
  const double ratio = request.settings.at("gpu_straggler_ratio").get<double>();
  for (const auto* each : ranks) {
    const auto& rank = *each;
    const double value = rank.result.local.*figure.value;
    const bool is_slow = value < ratio * usual[rank.model];
    if (value == 0 || (value >= floor && !is_slow)) continue;
    const auto what = text("the {} of {}", figure.name, rank.label());
    hold_to_floor(request, figure.floor, value, what, rank.node->host, findings);
    if (!is_slow) continue;
    findings.push_back({"health.gpu_slow", Severity::warning,
                        text("{} is {:.4g} {}, and its peers' is {:.4g}", what, value, figure.unit, usual[rank.model]),
                        "every step will wait for it. Check its clocks, cooling and other users with nvidia-smi",
                        rank.node->host});
  }
}

}  // namespace

Findings judge_gpus(const DecideRequest& request, const std::vector<RankReport>& ranks) {
  Findings findings;
  for (const auto& rank : ranks) {
    const auto& local = rank.result.local;
    const auto& host = rank.node->host;
    if (!local.wrong_memory.empty())
      findings.push_back(
          proven({"health.bad_memory", Severity::error,
                  text("the memory test of {} had {}", rank.label(), local.wrong_memory), bad_gpu_cure, host}));
    if (!local.wrong_arithmetic.empty())
      findings.push_back(proven({"health.bad_arithmetic", Severity::error,
                                 text("on {}, {}", rank.label(), local.wrong_arithmetic), bad_gpu_cure, host}));
    for (const auto& skipped : local.skipped)
      findings.push_back({"health.gpu_test_skipped", Severity::skipped, skipped, "", host});
    if (rank.result.unchecked.empty()) continue;
    findings.push_back({"health.values_skipped", Severity::skipped,
                        "the check of values: our kernels do not load here; " + rank.result.unchecked,
                        "they need sm_70 and driver R525, or later", host});
  }
  const auto alone = alone_on_their_gpus(ranks);
  for (const auto& figure : compared_figures) compare_with_peers(request, alone, figure, findings);
  return findings;
}

std::string summarise_gpus(const std::vector<RankReport>& ranks) {
  const auto least = [&](double LocalResult::* figure) {
    return std::ranges::min(collect(ranks, [&](const RankReport& rank) { return rank.result.local.*figure; }));
  };
  const bool all_right = std::ranges::all_of(ranks, [](const RankReport& rank) {
    const auto& local = rank.result.local;
    return local.memory_bytes > 0 && local.wrong_memory.empty() && local.wrong_arithmetic.empty();
  });
  if (!all_right) return "";
  auto summary = text("memory and arithmetic right, {:.0f} GB/s", least(&LocalResult::verify_rate));
  if (const double rate = least(&LocalResult::teraflops); rate > 0) summary += text(", {:.0f} TFLOP/s", rate);
  if (const double rate = least(&LocalResult::upload_rate); rate > 0)
    summary += text(", {:.0f} GB/s from the host", rate);
  return summary;
}

Json gpu_details(const DecideRequest& request, const std::vector<RankReport>& ranks) {
  // Every node is sent these.
  const std::size_t most = request.job.command == Mode::doctor ? 64 : 8;
  auto details = Json::array();
  for (std::size_t place = 0; place < std::min(ranks.size(), most); ++place) {
    const auto& local = ranks[place].result.local;
    details.push_back({{"node", ranks[place].node->host},
                       {"gpu", ranks[place].gpu},
                       {"memory_bytes", local.memory_bytes},
                       {"fill_gigabytes_per_second", local.fill_rate},
                       {"verify_gigabytes_per_second", local.verify_rate},
                       {"copy_gigabytes_per_second", local.copy_rate},
                       {"host_gigabytes_per_second", local.upload_rate},
                       {"teraflops", local.teraflops}});
  }
  return details;
}

}  // namespace gpulaunch::health
