// What an agent and its keeper say to each other.
#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <optional>
#include "launcher/base/async.hpp"
#include "launcher/base/fd.hpp"
#include "launcher/process/spawn.hpp"

namespace gpulaunch {

// The keeper sends single bytes: a signal's number, or one of these.
inline constexpr char sibling_agent_ended = 0;
inline constexpr char keeper_ping = 127;

// An agent sends a kind, a length and that many bytes.
struct AgentMessage {
  enum class Kind : char { lease = 'L', server_pid = 'S', job_ended = 'E', pong = 'P', exec = 'X' };
  Kind kind = Kind::pong;
  std::string content;
};
// Takes the first message off the bytes, once it is whole.
std::optional<AgentMessage> take_agent_message(std::string& bytes);

// The agent's end.
class KeeperLink {
 public:
  KeeperLink(Loop& loop, Fd socket) : socket_(loop, socket.release()) {}

  // The next byte that is no ping. Nothing when the keeper has gone.
  Async<std::optional<char>> receive();

  // The keeper holds the workers to it, in case the agent cannot.
  void renew_lease(Instant end);
  // That process is no worker, so the lease does not apply to it.
  void name_server(pid_t pid);
  // The keeper then kills those of its agents that do not answer.
  void job_ended();
  // The keeper replaces itself with the command once the agent has exited.
  void ask_to_exec(const Command& command);

 private:
  void send(AgentMessage::Kind kind, const std::string& content = "");

  asio::posix::stream_descriptor socket_;
};

}  // namespace gpulaunch
