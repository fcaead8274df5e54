#pragma once

#include <list>
#include <map>
#include <memory>
#include <unordered_map>

#include "launcher/net/channel.hpp"
#include "launcher/net/listener.hpp"
#include "launcher/server/job.hpp"
#include "launcher/store/service.hpp"

namespace gpulaunch {

// Carries Jobs' messages over TCP. Inside a node it has that node's job, and serves its workers' store on the same
// port. Standalone, it makes a job for each run id that comes.
class Server {
 public:
  Server(Loop& loop, Fd listener, const std::optional<message::Terms>& own_job, std::string token,
         std::vector<Subnet> store_clients);

  // For a server without a job: the first that comes becomes its own, and it takes no other.
  void await_own_job(bool serves_store) { awaited_job_serves_store_ = serves_store; }
  // The status of that job, once it has ended.
  Async<int> job_status();

  [[nodiscard]] int port() const { return port_; }
  [[nodiscard]] bool store_was_used() const { return store_.was_used(); }
  // An empty id means all.
  [[nodiscard]] std::vector<message::JobView> view(const std::string& run_id) const;
  // Until its own job has ended, or has no members left.
  Async<> wait_for_end();
  // Until every agent has hung up, and so has read all that it was sent.
  Async<> wait_for_agents_to_leave(Instant deadline);

 private:
  struct Link {
    std::shared_ptr<Channel> channel;
    int dial = 0;
  };
  struct Hosted {
    Hosted(Loop& loop, const message::Terms& terms);
    Job job;
    Alarm alarm;
    Instant alarm_at = never;
    bool is_retired = false;
    std::unordered_map<MemberId, Link> links;
  };

  void listen(Fd listener);
  Async<> route(Tcp::socket socket);
  Async<> serve_agent(std::shared_ptr<Channel> channel, Instant handshake_deadline);
  Async<> serve_member(std::shared_ptr<Channel> channel, message::Hello hello);
  Async<> serve_status(std::shared_ptr<Channel> channel, message::Hello hello);
  std::shared_ptr<Hosted> job_for(const message::Join& join, Channel& channel);
  void perform(Hosted& hosted, Actions actions);
  static void deliver(Hosted& hosted, Actions actions);
  void restrict_to_loopback(const Hosted& hosted);
  void retire(Hosted& hosted);

  Loop& loop_;
  std::string token_;
  std::shared_ptr<Hosted> own_;
  std::optional<bool> awaited_job_serves_store_;
  std::map<std::string, std::shared_ptr<Hosted>> jobs_;
  StoreService store_;
  Condition changed_;
  int port_;
  bool listens_everywhere_;
  std::list<Listener> listeners_;
};

}  // namespace gpulaunch
