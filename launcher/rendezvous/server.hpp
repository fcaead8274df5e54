#pragma once

#include <map>
#include <memory>
#include <set>

#include "launcher/base/async.hpp"
#include "launcher/base/fd.hpp"
#include "launcher/rendezvous/channel.hpp"
#include "launcher/rendezvous/job.hpp"
#include "launcher/store/service.hpp"

namespace gpulaunch {

// Carries a Job's messages over TCP, and serves the workers' store on the same port.
class Server {
 public:
  Server(Loop& loop, Fd listener, const message::Terms& terms, std::string token, std::vector<Subnet> store_clients);

  [[nodiscard]] int port() const { return port_; }
  [[nodiscard]] bool store_was_used() const { return store_.was_used(); }
  // Until the job has ended, or has no members left.
  Async<> wait_for_end();
  // Until every agent has hung up, and so has read all that it was sent.
  Async<> wait_for_agents_to_leave(Instant deadline);

 private:
  void listen(Fd listener);
  void stop_listening();
  Async<> accept(std::shared_ptr<Tcp::acceptor> acceptor);
  Async<> route(Tcp::socket socket);
  Async<> serve_agent(std::shared_ptr<Channel> channel, Instant handshake_deadline);
  void perform(const Actions& actions);
  void perform(const action::Send& send);
  void perform(action::CloseDoors);
  void perform(action::ResetStore);
  void perform(action::ReleasePort);

  Loop& loop_;
  std::string token_;
  std::string run_id_;
  Job job_;
  StoreService store_;
  Alarm alarm_;
  Instant alarm_at_ = never;
  Condition changed_;
  int port_;
  bool listens_everywhere_;
  std::vector<std::shared_ptr<Tcp::acceptor>> acceptors_;
  std::map<MemberId, std::shared_ptr<Channel>> channels_;
  MemberId last_id_ = 0;
};

}  // namespace gpulaunch
