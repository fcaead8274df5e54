// From measured links to the networks that the job uses.
#pragma once

#include <string>
#include <vector>

#include "launcher/sdk/values.hpp"
#include "plugins/libs/tcp_ring.hpp"
#include "plugins/network/candidates.hpp"

namespace gpulaunch::network {

struct Trial {
  Candidate candidate;
  std::vector<tcp_ring::Link> links;  // from each host to the next; empty when nothing was measured

  [[nodiscard]] std::size_t working_links() const;
  [[nodiscard]] bool works() const { return working_links() == links.size(); }
  // Of the middle link, so that one slow host, which the health check names, does not hide a fast network. As
  // advertised when nothing was measured.
  [[nodiscard]] double bits_per_second() const;
};

struct Choice {
  std::vector<const Trial*> networks;  // the best first; none when nothing reaches everyone
  std::string why;
  Findings findings;
  Strings holding_back;  // the hosts that keep the job off a faster network
};

// Whether a second, more patient round could change the choice.
bool worth_repeating(const std::vector<Trial>& trials);
// `carries_payload`: NCCL will send over every interface that it takes, and not only meet on the first.
Choice choose(const std::vector<Host>& hosts, const std::vector<Trial>& trials, bool carries_payload = true);

}  // namespace gpulaunch::network
