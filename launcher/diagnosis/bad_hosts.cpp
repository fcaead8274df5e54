#include "launcher/diagnosis/bad_hosts.hpp"

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

constexpr double memory_seconds = 7 * 86400;
constexpr std::size_t most_records = 1000;
constexpr std::size_t longest_message = 300;

}  // namespace

double HostRecord::expires() const { return last_seen + memory_seconds; }

void BadHosts::record(const HostFaults& faults, const std::string& occasion, double now) {
  for (const auto& fault : faults) {
    const auto is_same = [&](const HostRecord& each) { return each.host == fault.host && each.id == fault.id; };
    auto* known = find_by(records, is_same, true);
    if (known == nullptr) known = &records.emplace_back(HostRecord{fault.host, fault.id});
    if (std::exchange(known->occasion, occasion) != occasion && known->times < INT32_MAX) ++known->times;
    known->message = fault.message.substr(0, longest_message);
    known->proved = known->proved || fault.is_proof;
    known->last_seen = now;
  }
  std::ranges::stable_sort(records, std::greater(), &HostRecord::last_seen);
  records.resize(std::min(records.size(), most_records));
}

void BadHosts::expire(double now) {
  std::erase_if(records, [&](const HostRecord& each) { return each.expires() <= now; });
}

bool BadHosts::forget(const std::string& host) {
  return std::erase_if(records, [&](const HostRecord& each) {
           return lower(each.host) == lower(host) || lower(each.host).starts_with(lower(host) + '#');
         }) > 0;
}

Strings BadHosts::names() const {
  Strings hosts;
  for (const auto& each : records) {
    if (each.counts()) add_once(hosts, each.host);
  }
  return hosts;
}

}  // namespace gpulaunch
