// Feeds any bytes to each parser that we wrote. A refusal is fine; a crash, a hang or a broken promise is not.
#pragma once

#include <functional>
#include <map>

#include <unordered_map>
#include "launcher/base/status.hpp"
#include "launcher/placement/host_list.hpp"
#include "launcher/protocol/membership.hpp"
#include "launcher/protocol/wire.hpp"
#include "launcher/server/job.hpp"
#include "launcher/store/store.hpp"
#include "plugins/libs/elf.hpp"
#include "plugins/libs/fatbin.hpp"

namespace gpulaunch::fuzz {

inline void promise(bool kept) {
  if (!kept) std::abort();
}

template <class Message>
std::optional<Message> decoded(Message (*read)(std::string_view), std::string_view body) {
  try {
    return read(body);
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

struct DecodedLine {
  std::optional<message::ToServer> to_server;
  std::optional<message::ToAgent> to_agent;
};

// A mutation leaves most lines of an input as they were, and decoding them again would be nearly all of the time.
inline const DecodedLine& decode_line(const std::string& line) {
  static std::unordered_map<std::string, DecodedLine> known;
  if (known.size() > 20000) known.clear();
  const auto [entry, is_new] = known.try_emplace(line);
  const auto body = std::string_view(line).substr(1);
  // Bad syntax is the JSON library's to refuse, and its exception is slow.
  if (!is_new || !Json::accept(body.substr(0, body.find('\0')))) return entry->second;
  if (line.front() == 'h') {
    decoded(wire::read_hello, body);
  } else if (line.front() == 's') {
    entry->second.to_agent = decoded(wire::read_to_agent, body);
  } else {
    entry->second.to_server = decoded(wire::read_to_server, body);
  }
  return entry->second;
}

// Each line is a sender and a frame's body, for a real job and a real member. The sender is a node's digit, s for the
// server, or h for a handshake.
inline void rendezvous(std::string_view bytes) {
  Instant now;
  Job job({.run_id = "j",
           .command = "run",
           .min_nodes = 1,
           .max_nodes = 2,
           .max_restarts = 2,
           .join_seconds = 9,
           .lease_seconds = 2,
           .hang_seconds = 1},
          1, now);
  Membership member("h", 9, now);
  member.connect({}, true, now);
  for (const auto& line : split(bytes, '\n')) {
    job.tick(now += 250ms);
    if (line.empty()) continue;
    const MemberId from = 1 + line.front() % 4U;
    if (line.size() == 1) job.disconnect(from, from % 2 == 0 ? Disconnect::closed : Disconnect::broken, now);
    const auto& [to_server, to_agent] = decode_line(line);
    if (to_server) job.receive(from, *to_server, now);
    if (to_agent) member.receive(*to_agent, now);
  }
  promise(job.view().nodes.size() <= 4);
}

inline void store(std::string_view bytes) {
  store::Store held([](store::ClientId /*client*/, std::string_view /*reply*/) {}, 1U << 20U);
  for (store::ClientId turn = 0; !bytes.empty(); ++turn) {
    const auto parsed = store::parse_request(bytes);
    promise(parsed.state != store::Parsed::State::incomplete || parsed.size > bytes.size());
    if (parsed.state != store::Parsed::State::complete) return;
    promise(parsed.size > 0 && parsed.size <= bytes.size());
    if (held.apply(turn % 3, parsed.request)) held.forget(turn % 3);
    bytes.remove_prefix(parsed.size);
  }
}

inline void hosts(std::string_view bytes) {
  try {
    const auto listed = parse_host_file(bytes, "f");
    promise(!listed.empty() && listed.size() <= max_listed_hosts);
    for (const auto& host : listed)
      promise(!host.name.empty() && host.name.front() != '-' && !contains(host.name, " "));
  } catch (const UsageError& error) {
    promise(std::string_view(error.what()).starts_with("f:"));
  }
}

inline void elf(std::string_view bytes) {
  const auto file = libraries::ElfFile::from_bytes(bytes);
  for (const auto symbol : file.defined_symbols()) promise(symbol.size() < bytes.size());
  promise(file.required_symbols().size() + file.needed_versions().size() + file.section(".rodata").size() <=
          3 * bytes.size());
  std::ignore = file.defines("malloc");
  std::ignore = file.offers_version("V");
  promise(libraries::read_containers(bytes).size() + libraries::read_containers(file.section(".nv_fatbin")).size() <=
          bytes.size());
}

inline auto target_named(const std::string& name) {
  const std::map<std::string, void (*)(std::string_view)> targets{
      {"rendezvous", rendezvous}, {"store", store}, {"hosts", hosts}, {"elf", elf}};
  return targets.at(name);
}

}  // namespace gpulaunch::fuzz
