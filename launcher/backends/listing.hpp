// How nodes find the job's server through a backend. The first to list its address there hosts it.
//
// A server that was killed stays listed. A node that cannot reach it marks the entry as doubted, and a living host
// takes the mark off. Where it stays, the node takes the entry over. So no clocks are compared, and a job that runs
// only reads.
#pragma once

#include "launcher/backends/backend.hpp"
#include "launcher/base/fd.hpp"

namespace gpulaunch {

struct ListedServer {
  std::string id;  // random
  std::string host;
  std::string network_id;
  Strings addresses;
  int port = 0;
  bool is_doubted = false;
  int answers = 0;  // tells one doubt from the next
};
GPULAUNCH_JSON(ListedServer, id, host, network_id, addresses, port, is_doubted, answers)

// Where a deadline is given, a backend's refusal is a LaunchError.
class Listing {
 public:
  struct Found {
    std::string host;
    Strings addresses;
    int port = 0;  // 0 when no server was found
    Fd listener;   // set when the server is ours to start
    std::string problem;
  };

  Listing(Loop& loop, Reaper& reaper, const BackendSettings& settings, const std::string& run_id,
          const Environment& env, std::string local_addr = "");

  [[nodiscard]] std::string name() const { return backend_->name(); }
  // One try. A node that comes to host the server answers doubts from then on. If it is replaced all the same, a
  // LaunchError leaves Loop::run.
  Async<Found> find_or_host(Instant deadline);
  // The server that was found does not answer.
  Async<> doubt(bool nobody_listens, Instant deadline);
  // Finds only a server that the same host has started since.
  Async<Found> find_successor();
  // Only looks.
  Async<Found> find();
  Async<> withdraw();

 private:
  Async<> read(Instant deadline);
  Async<> write(std::optional<ListedServer> server, Instant deadline);
  Async<> read_or_claim(Instant deadline);
  Async<Found> locate(ListedServer server, Instant deadline);
  // Empty, or what went wrong.
  [[nodiscard]] Async<std::string> attempt(Async<> work, bool refusal_is_fatal) const;
  Async<> answer_doubts();
  Async<> answer_doubt();
  Async<> remove_own_entry();
  [[nodiscard]] ListedServer describe_own_server() const;

  Loop& loop_;
  std::unique_ptr<Backend> backend_;
  std::string local_addr_;
  std::string network_id_;
  Scope answering_;
  std::string value_;  // as last read
  std::optional<ListedServer> listed_;
  Instant unchanged_since_ = never;
  std::string dead_server_;
  std::string followed_host_;
  Fd listener_;  // until it is known whether our claim holds
  std::optional<ListedServer> own_;
  bool is_host_ = false;
};

}  // namespace gpulaunch
