#include "launcher/diagnosis/lost_contact.hpp"

#include <algorithm>
#include <array>

#include "launcher/base/text.hpp"

namespace gpulaunch {
namespace {

constexpr auto lost_contact_phrases = std::to_array<std::string_view>({
    "gloo/transport",
    "connectFullMesh failed",
    "timeout caused pair closure",
    "DistNetworkError",
    "DistStoreError",
    "failed to recv",
    "failed to pass monitoredBarrier",
    "ncclRemoteError",
    "remote process exited",
    "retrieving ncclUniqueId",
    "watchdog caught collective",
    "collective operation timeout",
    "NCCL communicator was aborted",
    "coordination service",
    "distributed service detected fatal errors",
});
// A download says these too, so they count only from one of the libraries below.
constexpr auto broken_connection_phrases = std::to_array<std::string_view>({
    "connection reset",
    "ConnectionResetError",
    "connection closed by",
    "connection refused",
    "broken pipe",
    "socket closed",
    "timed out",
    "timeout",
});
constexpr auto communication_libraries =
    std::to_array<std::string_view>({"gloo", "nccl", "c10d", "TCPStore", "torch.distributed"});

template <class Phrases>
bool mentions_any(std::string_view words, const Phrases& phrases) {
  const auto folded = lower(words);
  return std::ranges::any_of(phrases, [&](std::string_view phrase) { return contains(folded, lower(phrase)); });
}

}  // namespace

bool is_about_communication(std::string_view line, bool from_distributed) {
  return mentions_any(line, lost_contact_phrases) ||
         (mentions_any(line, broken_connection_phrases) &&
          (from_distributed || mentions_any(line, communication_libraries)));
}

bool is_timeout(std::string_view error) {
  return mentions_any(error, std::array{"timed out", "timeout", "monitoredBarrier"});
}

bool is_nccl_timeout(std::string_view words) { return contains(words, "collective operation timeout"); }

}  // namespace gpulaunch
