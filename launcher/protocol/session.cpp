#include "launcher/protocol/session.hpp"

#include "launcher/base/status.hpp"
#include "launcher/protocol/wire.hpp"

namespace gpulaunch {

Session::Session(Loop& loop, std::string host, double join_seconds, OnMessage on_message, OnAction on_action)
    : membership_(std::move(host), join_seconds, Clock::now()),
      on_message_(std::move(on_message)),
      on_action_(std::move(on_action)),
      tick_(loop) {}

Async<> Session::run(ServerConnection connection, message::Join join) {
  const auto channel = channel_ = connection.channel;
  act(membership_.connect(std::move(join), connection.welcome.standalone, Clock::now()));
  while (true) {
    const auto body = co_await channel->read_frame();
    co_await throw_if_cancelled();
    if (channel != channel_) co_return;
    if (!body) break;
    receive(*body);
  }
  using Loss = Membership::Loss;
  act(membership_.disconnect(channel->was_closed_by_peer() ? Loss::closed : Loss::broken, Clock::now()));
}

void Session::receive(const std::string& body) {
  message::ToAgent incoming;
  try {
    incoming = wire::read_to_agent(body);
  } catch (const std::exception& error) {
    throw LaunchError(exit_status::job_broken, text("a message from {} arrived damaged: {}", channel_->peer_address(),
                                                    json_problem(error).substr(0, 200)));
  }
  const auto actions = membership_.receive(incoming, Clock::now());
  on_message_(incoming);
  act(actions);
}

void Session::send(message::ToServer outgoing) {
  membership_.note_sent();
  if (channel_) channel_->send_frame(wire::encode(std::move(outgoing)));
}

void Session::close() {
  if (channel_) channel_->close();
  tick_.cancel();
}

void Session::act(const NodeActions& actions) {
  for (const auto& action : actions) {
    if (const auto* outgoing = std::get_if<node_action::Send>(&action)) {
      send(outgoing->message);
    } else if (!std::holds_alternative<node_action::Redial>(action)) {
      on_action_(action);
    } else if (channel_) {
      std::exchange(channel_, nullptr)->reset();
    }
  }
  if (const auto due = membership_.next_tick(); due < tick_at_) {
    tick_.set(tick_at_ = due, [this] {
      tick_at_ = never;
      act(membership_.tick(Clock::now()));
    });
  }
}

}  // namespace gpulaunch
