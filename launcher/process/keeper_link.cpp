#include "launcher/process/keeper_link.hpp"

#include <sys/socket.h>
#include <boost/asio/read.hpp>

namespace gpulaunch {
namespace {

constexpr std::size_t length_digits = 9;

std::string encode_agent_message(AgentMessage::Kind kind, const std::string& content) {
  return text("{}{:0{}}", static_cast<char>(kind), content.size(), length_digits) + content;
}

}  // namespace

std::optional<AgentMessage> take_agent_message(std::string& bytes) {
  constexpr auto header_size = 1 + length_digits;
  if (bytes.size() < header_size) return std::nullopt;
  const std::size_t length = parse_integer(bytes.substr(1, length_digits)).value_or(0);
  if (bytes.size() < header_size + length) return std::nullopt;
  AgentMessage message{static_cast<AgentMessage::Kind>(bytes.front()), bytes.substr(header_size, length)};
  bytes.erase(0, header_size + length);
  return message;
}

Async<std::optional<char>> KeeperLink::receive() {
  while (true) {
    char byte = 0;
    ErrorCode error;
    co_await asio::async_read(socket_, asio::buffer(&byte, 1), into(error));
    if (error) co_return std::nullopt;
    if (byte != keeper_ping) co_return byte;
    send(AgentMessage::Kind::pong);
  }
}

void KeeperLink::renew_lease(Instant end) {
  send(AgentMessage::Kind::lease, std::to_string(end.time_since_epoch().count()));
}

void KeeperLink::name_server(pid_t pid) { send(AgentMessage::Kind::server_pid, std::to_string(pid)); }

void KeeperLink::job_ended() { send(AgentMessage::Kind::job_ended); }

void KeeperLink::ask_to_exec(const Command& command) {
  write_all(socket_.native_handle(), encode_agent_message(AgentMessage::Kind::exec, encode_command(command)));
}

// A short message goes whole or not at all, and a suspended keeper must not hold the agent up.
void KeeperLink::send(AgentMessage::Kind kind, const std::string& content) {
  const auto bytes = encode_agent_message(kind, content);
  ::send(socket_.native_handle(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace gpulaunch
