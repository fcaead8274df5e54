// What agents and the rendezvous server say to each other. Fields named `payload` pass through the server unread.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "launcher/rendezvous/failure.hpp"

namespace gpulaunch::message {

// A connection's first frame, and the answer.
struct Hello {
  std::string run_id;
};

struct Welcome {
  std::string run_id;  // of the one job that this server has
};

// The hosting node's terms are the job's. A node that differs in the first four is refused.
struct Terms {
  std::string run_id;
  std::string command;
  int min_nodes = 1;
  int max_nodes = 1;
  int max_restarts = 0;
  double join_seconds = 600;
  double last_call_seconds = 30;
  std::string server_host;
  std::optional<int> server_rank;  // held for the hosting node, which may be the last to join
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
};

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
};

enum class StorePlace {
  served,        // by the server, on its own port
  on_this_port,  // by rank 0, on the port that the server gives up
  elsewhere,     // by rank 0, on another port
};

// From the leader. With status 0 the job runs, or forms again without the excluded nodes.
struct Verdict {
  int status = 0;
  std::string reason;
  bool run = true;  // false: the checks were the whole job
  std::vector<int> exclude;
  StorePlace store = StorePlace::served;
  std::string payload;
};

struct WorkerFailed {
  int attempt = 0;
  Failure failure;
};

// No worker of this attempt is left on the node.
struct WorkersGone {
  int attempt = 0;
};

struct Signalled {
  int signal = 0;
  bool kill = false;
};

using ToServer = std::variant<Join, Offer, Result, OpenRound, Verdict, WorkerFailed, WorkersGone, Signalled>;

struct Refused {
  std::string reason;
};

struct Waiting {
  std::string summary;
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
};

struct RosterEntry {
  std::string host;
  std::string role;
  int workers = 1;
  bool hosts_server = false;
  std::optional<int> asked_rank;
  std::string payload;
};

// To the leader alone: every node, in rank order.
struct Lead {
  std::vector<RosterEntry> nodes;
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
  int attempt = 0;
  std::optional<Failure> after;
};

struct Stop {
  int attempt = 0;
  int signal = 0;
  bool kill = false;
  double seconds = 0;  // until the server has said what comes next
  std::string reason;
};

struct End {
  int status = 0;
  std::string reason;
  std::optional<Failure> failure;
  bool told_by_another = false;  // that shares this node's console
  bool left_out = false;         // and the job goes on
};

using ToAgent = std::variant<Refused, Waiting, Assigned, Lead, Task, Offers, Halt, Results, Checked, Start, Stop, End>;

}  // namespace gpulaunch::message
