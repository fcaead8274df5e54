#include "plugins/health/monitor.hpp"

#include <set>

namespace gpulaunch::health {
namespace {

// NVIDIA's device plugin takes these for the application's. 45 is only the clean-up after a process was ended.
constexpr std::array application_xids{13, 31, 43, 68, 109};
constexpr int cleanup_xid = 45;
constexpr std::uint64_t power_cap = 0x4;
// The slow readings come after so many samples, and the clocks are judged over as many.
constexpr std::size_t samples_in_round = 5;

// What has changed on one GPU since the attempt began. No I/O.
class GpuHistory {
 public:
  GpuHistory(const Gpu& gpu, const GpuReadings& first) : gpu_(gpu), first_(first), last_(first) {}

  std::optional<Finding> take_xid(int code, const Json& settings) {
    if (code == cleanup_xid || !xids_.insert(code).second) return std::nullopt;
    if (has(application_xids, code)) {
      return Finding{"health.application_xid", Severity::note,
                     text("a program caused Xid {} on {}, which says nothing against the GPU", code, gpu_label(gpu_)),
                     "look for a bad address or instruction in a kernel, with compute-sanitizer"};
    }
    if (!has(settings.at("xids").get<std::vector<int>>(), code)) return std::nullopt;
    return Finding{"health.xid", Severity::warning, text("{} has just had Xid {}", gpu_label(gpu_), code), reset_cure};
  }

  void take_sample(const GpuSample& sample) {
    if (samples_.size() == samples_in_round) samples_.erase(samples_.begin());
    samples_.push_back(sample);
  }

  Findings take_readings(const GpuReadings& now) {
    Findings findings;
    if (auto slowed = judge_clocks(gpu_, samples_)) findings.push_back(std::move(*slowed));
    if (!now.lost && now.active_nvlinks && now.active_nvlinks < last_.active_nvlinks) {
      findings.push_back(
          {"health.nvlink_down", Severity::warning,
           text("{} has {} NVLinks up, and had {}", now.label, *now.active_nvlinks, last_.active_nvlinks.value_or(0)),
           reset_cure});
    }
    if (now.nvlink_recoveries > last_.nvlink_recoveries) {
      findings.push_back({"health.nvlink_errors", Severity::warning,
                          now.label + " has had to recover an NVLink from errors",
                          "look at nvidia-smi nvlink -e; if it goes on, have the board checked"});
    }
    last_ = now;
    return findings;
  }

  [[nodiscard]] Reading reading() const {
    Strings parts;
    const auto& sample = samples_.back();
    if (sample.clock_megahertz > 0)
      parts.push_back(text("clock {} of {} MHz", sample.clock_megahertz, sample.most_clock_megahertz));
    if (sample.celsius > 0) parts.push_back(text("{} C", sample.celsius));
    auto reasons = slowdowns_in(sample);
    if ((sample.clock_reasons & power_cap) != 0) reasons.emplace_back("its power cap");
    parts.push_back(reasons.empty() ? "not throttled" : "throttled by " + join(reasons, " and "));
    const auto add_growth = [&](std::uint64_t GpuReadings::* counter, const char* noun) {
      if (last_.*counter > first_.*counter) parts.push_back(text("{} {}", last_.*counter - first_.*counter, noun));
    };
    add_growth(&GpuReadings::nvlink_recoveries, "NVLink recoveries");
    add_growth(&GpuReadings::pcie_replays, "PCIe replays");
    for (const int code : xids_) parts.push_back(text("Xid {}", code));
    return {gpu_.uuid, join(parts, ", ")};
  }

 private:
  const Gpu& gpu_;
  GpuReadings first_;
  GpuReadings last_;
  std::vector<GpuSample> samples_;
  std::set<int> xids_;
};

class GpuMonitor {
 public:
  GpuMonitor(const std::vector<Gpu>& gpus, const Json& settings) : gpus_(gpus), settings_(settings) {}

  Findings take_xid(const Gpu& gpu, int code) {
    auto finding = histories_.at(&gpu - gpus_.data()).take_xid(code, settings_);
    return finding ? Findings{*finding} : Findings();
  }

  Findings sample() {
    auto findings = samples_++ % samples_in_round == 0 ? read() : Findings();
    const auto samples = sample_gpus(gpus_, [is_first = true]() mutable { return std::exchange(is_first, false); });
    for (std::size_t place = 0; place < histories_.size(); ++place)
      histories_[place].take_sample(samples[place].empty() ? GpuSample() : samples[place].front());
    return findings;
  }

  [[nodiscard]] std::vector<Reading> readings() const { return collect(histories_, &GpuHistory::reading); }

 private:
  Findings read() {
    const auto readings = read_gpus(gpus_, false, true);
    auto findings = judge_readings(readings, settings_, false);
    // The workers hold memory, and a link is held against its own past.
    std::erase_if(findings,
                  [](const Finding& f) { return f.id == "health.memory_held" || f.id == "health.nvlink_down"; });
    if (histories_.empty()) {
      for (std::size_t place = 0; place < gpus_.size(); ++place)
        histories_.emplace_back(gpus_[place], readings.at(place));
      // The checks have said these.
      known_ = std::exchange(findings, {});
    }
    std::erase_if(findings,
                  [this](const Finding& f) { return find_by(known_, &Finding::message, f.message) != nullptr; });
    for (std::size_t place = 0; place < readings.size(); ++place)
      append(findings, histories_[place].take_readings(readings[place]));
    return findings;
  }

  const std::vector<Gpu>& gpus_;
  const Json& settings_;
  std::vector<GpuHistory> histories_;
  Findings known_;
  std::size_t samples_ = 0;
};

}  // namespace

void monitor_gpus(const std::vector<Gpu>& gpus, const Json& settings, const Publish& publish) {
  GpuMonitor monitor(gpus, settings);
  follow_gpus(gpus, monitor_pause(settings), [&](const Gpu* gpu, int code) {
    auto findings = gpu != nullptr ? monitor.take_xid(*gpu, code) : monitor.sample();
    // Xids can come by the thousand.
    if (gpu == nullptr || !findings.empty()) publish({std::move(findings), monitor.readings()});
  });
}

}  // namespace gpulaunch::health
