#pragma once

#include <memory>
#include <optional>
#include <string>

#include "launcher/base/async.hpp"
#include "launcher/net/frame.hpp"
#include "launcher/net/seal.hpp"

namespace gpulaunch {

// A TCP connection that carries bytes, and then frames.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  Channel(Loop& loop, Tcp::socket socket);

  // Never waits: the bytes are queued, and dropped if the connection is gone.
  void send(std::string_view bytes);
  void send_frame(std::string_view body);
  // send_frame in two halves. While the loop waits for it, another thread may call the first.
  void write_frame(std::string_view body);
  void go_on_writing();
  // Both give nothing once the connection has closed.
  Async<std::optional<std::string>> read_exactly(std::size_t size);
  // Also gives nothing for a frame that is forged, or over the limit in force when its length arrives.
  Async<std::optional<std::string>> read_frame();
  // What has come by the time that the connection closes, or that it is over the limit.
  Async<std::string> read_to_end(std::size_t limit);
  void limit_frames(std::size_t bytes) { frame_limit_ = bytes; }
  // Every frame from now on.
  void seal(const Seal& seal) { seal_ = seal; }
  [[nodiscard]] bool saw_forgery() const { return saw_forgery_; }

  // Until all that is queued has gone to the kernel.
  Async<> flush(Instant deadline);
  void close();
  // So that the other end sees an error, and does not take it for an orderly close.
  void reset();
  [[nodiscard]] bool was_closed_by_peer() const { return saw_end_; }
  void close_at(Instant deadline);
  void stay_open() { alarm_.cancel(); }

  [[nodiscard]] const std::string& local_address() const { return local_address_; }
  [[nodiscard]] const std::string& peer_address() const { return peer_address_; }

 private:
  static Async<> write_queued(std::shared_ptr<Channel> self);
  void write(std::string_view bytes);
  Async<bool> read_more(std::size_t wanted);
  std::string take(std::size_t size);
  void note_write(const ErrorCode& error);

  Loop& loop_;
  Tcp::socket socket_;
  Alarm alarm_;
  Condition changed_;
  std::string local_address_;
  std::string peer_address_;
  std::string queued_;
  std::string unread_;
  bool idle_ = true;
  std::size_t frame_limit_;
  std::optional<Seal> seal_;
  bool saw_forgery_ = false;
  bool saw_end_ = false;
  bool write_failed_ = false;
};

// Numeric, with an IPv4 peer of a dual-stack socket in its IPv4 form.
std::string address_text(const Tcp::endpoint& endpoint);

}  // namespace gpulaunch
