// All that happens to a node in a launch. LaunchState adds these up, and every output is a view of the two.
#pragma once

#include <variant>
#include "launcher/model/check_report.hpp"
#include "launcher/model/variables.hpp"
#include "launcher/protocol/messages.hpp"

namespace gpulaunch {

namespace event {

// What is known of this node has changed.
struct Described {
  int workers = 0;
  Inventory inventory;
  std::map<std::string, Explained> variables;
};
struct Waiting {
  std::string who_is_here;
};
struct Formed {
  message::Assigned place;
};
struct Spare {};
struct Checked {
  CheckReport report;
};
// By this node alone, outside the job's checks.
struct Found {
  Findings findings;
};
struct Started {
  int attempt = 0;
  int first_rank = 0;
  int workers = 0;
  bool limits_threads = false;
};
struct Notice {
  message::Notice notice;
  bool is_own = false;  // and not the server's
};
// By any node's monitors, while the workers run.
struct Monitored {
  Findings findings;
};
// Of every rank. Only node rank 0 gets it.
struct Overview {
  std::vector<RankView> ranks;
};
struct Stopping {
  message::Stop order;
  bool by_own_signal = false;
};
struct WorkersGone {};
struct Regrouping {
  message::Regroup regroup;
};
struct Ended {
  message::End ending;
};
// After the end.
struct Requeuing {
  std::string words;
  Strings excluded;
};

}  // namespace event

using Event = std::variant<event::Described, event::Waiting, event::Formed, event::Spare, event::Checked, event::Found,
                           event::Started, event::Notice, event::Monitored, event::Overview, event::Stopping,
                           event::WorkersGone, event::Regrouping, event::Ended, event::Requeuing>;

// For std::visit.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace gpulaunch
