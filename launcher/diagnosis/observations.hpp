// What the watch sees in a running job, in words.
#pragma once

#include "launcher/diagnosis/long_waits.hpp"
#include "launcher/protocol/messages.hpp"

namespace gpulaunch {

// `ranks` has this one first, and then those that became slow with it.
message::Notice describe_slow_rank(const RankSummary& rank, const std::vector<int>& ranks, const std::string& host,
                                   const Lateness& lateness, const message::Surroundings& surroundings);
message::Notice describe_recovery(const std::vector<int>& ranks, const std::string& host);

// `host` is the first awaited rank's. `seen` may hold other ranks too, and lack some.
std::string describe_awaited(const LongWait& wait, const std::string& host, const std::vector<RankEvidence>& seen);
message::Notice describe_long_wait(const LongWait& wait, const std::string& host,
                                   const std::vector<RankEvidence>& seen);
std::string describe_hopeless_wait(const LongWait& wait);

// "12 ms", "2.1 s"
std::string describe_interval(double seconds);

}  // namespace gpulaunch
