// Each side opens with a greeting, whose form never changes, and after the handshake sends frames,
// sealed when there is a token. They are a message's JSON, and then each of its
// payloads after a NUL, so that the server relays those without reading them. A Ping has its ranks' summaries there.
// A payload that equals the one before it is not sent again.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "launcher/protocol/messages.hpp"

namespace gpulaunch::wire {

inline constexpr std::uint32_t version = 1;
inline constexpr std::string_view magic = "GPUL";
inline constexpr std::size_t greeting_size = 8;
inline constexpr std::size_t max_member_frame = 4U << 20U;
// The leader's frames describe every node.
inline constexpr std::size_t max_leader_frame = 512U << 20U;

std::string greeting();
// The peer's protocol version, or nothing when the bytes are not a greeting.
std::optional<std::uint32_t> greeted_version(std::string_view bytes);

std::string encode(const std::vector<message::JobView>& status);
std::string encode(const message::Terms& terms);
std::string encode(const message::Hello& hello);
std::string encode(const message::Welcome& welcome);
std::string encode(message::ToServer outgoing);
std::string encode(message::ToAgent outgoing);
// All take a frame's body, and throw when it is malformed.
std::vector<message::JobView> read_status(std::string_view body);
message::Terms read_terms(std::string_view body);
message::Hello read_hello(std::string_view body);
message::Welcome read_welcome(std::string_view body);
message::ToServer read_to_server(std::string_view body);
message::ToAgent read_to_agent(std::string_view body);

}  // namespace gpulaunch::wire
