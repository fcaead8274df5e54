#include "plugins/health/load_watch.hpp"

#include <thread>

#include "launcher/sdk/values.hpp"

namespace gpulaunch::health {
namespace {

constexpr auto sampling_period = 10ms;
constexpr auto sampler_timeout = 3s;
// The work may be over in a moment, and a GPU keeps its clocks and its link for a while after.
constexpr int samples_after_the_work = 5;

Findings judge_samples(const std::vector<Gpu>& gpus, const std::vector<std::vector<GpuSample>>& samples,
                       const Strings& worked) {
  Findings findings;
  for (std::size_t place = 0; place < gpus.size(); ++place) {
    const auto& gpu = gpus[place];
    if (const auto slowed = judge_clocks(gpu, samples[place])) findings.push_back(*slowed);
    if (const auto narrow = judge_pcie_width(gpu, samples[place]); narrow && has(worked, gpu.uuid))
      findings.push_back(*narrow);
  }
  return findings;
}

void be_sampler(const std::vector<Gpu>& gpus, JsonLines& parent) {
  bool started = false;
  std::optional<Json> worked;
  int left = samples_after_the_work;
  const auto samples = sample_gpus(gpus, [&] {
    if (!std::exchange(started, true)) parent.send("sampling");
    if (auto said = parent.receive(Clock::now() + sampling_period)) worked.swap(said);
    return !worked || left-- > 0;
  });
  if (worked) parent.send(judge_samples(gpus, samples, worked->get<Strings>()));
}

}  // namespace

LoadWatch::LoadWatch(const std::vector<Gpu>& gpus) {
  if (gpus.empty()) return;
  sampler_.emplace([&](JsonLines& parent) { be_sampler(gpus, parent); });
  if (!sampler_->lines().receive(Clock::now() + sampler_timeout)) sampler_.reset();
}

Findings LoadWatch::finish(const Strings& worked) {
  if (!sampler_) return {};
  sampler_->lines().send(worked);
  const auto findings = sampler_->lines().receive(Clock::now() + sampler_timeout);
  return findings ? findings->get<Findings>() : Findings();
}

Findings check_clocks_after_work(const std::vector<Gpu>& gpus) {
  if (gpus.empty()) return {};
  int left = samples_after_the_work;
  const auto samples = sample_gpus(gpus, [&] {
    std::this_thread::sleep_for(sampling_period);
    return left-- > 0;
  });
  return judge_samples(gpus, samples, {});
}

}  // namespace gpulaunch::health
