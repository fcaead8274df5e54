#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "launcher/base/address.hpp"
#include "launcher/base/async.hpp"
#include "launcher/store/store.hpp"

namespace gpulaunch {

// Serves a Store to PyTorch's TCPStore clients.
class StoreService {
 public:
  // With subnets, only they and this host may connect.
  StoreService(Loop& loop, std::vector<Subnet> allowed);

  // Opens an empty store and cuts the clients of the last one. Until the first call, clients are turned away.
  void reset();
  // The client is dropped unless it has identified itself by the deadline.
  void serve(Tcp::socket socket, Instant handshake_deadline);
  [[nodiscard]] bool was_used() const { return used_; }
  [[nodiscard]] std::vector<AwaitedKey> awaited_keys() const {
    return store_ ? store_->awaited_keys() : std::vector<AwaitedKey>();
  }

 private:
  struct Client;

  bool admits(const Tcp::socket& socket);
  void await_clients();
  void attend(store::ClientId id);
  bool receive(Client& client);
  bool apply_buffered(Client& client);
  void queue_reply(store::ClientId id, std::string_view bytes);
  void send_replies();
  void send(Client& client);

  Loop& loop_;
  std::vector<Subnet> allowed_;
  std::unique_ptr<store::Store> store_;
  // An epoll of our own. Asio would try each socket once more than it has data, and calls are most of the cost.
  asio::posix::stream_descriptor poller_;
  std::unordered_map<store::ClientId, std::shared_ptr<Client>> clients_;
  std::vector<Client*> with_replies_;
  std::vector<char> chunk_;
  store::ClientId last_id_ = 0;
  bool used_ = false;
  bool warned_of_stranger_ = false;
};

}  // namespace gpulaunch
