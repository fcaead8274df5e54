// What agents and the rendezvous server say to each other. Fields named `payload` hold JSON, and pass through the
// server unread.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "launcher/base/text.hpp"
#include "launcher/model/activity.hpp"
#include "launcher/model/evidence.hpp"
#include "launcher/model/failure.hpp"
#include "launcher/model/finding.hpp"
#include "launcher/model/location.hpp"
#include "launcher/model/planned_stop.hpp"
#include "launcher/model/time_spent.hpp"

namespace gpulaunch {

// Random, and an agent's own for its whole life. Never 0.
using MemberId = std::uint64_t;

// The run id of a job that the user has not named.
inline constexpr const char* unnamed_job = "none";

// The first release did not say which it was.
inline std::string describe_releases(const std::string& servers, const std::string& nodes) {
  return text("the server and this node run different releases of gpulaunch ({} and {}). Run the same on every node",
              servers.empty() ? "an older one" : servers, nodes.empty() ? "an older one" : nodes);
}

namespace message {

// A connection's first frame, and the answer.
struct Hello {
  std::string run_id;
  MemberId member = 0;  // 0 asks for the status
  int dial = 0;         // counts the member's connections
  bool with_stacks = false;
};

struct Welcome {
  std::string run_id;  // of the one job that this server has
  bool standalone = false;
  std::string release;
};

// The hosting node's terms are the job's; on a standalone server, the first node's. A node that differs in the first
// four, or in its release, is refused.
struct Terms {
  std::string run_id;
  std::string command;
  int min_nodes = 1;
  int max_nodes = 1;
  std::optional<int> max_restarts;  // without it, only a change of nodes restarts the job, and as often as need be
  double join_seconds = 0;
  double last_call_seconds = 0;
  std::string server_host;
  std::optional<int> server_rank;  // held for the hosting node, which may be the last to join
  int spares = 0;
  bool all_were_started = false;  // by one command, so no other node will come
  double lease_seconds = 0;
  double hang_seconds = 0;
  bool server_is_standalone = false;
  std::string release;
  bool takes_evidence = false;
  std::string host_command;  // a digest, where the job has no name to be known by
  int segment = 1;           // the job takes a domain's nodes in groups of this many

  [[nodiscard]] bool can_regroup() const {
    return command == "run" && (max_restarts > 0 || min_nodes < max_nodes || spares > 0);
  }
};

// Every node keeps this, so that a server that has restarted can learn it back.
struct History {
  std::uint64_t instance = 0;  // tells a job from a later one of the same name
  int attempt = -1;            // the last that started
  int restarts = 0;
};

struct Assigned {
  int node_rank = 0;
  int nodes = 1;
  int first_rank = 0;
  int world_size = 1;
  int first_role_rank = 0;
  int role_world_size = 1;
  std::string run_id;
  std::string server_host;
  int max_restarts = 0;
  // The node, as its workers see it.
  int group_rank = 0;
  int groups = 1;
  History history;
  std::optional<int> host_rank;  // of the node that hosts the server
};

// Of a node that comes back to a job that has formed.
struct Rejoin {
  History history;
  std::optional<int> last_rank;
  std::optional<Assigned> place;  // in history.attempt, which for all it knows goes on
  bool is_awaited = false;        // no server has been told that its workers are gone
  bool was_stopped = false;
  bool lease_holds = false;
  TimeSpent spent;
  std::string host_command;
};

struct Join {
  Terms terms;
  std::string host;
  std::string role;
  int workers = 1;
  std::optional<int> node_rank;
  bool rank_may_repeat = false;  // torchrun ignores the rank under c10d, and scripts there pass 0 on every node
  std::optional<int> scheduler_index;
  std::string console;  // equal for nodes whose stderr ends up in one place
  bool hosts_server = false;
  bool shares_host = false;  // with other tasks of the scheduler's, and its workers see them as one node
  double grace_seconds = 30;
  double decision_seconds = 60;  // the longest that it may think between rounds, as leader
  std::string payload;
  std::optional<Rejoin> rejoin;
  std::int64_t sent_at = 0;  // by its own clock
  Strings command_digests;   // of the command as it was typed, and with the entrypoint's whole path
  std::string rank_doubt;    // why its rank may be a slip, where no other node could come in its place
  bool wants_overview = false;
  Strings bad_hosts;  // that its user remembers
  Location location;
  bool index_is_rank = false;
};

// How a node's workers are doing.
struct Progress {
  int attempt = -1;
  double idle_seconds = 0;     // since any of them made progress
  double waiting_seconds = 0;  // for which one has been connected to the store
  std::vector<int> absent;     // ranks that never were
  std::vector<int> stopped;
  std::string futile_wait;   // a warning
  double still_seconds = 0;  // since any of them began or ended a collective
  std::string why_no_profiler;
  std::vector<RankSummary> ranks;
};

struct Ping {
  std::int64_t sent_at = 0;
  Progress progress;
};

// A spare has passed its own checks.
struct SpareReady {};

// A node's share of its group's one exchange in a round.
struct Offer {
  int round = 0;
  std::string payload;
};

struct Result {
  int round = 0;
  bool halt = false;  // the rest of the group would wait for this node in vain
  std::string payload;
};

struct Group {
  std::vector<int> nodes;
  std::vector<std::string> payloads;  // one for each node
};

// From the leader. A node is in one group at most.
struct OpenRound {
  std::vector<Group> groups;
  double seconds = 0;
  int formation = 0;
};

enum class StorePlace {
  served,        // by the server, on its own port
  on_this_port,  // by rank 0, on the port that the server gives up
  elsewhere,     // by rank 0 or its agent, on another port
};

// From the leader. With status 0 the job runs, or forms again without the excluded nodes.
struct Verdict {
  int status = 0;
  std::string reason;
  bool run = true;  // false: the checks were the whole job
  std::vector<int> exclude;
  StorePlace store = StorePlace::served;
  std::string payload;
  int formation = 0;
  bool earlier_checks_stand = false;
};

struct WorkerFailed {
  int attempt = 0;
  Failure failure;
};

// No worker of this attempt is left on the node.
struct WorkersGone {
  int attempt = 0;
  std::vector<StopEnd> ends;  // after a planned stop, of each that had started
};

// The node has had a signal, or its time is up.
struct Signalled {
  int signal = 0;
  bool kill = false;
  std::optional<PlannedStop> planned;
};

struct Evidence {
  int attempt = 0;
  std::vector<RankEvidence> ranks;
  std::string nccl_status;
  bool is_asked_for = true;  // false for a worker's own, ahead of its WorkerFailed
};

// What a node knows of a rank beside its calls.
struct Surroundings {
  int rank = 0;
  std::string gpu;
  Strings readings;
};

// The answer to a Look.
struct Seen {
  int attempt = 0;
  int look = 0;
  std::vector<RankEvidence> ranks;
  std::vector<Surroundings> surroundings;
};

// From a node's monitors, and then from the server to every node.
struct Monitored {
  int attempt = 0;
  Findings findings;
};

// The node cannot go on, for a fault of its own. It closes its connection once its workers are gone.
struct Quit {
  std::string reason;
};

using ToServer = std::variant<Join, Ping, SpareReady, Offer, Result, OpenRound, Verdict, WorkerFailed, WorkersGone,
                              Signalled, Evidence, Quit, Seen, Monitored>;

struct Refused {
  std::string reason;
};

// This and Pong renew the node's lease, from the time that it gave.
struct Admitted {
  std::int64_t sent_at = 0;
  double lease_seconds = 0;
  double hang_seconds = 0;
  bool may_rejoin = false;
  std::optional<int> max_restarts;
  std::string host_command;
};

struct Pong {
  std::int64_t sent_at = 0;
};

// The job no longer counts this node, whose workers must go.
struct Evicted {};

struct Waiting {
  std::string summary;
};

struct Notice {
  std::string words;
  bool is_warning = true;
  // From the watch
  std::string id;
  std::vector<int> ranks;  // that it names
  std::string host;        // of the first
  double seconds = 0;
  std::string late_on;
};

struct Spare {
  History history;
};

// No worker runs, any checks under way are void, and the job will form again.
struct Regroup {
  History history;
  std::optional<Failure> after;
  std::string reason;
  TimeSpent spent;
  bool speaks_for_job = false;  // from now on, in place of a node rank 0 that is lost
};

struct RosterEntry {
  std::string host;
  std::string role;
  int workers = 1;
  bool hosts_server = false;
  std::optional<int> asked_rank;
  std::string payload;
  bool is_remembered = false;
  std::string domain;
};

// To the leader alone: every node, in rank order.
struct Lead {
  std::vector<RosterEntry> nodes;
  int formation = 0;
  int expendable = 0;         // nodes that the job can do without
  bool were_checked = false;  // these nodes, in this order
  bool is_restart = false;
  bool server_is_standalone = false;
  bool needs_its_port = false;  // the server, for nodes that come or come back
  std::optional<Failure> after;
  int segment = 1;
};

struct Task {
  int round = 0;
  int index = 0;  // in its group
  int group_size = 1;
  std::string payload;
};

// Three offers instead of all, so that the message does not grow with the job.
struct Offers {
  int round = 0;
  bool complete = false;  // false: a node of the group ended its task without an offer
  std::string first;
  std::string previous;
  std::string next;
};

struct Halt {
  int round = 0;
};

// To the leader alone: the payloads, by group and then by node.
struct Results {
  std::vector<std::vector<std::string>> groups;
};

struct Checked {
  std::string payload;
};

struct Start {
  History history;
  TimeSpent spent;
};

// Asks for Evidence.
struct CollectEvidence {
  int attempt = 0;
  double seconds = 0;  // for which the server waits
  bool with_collectives = false;
  bool with_nccl_status = false;
};

// Asks about workers that run on, and so must not be disturbed.
struct Look {
  int attempt = 0;
  int look = 0;
  bool at_stacks = false;  // or else at their surroundings
};

// To node rank 0, for its page and its metrics.
struct Overview {
  int attempt = 0;
  std::vector<RankView> ranks;
};

struct Stop {
  int attempt = 0;
  int signal = 0;
  bool kill = false;
  double seconds = 0;  // until the server has said what comes next
  std::string reason;
  std::optional<PlannedStop> planned;
};

struct End {
  int status = 0;
  std::string reason;
  std::optional<Failure> failure;
  bool told_by_another = false;         // that shares this node's console
  bool left_out = false;                // and the job goes on
  std::vector<RepeatedFailure> causes;  // after restarts: each distinct one, first one first
  int spent_restarts = 0;               // when they ran out
  std::optional<StopReport> stop;       // after a planned one
  std::optional<TimeSpent> spent;
  bool has_restarted = false;
  bool speaks_for_job = false;  // one node does, whatever their consoles
};

// What a signal or a planned stop makes of the job.
End ending_after(const Signalled& cause, const std::string& host);

using ToAgent =
    std::variant<Refused, Admitted, Pong, Evicted, Waiting, Notice, Spare, Regroup, Assigned, Lead, Task, Offers, Halt,
                 Results, Checked, Start, CollectEvidence, Stop, End, Look, Overview, Monitored>;

// For gpulaunch status.
struct NodeView {
  std::string host;
  std::string state;
  std::optional<int> node_rank;
  std::optional<int> first_rank;
  int workers = 0;
  std::string why_no_profiler;
};

struct JobView {
  std::string id;
  std::string phase;
  int attempt = -1;
  int restarts = 0;
  std::vector<NodeView> nodes;
  std::optional<Failure> last_failure;
  std::string payload;  // of the last verdict that checked
  std::vector<RankView> ranks;
  std::vector<Notice> observations;  // that still hold
  Findings monitored;
  std::optional<JobEvidence> stacks;
};

}  // namespace message
}  // namespace gpulaunch
