#include "launcher/protocol/wire.hpp"

#include <algorithm>
#include <cstring>

#include "launcher/model/settings.hpp"
#include "launcher/net/frame.hpp"

namespace gpulaunch::message {

GPULAUNCH_JSON_ENUM(StorePlace, "served", "on_this_port", "elsewhere")
GPULAUNCH_JSON(Hello, run_id, member, dial, with_stacks)
GPULAUNCH_JSON(Welcome, run_id, standalone, release)
GPULAUNCH_JSON(Terms, run_id, command, min_nodes, max_nodes, max_restarts, join_seconds, last_call_seconds, server_host,
               server_rank, spares, all_were_started, lease_seconds, hang_seconds, release, takes_evidence,
               host_command, segment)
GPULAUNCH_JSON(History, instance, attempt, restarts)
GPULAUNCH_JSON(Assigned, node_rank, nodes, first_rank, world_size, first_role_rank, role_world_size, run_id,
               server_host, max_restarts, group_rank, groups, history, host_rank)
GPULAUNCH_JSON(Rejoin, history, last_rank, place, is_awaited, was_stopped, lease_holds, spent, host_command)
GPULAUNCH_JSON(Join, terms, host, role, workers, node_rank, rank_may_repeat, scheduler_index, console, hosts_server,
               shares_host, grace_seconds, decision_seconds, payload, rejoin, sent_at, command_digests, rank_doubt,
               wants_overview, bad_hosts, location, index_is_rank)
GPULAUNCH_SPARSE_JSON(Progress, attempt, idle_seconds, waiting_seconds, absent, stopped, futile_wait, still_seconds,
                      why_no_profiler)
GPULAUNCH_JSON(Ping, sent_at, progress)
GPULAUNCH_JSON(Offer, round, payload)
GPULAUNCH_JSON(Result, round, halt, payload)
GPULAUNCH_JSON(Group, nodes, payloads)
GPULAUNCH_JSON(OpenRound, groups, seconds, formation)
GPULAUNCH_JSON(Verdict, status, reason, run, exclude, store, payload, formation, earlier_checks_stand)
GPULAUNCH_JSON(WorkerFailed, attempt, failure)
GPULAUNCH_JSON(WorkersGone, attempt, ends)
GPULAUNCH_JSON(Signalled, signal, kill, planned)
GPULAUNCH_JSON(Evidence, attempt, ranks, nccl_status, is_asked_for)
GPULAUNCH_JSON(Surroundings, rank, gpu, readings)
GPULAUNCH_JSON(Seen, attempt, look, ranks, surroundings)
GPULAUNCH_JSON(Monitored, attempt, findings)
GPULAUNCH_JSON(Quit, reason)
GPULAUNCH_JSON(Refused, reason)
GPULAUNCH_JSON(Admitted, sent_at, lease_seconds, hang_seconds, may_rejoin, max_restarts, host_command)
GPULAUNCH_JSON(Pong, sent_at)
GPULAUNCH_JSON(Waiting, summary)
GPULAUNCH_JSON(Notice, words, is_warning, id, ranks, host, seconds, late_on)
GPULAUNCH_JSON(Spare, history)
GPULAUNCH_JSON(Regroup, history, after, reason, spent, speaks_for_job)
GPULAUNCH_JSON(RosterEntry, host, role, workers, hosts_server, asked_rank, payload, is_remembered, domain)
GPULAUNCH_JSON(Lead, nodes, formation, expendable, were_checked, is_restart, server_is_standalone, needs_its_port,
               after, segment)
GPULAUNCH_JSON(Task, round, index, group_size, payload)
GPULAUNCH_JSON(Offers, round, complete, first, previous, next)
GPULAUNCH_JSON(Halt, round)
GPULAUNCH_JSON(Results, groups)
GPULAUNCH_JSON(Checked, payload)
GPULAUNCH_JSON(Start, history, spent)
GPULAUNCH_JSON(CollectEvidence, attempt, seconds, with_collectives, with_nccl_status)
GPULAUNCH_JSON(Look, attempt, look, at_stacks)
GPULAUNCH_JSON(Overview, attempt, ranks)
GPULAUNCH_JSON(Stop, attempt, signal, kill, seconds, reason, planned)
GPULAUNCH_JSON(End, status, reason, failure, told_by_another, left_out, causes, spent_restarts, stop, spent,
               has_restarted, speaks_for_job)
GPULAUNCH_JSON(NodeView, host, state, node_rank, first_rank, workers, why_no_profiler)
GPULAUNCH_JSON(JobView, id, phase, attempt, restarts, nodes, last_failure, payload, ranks, observations, monitored,
               stacks)

}  // namespace gpulaunch::message

namespace gpulaunch::wire {
namespace {

// In the order of the variants' alternatives.
constexpr auto to_server_names = std::to_array<std::string_view>(
    {"join", "ping", "spare_ready", "offer", "result", "open_round", "verdict", "worker_failed", "workers_gone",
     "signalled", "evidence", "quit", "seen", "monitored"});
constexpr auto to_agent_names = std::to_array<std::string_view>(
    {"refused",          "admitted", "pong", "evicted", "waiting",  "notice",   "spare",   "regroup",
     "assigned",         "lead",     "task", "offers",  "halt",     "results",  "checked", "start",
     "collect_evidence", "stop",     "end",  "look",    "overview", "monitored"});
static_assert(to_server_names.size() == std::variant_size_v<message::ToServer>);
static_assert(to_agent_names.size() == std::variant_size_v<message::ToAgent>);

// Stands for a payload that equals the one before it, as most do among a large job's nodes. It is no JSON.
constexpr std::string_view same_again = "=";
// So that a small frame cannot stand for a huge message. Nor may it repeat more often than a job has nodes.
constexpr std::size_t longest_repeated = 4096;

// In the order in which they follow a message's JSON.
template <class Message, class Visit>
void visit_payloads(Message& content, Visit& visit) {
  if constexpr (std::is_same_v<Message, std::string>) {
    visit(content);
  } else if constexpr (std::ranges::range<Message>) {
    for (auto& part : content) visit_payloads(part, visit);
  } else if constexpr (requires { content.payload; }) {
    visit(content.payload);
  } else if constexpr (requires { content.payloads; }) {
    visit_payloads(content.payloads, visit);
  } else if constexpr (std::is_same_v<Message, message::OpenRound> || std::is_same_v<Message, message::Results>) {
    visit_payloads(content.groups, visit);
  } else if constexpr (std::is_same_v<Message, message::Lead>) {
    visit_payloads(content.nodes, visit);
  } else if constexpr (std::is_same_v<Message, message::Offers>) {
    for (auto* offer : {&content.first, &content.previous, &content.next}) visit(*offer);
  }
}

template <class Variant, class Names>
std::string encode_variant(Variant outgoing, const Names& names) {
  std::string payloads;
  std::string previous;
  const auto detach = [&](std::string& payload) {
    const bool repeats = payload == previous && !payload.empty() && payload.size() <= longest_repeated;
    payloads.append(1, '\0').append(repeats ? same_again : payload);
    previous = std::exchange(payload, {});
  };
  std::visit([&](auto& content) { visit_payloads(content, detach); }, outgoing);
  Json json = std::visit(
      []<class Message>(const Message& alternative) {
        if constexpr (std::is_empty_v<Message>) {
          return Json::object();
        } else {
          return Json(alternative);
        }
      },
      outgoing);
  json["type"] = names.at(outgoing.index());
  return dump_json(json) + payloads;
}

template <class Variant, std::size_t Index = 0, class Names>
Variant decode(const Json& json, const Names& names) {
  if constexpr (Index == std::variant_size_v<Variant>) {
    throw std::runtime_error("unknown message type");
  } else {
    if (json.at("type").get_ref<const std::string&>() != names[Index]) return decode<Variant, Index + 1>(json, names);
    using Message = std::variant_alternative_t<Index, Variant>;
    if constexpr (std::is_empty_v<Message>) {
      return Message();
    } else {
      return json.get<Message>();
    }
  }
}

// In a round, every node says the same but for its payload.
template <class Variant, class Names>
Variant decode_remembering(std::string_view head, const Names& names) {
  if (head.empty() || head.size() > longest_repeated) return decode<Variant>(parse_json(head), names);
  thread_local std::pair<std::string, Variant> last;
  if (head != last.first) last = {std::string(head), decode<Variant>(parse_json(head), names)};
  return last.second;
}

template <class Variant, class Names>
Variant read_variant(std::string_view body, const Names& names) {
  const auto next_part = [&] {
    const auto part = body.substr(0, body.find('\0'));
    body.remove_prefix(std::min(part.size() + 1, body.size()));
    return part;
  };
  auto incoming = decode_remembering<Variant>(next_part(), names);
  std::string_view previous;
  int repeats = 0;
  const auto attach = [&](std::string& payload) {
    const auto part = next_part();
    if (part == same_again && ++repeats > max_nodes_in_job) throw std::runtime_error("too many payloads");
    payload = previous = part == same_again ? previous.substr(0, longest_repeated) : part;
  };
  std::visit([&](auto& content) { visit_payloads(content, attach); }, incoming);
  return incoming;
}

std::vector<RankSummary> read_summaries(std::string_view bytes) {
  std::vector<RankSummary> ranks(bytes.size() / sizeof(RankSummary));
  if (!ranks.empty()) std::memcpy(ranks.data(), bytes.data(), ranks.size() * sizeof(RankSummary));
  const auto is_sound = [](const RankSummary& rank) {
    return rank.step_groups <= rank.groups.size() && rank.doing <= Doing::failed &&
           rank.source <= WatchSource::nccl_profiler;
  };
  if (bytes.size() % sizeof(RankSummary) != 0 || !std::ranges::all_of(ranks, is_sound))
    throw std::runtime_error("damaged summaries");
  return ranks;
}

}  // namespace

std::string greeting() { return std::string(magic) + frame::header(version); }

std::optional<std::uint32_t> greeted_version(std::string_view bytes) {
  if (bytes.size() != greeting_size || !bytes.starts_with(magic)) return std::nullopt;
  return frame::read_length(bytes.substr(magic.size()));
}

std::string encode(const std::vector<message::JobView>& status) { return dump_json(status); }
std::string encode(const message::Terms& terms) { return dump_json(terms); }
std::string encode(const message::Hello& hello) { return dump_json(hello); }
std::string encode(const message::Welcome& welcome) { return dump_json(welcome); }
std::string encode(message::ToServer outgoing) {
  auto* ping = std::get_if<message::Ping>(&outgoing);
  const auto ranks = ping != nullptr ? std::move(ping->progress.ranks) : std::vector<RankSummary>();
  auto body = encode_variant(std::move(outgoing), to_server_names);
  if (!ranks.empty())
    body.append(1, '\0').append(reinterpret_cast<const char*>(ranks.data()), ranks.size() * sizeof(RankSummary));
  return body;
}
std::string encode(message::ToAgent outgoing) { return encode_variant(std::move(outgoing), to_agent_names); }

std::vector<message::JobView> read_status(std::string_view body) {
  return parse_json(body).get<std::vector<message::JobView>>();
}
message::Terms read_terms(std::string_view body) { return parse_json(body).get<message::Terms>(); }
message::Hello read_hello(std::string_view body) { return parse_json(body).get<message::Hello>(); }
message::Welcome read_welcome(std::string_view body) { return parse_json(body).get<message::Welcome>(); }

message::ToServer read_to_server(std::string_view body) {
  auto incoming = read_variant<message::ToServer>(body, to_server_names);
  if (auto* ping = std::get_if<message::Ping>(&incoming); ping != nullptr && body.find('\0') != std::string_view::npos)
    ping->progress.ranks = read_summaries(body.substr(body.find('\0') + 1));
  return incoming;
}

message::ToAgent read_to_agent(std::string_view body) { return read_variant<message::ToAgent>(body, to_agent_names); }

}  // namespace gpulaunch::wire
