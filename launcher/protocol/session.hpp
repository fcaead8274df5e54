#pragma once

#include "launcher/protocol/handshake.hpp"
#include "launcher/protocol/membership.hpp"

namespace gpulaunch {

// Does a Membership's I/O: its connection and its clock. The other actions, and every message, go to the owner.
class Session {
 public:
  using OnMessage = std::function<void(message::ToAgent&)>;
  using OnAction = std::function<void(const NodeAction&)>;

  Session(Loop& loop, std::string host, double join_seconds, OnMessage on_message, OnAction on_action);

  // Joins the job, and returns when the connection is over. Throws LaunchError for a damaged message.
  Async<> run(ServerConnection connection, message::Join join);
  void send(message::ToServer outgoing);
  // Tells the server that no worker is left here.
  void close();

  void nobody_listens() { act(membership_.disconnect(Membership::Loss::nobody_listens, Clock::now())); }
  void worker_failed(Failure failure) { act(membership_.worker_failed(std::move(failure), Clock::now())); }
  void workers_gone(std::vector<StopEnd> ends = {}) { act(membership_.workers_gone(std::move(ends), Clock::now())); }
  void report(message::Progress progress) { membership_.report(std::move(progress)); }
  void signal(const message::Signalled& cause) { act(membership_.signal(cause, Clock::now())); }
  void quit(message::End ending) { act(membership_.quit(std::move(ending), Clock::now())); }
  [[nodiscard]] const Membership& membership() const { return membership_; }

 private:
  void receive(const std::string& body);
  void act(const NodeActions& actions);

  Membership membership_;
  OnMessage on_message_;
  OnAction on_action_;
  std::shared_ptr<Channel> channel_;
  Alarm tick_;
  Instant tick_at_ = never;
};

}  // namespace gpulaunch
