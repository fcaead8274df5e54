#include "launcher/rendezvous/wire.hpp"

#include <arpa/inet.h>

#include <cstring>

namespace gpulaunch::message {

GPULAUNCH_JSON_ENUM(StorePlace, "served", "on_this_port", "elsewhere")
GPULAUNCH_JSON(Hello, run_id)
GPULAUNCH_JSON(Welcome, run_id)
GPULAUNCH_JSON(Terms, run_id, command, min_nodes, max_nodes, max_restarts, join_seconds, last_call_seconds, server_host,
               server_rank)
GPULAUNCH_JSON(Join, terms, host, role, workers, node_rank, rank_may_repeat, scheduler_index, console, hosts_server,
               shares_host, grace_seconds, decision_seconds, payload)
GPULAUNCH_JSON(Offer, round, payload)
GPULAUNCH_JSON(Result, round, halt, payload)
GPULAUNCH_JSON(Group, nodes, payloads)
GPULAUNCH_JSON(OpenRound, groups, seconds)
GPULAUNCH_JSON(Verdict, status, reason, run, exclude, store, payload)
GPULAUNCH_JSON(WorkerFailed, attempt, failure)
GPULAUNCH_JSON(WorkersGone, attempt)
GPULAUNCH_JSON(Signalled, signal, kill)
GPULAUNCH_JSON(Refused, reason)
GPULAUNCH_JSON(Waiting, summary)
GPULAUNCH_JSON(Assigned, node_rank, nodes, first_rank, world_size, first_role_rank, role_world_size, run_id,
               server_host, max_restarts, group_rank, groups)
GPULAUNCH_JSON(RosterEntry, host, role, workers, hosts_server, asked_rank, payload)
GPULAUNCH_JSON(Lead, nodes)
GPULAUNCH_JSON(Task, round, index, group_size, payload)
GPULAUNCH_JSON(Offers, round, complete, first, previous, next)
GPULAUNCH_JSON(Halt, round)
GPULAUNCH_JSON(Results, groups)
GPULAUNCH_JSON(Checked, payload)
GPULAUNCH_JSON(Start, attempt, after)
GPULAUNCH_JSON(Stop, attempt, signal, kill, seconds, reason)
GPULAUNCH_JSON(End, status, reason, failure, told_by_another, left_out)

}  // namespace gpulaunch::message

namespace gpulaunch::wire {
namespace {

// In the order of the variants' alternatives.
constexpr auto to_server_names = std::to_array<std::string_view>(
    {"join", "offer", "result", "open_round", "verdict", "worker_failed", "workers_gone", "signalled"});
constexpr auto to_agent_names = std::to_array<std::string_view>(
    {"refused", "waiting", "assigned", "lead", "task", "offers", "halt", "results", "checked", "start", "stop", "end"});
static_assert(to_server_names.size() == std::variant_size_v<message::ToServer>);
static_assert(to_agent_names.size() == std::variant_size_v<message::ToAgent>);

template <class Variant, class Names>
std::string encode_variant(const Variant& outgoing, const Names& names) {
  Json json = std::visit([](const auto& alternative) { return Json(alternative); }, outgoing);
  json["type"] = names.at(outgoing.index());
  return dump_json(json);
}

template <class Variant, std::size_t Index = 0, class Names>
Variant decode(const Json& json, const Names& names) {
  if constexpr (Index == std::variant_size_v<Variant>) {
    throw std::runtime_error("unknown message type");
  } else {
    if (json.at("type").get_ref<const std::string&>() != names[Index]) return decode<Variant, Index + 1>(json, names);
    return json.get<std::variant_alternative_t<Index, Variant>>();
  }
}

}  // namespace

std::string header(std::size_t length) {
  const std::uint32_t swapped = htonl(length);
  return {reinterpret_cast<const char*>(&swapped), sizeof swapped};
}

std::string greeting() { return std::string(magic) + header(version); }

std::optional<std::uint32_t> greeted_version(std::string_view bytes) {
  if (bytes.size() != greeting_size || !bytes.starts_with(magic)) return std::nullopt;
  return read_length(bytes.substr(magic.size()));
}

std::uint32_t read_length(std::string_view header) {
  std::uint32_t swapped = 0;
  std::memcpy(&swapped, header.data(), std::min(header.size(), sizeof swapped));
  return ntohl(swapped);
}

std::string encode(const message::Hello& hello) { return dump_json(hello); }
std::string encode(const message::Welcome& welcome) { return dump_json(welcome); }
std::string encode(const message::ToServer& outgoing) { return encode_variant(outgoing, to_server_names); }
std::string encode(const message::ToAgent& outgoing) { return encode_variant(outgoing, to_agent_names); }

message::Hello read_hello(std::string_view body) { return parse_json(body).get<message::Hello>(); }
message::Welcome read_welcome(std::string_view body) { return parse_json(body).get<message::Welcome>(); }

message::ToServer read_to_server(std::string_view body) {
  return decode<message::ToServer>(parse_json(body), to_server_names);
}

message::ToAgent read_to_agent(std::string_view body) {
  return decode<message::ToAgent>(parse_json(body), to_agent_names);
}

}  // namespace gpulaunch::wire
