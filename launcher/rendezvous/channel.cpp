#include "launcher/rendezvous/channel.hpp"

#include "launcher/rendezvous/wire.hpp"

namespace gpulaunch {

std::string address_text(const Tcp::endpoint& endpoint) {
  const auto address = endpoint.address();
  if (address.is_v6() && address.to_v6().is_v4_mapped()) {
    return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()).to_string();
  }
  return address.to_string();
}

Channel::Channel(Loop& loop, Tcp::socket socket)
    : loop_(loop), socket_(std::move(socket)), alarm_(loop), changed_(loop), frame_limit_(wire::max_opening_frame) {
  ErrorCode ignored;
  socket_.set_option(Tcp::no_delay(true), ignored);
  local_address_ = address_text(socket_.local_endpoint(ignored));
  peer_address_ = address_text(socket_.remote_endpoint(ignored));
}

void Channel::send(std::string_view bytes) {
  if (!socket_.is_open()) return;
  queued_ += bytes;
  if (std::exchange(idle_, false)) start(loop_, write_queued(shared_from_this()));
}

void Channel::send_frame(std::string_view body) {
  send(wire::header(body.size() + (seal_ ? Seal::overhead : 0)));
  if (seal_) {
    send(seal_->close(body));
  } else {
    send(body);
  }
}

Async<> Channel::write_queued(std::shared_ptr<Channel> self) {
  ErrorCode error;
  while (!self->queued_.empty() && !error) {
    const auto batch = std::exchange(self->queued_, {});
    co_await asio::async_write(self->socket_, asio::buffer(batch), into(error));
  }
  self->write_failed_ = self->write_failed_ || (error && error != asio::error::broken_pipe);
  self->queued_.clear();
  self->idle_ = true;
  self->changed_.notify();
}

Async<std::optional<std::string>> Channel::read_exactly(std::size_t size) {
  // Grows as bytes arrive, so that a false length costs no memory.
  constexpr std::size_t step = 256U << 10U;
  std::string bytes;
  while (bytes.size() < size) {
    const auto have = bytes.size();
    bytes.resize(std::min(size, have + step));
    ErrorCode error;
    co_await asio::async_read(socket_, asio::buffer(bytes) + have, into(error));
    // A write may have taken the error of a reset, which leaves a read only an end.
    saw_end_ = error == asio::error::eof && !write_failed_;
    if (error) co_return std::nullopt;
  }
  co_return bytes;
}

Async<std::optional<std::string>> Channel::read_frame() {
  const auto header = co_await read_exactly(wire::header_size);
  if (!header || wire::read_length(*header) > frame_limit_) co_return std::nullopt;
  auto body = co_await read_exactly(wire::read_length(*header));
  if (body && seal_) {
    body = seal_->open(*body);
    saw_forgery_ = !body;
  }
  co_return body;
}

Async<> Channel::flush(Instant deadline) { co_await changed_.wait_for(idle_, deadline); }

void Channel::close() {
  ErrorCode ignored;
  socket_.close(ignored);
}

void Channel::reset() {
  ErrorCode ignored;
  socket_.set_option(Tcp::socket::linger(true, 0), ignored);
  close();
}

void Channel::close_at(Instant deadline) {
  alarm_.set(deadline, [this] { close(); });
}

}  // namespace gpulaunch
