#include "launcher/protocol/handshake.hpp"

#include "launcher/base/log.hpp"
#include "launcher/base/text.hpp"
#include "launcher/protocol/wire.hpp"

namespace gpulaunch {
namespace {

constexpr auto refusal_time = 2s;
constexpr const char* token_cure = "Give every node the same --token-file or GPULAUNCH_TOKEN";

std::string opening(const std::string& token) { return (token.empty() ? '\0' : '\1') + random_bytes(nonce_size); }

template <class Message>
std::optional<Message> decoded(const std::optional<std::string>& body, Message (*read)(std::string_view)) {
  try {
    return body ? std::optional(read(*body)) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

Async<> refuse_client(Channel& channel, std::string why) {
  // Few enough that strangers cannot fill the log.
  static int warnings_left = 20;
  if (warnings_left > 0) {
    --warnings_left;
    log::warn(text("refused a node at {}: {}", channel.peer_address(), why));
  }
  // Closing with its bytes unread would reset the connection, and our answer could be lost.
  channel.close_at(Clock::now() + refusal_time);
  co_await channel.read_exactly(frame::opening_limit);
}

struct Handshake {
  std::optional<message::Welcome> welcome;
  std::string problem;
  bool refused = false;
};

Async<Handshake> greet_server(Channel& channel, std::string token, message::Hello hello) {
  Handshake handshake;
  handshake.problem = "something that is not gpulaunch listens there";
  const auto ours = opening(token);
  channel.send(wire::greeting() + ours);
  const auto greeting = co_await channel.read_exactly(wire::greeting_size);
  const auto version = wire::greeted_version(greeting.value_or(""));
  if (!version) co_return handshake;
  if (*version != wire::version) {
    handshake.refused = true;
    handshake.problem =
        text("it speaks protocol version {} and this gpulaunch speaks {}. Run the same release on every node", *version,
             wire::version);
    co_return handshake;
  }
  handshake.problem = "it did not finish its greeting";
  const auto theirs = co_await channel.read_exactly(ours.size());
  if (!theirs) co_return handshake;
  if (theirs->front() != ours.front()) {
    handshake.refused = true;
    handshake.problem =
        text("{}. {}", token.empty() ? "it needs a token" : "it has no token, and this node has one", token_cure);
    co_return handshake;
  }
  if (!token.empty()) channel.seal(Seal(token, ours + *theirs, Seal::Side::client));
  channel.send_frame(wire::encode(hello));
  const auto body = co_await channel.read_frame();
  handshake.welcome = decoded(body, wire::read_welcome);
  handshake.refused = channel.saw_forgery();
  if (handshake.refused) handshake.problem = text("its token is not this node's. {}", token_cure);
  co_return handshake;
}

}  // namespace

Async<ServerConnection> dial_server(Loop& loop, Strings addresses, int port, Credentials credentials,
                                    Duration greeting_time) {
  ServerConnection connection;
  static_cast<Connection&>(connection) = co_await connect_to(loop, std::move(addresses), port);
  if (!connection.channel) co_return connection;
  connection.channel->close_at(Clock::now() + greeting_time);
  const auto handshake = co_await greet_server(*connection.channel, credentials.token, credentials.hello);
  co_await throw_if_cancelled();
  connection.channel->stay_open();
  connection.channel->limit_frames(wire::max_leader_frame);
  if (!handshake.welcome) connection.channel.reset();
  connection.welcome = handshake.welcome.value_or(message::Welcome());
  connection.problem = handshake.problem;
  connection.refused = handshake.refused;
  co_return connection;
}

Async<std::optional<message::Hello>> greet_client(Channel& channel, std::string token) {
  const auto greeting = co_await channel.read_exactly(wire::greeting_size);
  const auto version = wire::greeted_version(greeting.value_or(""));
  if (!version) co_return std::nullopt;
  const auto ours = opening(token);
  channel.send(wire::greeting() + ours);
  if (*version != wire::version) {
    co_await refuse_client(channel,
                           text("it speaks protocol {} and this gpulaunch speaks {}", *version, wire::version));
    co_return std::nullopt;
  }
  const auto theirs = co_await channel.read_exactly(ours.size());
  if (!theirs) co_return std::nullopt;
  if (theirs->front() != ours.front()) {
    co_await refuse_client(channel, token.empty() ? "it has a token, and this job has none" : "it has no token");
    co_return std::nullopt;
  }
  if (!token.empty()) channel.seal(Seal(token, *theirs + ours, Seal::Side::server));
  const auto body = co_await channel.read_frame();
  if (channel.saw_forgery()) {
    // An empty frame, which nobody can open. One that was sealed would help to guess the token.
    channel.send(frame::header(0));
    co_await refuse_client(channel, "its token is wrong");
  }
  co_return decoded(body, wire::read_hello);
}

}  // namespace gpulaunch
