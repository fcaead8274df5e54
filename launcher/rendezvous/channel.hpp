#pragma once

#include <memory>
#include <optional>
#include <string>

#include "launcher/base/async.hpp"

namespace gpulaunch {

// A connection that carries the rendezvous protocol's greeting and frames.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  Channel(Loop& loop, Tcp::socket socket);

  // Never waits: the bytes are queued, and dropped if the connection is gone.
  void send(std::string_view bytes);
  // Both give nothing once the connection has closed.
  Async<std::optional<std::string>> read_exactly(std::size_t size);
  // Also gives nothing for a frame longer than limit(), which is asked when the frame's length arrives.
  Async<std::optional<std::string>> read_frame(std::function<std::size_t()> limit);

  // Until all that is queued has gone to the kernel.
  Async<> flush(Instant deadline);
  void close();
  void close_at(Instant deadline);
  void stay_open() { alarm_.cancel(); }

  [[nodiscard]] const std::string& local_address() const { return local_address_; }
  [[nodiscard]] const std::string& peer_address() const { return peer_address_; }

 private:
  static Async<> write_queued(std::shared_ptr<Channel> self);

  Loop& loop_;
  Tcp::socket socket_;
  Alarm alarm_;
  Condition changed_;
  std::string local_address_;
  std::string peer_address_;
  std::string queued_;
  bool idle_ = true;
};

// Numeric, with an IPv4 peer of a dual-stack socket in its IPv4 form.
std::string address_text(const Tcp::endpoint& endpoint);

}  // namespace gpulaunch
