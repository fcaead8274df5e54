#include "launcher/net/channel.hpp"

namespace gpulaunch {

std::string address_text(const Tcp::endpoint& endpoint) {
  const auto address = endpoint.address();
  if (address.is_v6() && address.to_v6().is_v4_mapped()) {
    return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()).to_string();
  }
  return address.to_string();
}

Channel::Channel(Loop& loop, Tcp::socket socket)
    : loop_(loop), socket_(std::move(socket)), alarm_(loop), changed_(loop), frame_limit_(frame::opening_limit) {
  ErrorCode ignored;
  socket_.set_option(Tcp::no_delay(true), ignored);
  socket_.non_blocking(true, ignored);
  local_address_ = address_text(socket_.local_endpoint(ignored));
  peer_address_ = address_text(socket_.remote_endpoint(ignored));
}

void Channel::note_write(const ErrorCode& error) {
  write_failed_ = write_failed_ || (error && error != asio::error::broken_pipe && error != asio::error::would_block);
}

void Channel::write(std::string_view bytes) {
  if (!socket_.is_open()) return;
  // Nearly every message fits the socket's buffer, which saves a trip through the event loop.
  ErrorCode error;
  if (idle_ && queued_.empty()) bytes.remove_prefix(socket_.write_some(asio::buffer(bytes), error));
  note_write(error);
  queued_ += bytes;
}

void Channel::write_frame(std::string_view body) {
  auto frame = frame::header(body.size() + (seal_ ? Seal::overhead : 0));
  write(seal_ ? frame.append(seal_->close(body)) : frame.append(body));
}

void Channel::go_on_writing() {
  if (!queued_.empty() && std::exchange(idle_, false)) start(loop_, write_queued(shared_from_this()));
}

void Channel::send(std::string_view bytes) {
  write(bytes);
  go_on_writing();
}

void Channel::send_frame(std::string_view body) {
  write_frame(body);
  go_on_writing();
}

Async<> Channel::write_queued(std::shared_ptr<Channel> self) {
  ErrorCode error;
  while (!self->queued_.empty() && !error) {
    const auto batch = std::exchange(self->queued_, {});
    co_await asio::async_write(self->socket_, asio::buffer(batch), into(error));
  }
  self->note_write(error);
  self->queued_.clear();
  self->idle_ = true;
  self->changed_.notify();
}

// Room is made as bytes arrive, so that a false length costs no memory.
Async<bool> Channel::read_more(std::size_t wanted) {
  const auto have = unread_.size();
  unread_.resize(have + std::clamp<std::size_t>(wanted - have, 1U << 10U, 256U << 10U));
  ErrorCode error;
  const auto got = co_await socket_.async_read_some(asio::buffer(unread_) + have, into(error));
  unread_.resize(have + got);
  // A write may have taken the error of a reset, which leaves a read only an end.
  saw_end_ = error == asio::error::eof && !write_failed_;
  co_return !error;
}

std::string Channel::take(std::size_t size) {
  auto bytes = std::exchange(unread_, unread_.substr(size));
  bytes.resize(size);
  return bytes;
}

Async<std::optional<std::string>> Channel::read_exactly(std::size_t size) {
  for (bool is_open = socket_.is_open(); is_open; is_open = co_await read_more(size)) {
    if (unread_.size() >= size) co_return take(size);
  }
  co_return std::nullopt;
}

Async<std::optional<std::string>> Channel::read_frame() {
  auto size = frame::header_size;
  for (bool is_open = socket_.is_open(); is_open; is_open = co_await read_more(size)) {
    if (unread_.size() < frame::header_size) continue;
    if (frame::read_length(unread_) > frame_limit_) break;
    size = frame::header_size + frame::read_length(unread_);
    if (unread_.size() < size) continue;
    auto body = take(size);
    if (!seal_) co_return std::move(body.erase(0, frame::header_size));
    auto opened = seal_->open(std::string_view(body).substr(frame::header_size));
    saw_forgery_ = !opened;
    co_return opened;
  }
  co_return std::nullopt;
}

Async<std::string> Channel::read_to_end(std::size_t limit) {
  for (bool is_open = true; is_open && unread_.size() <= limit;) is_open = co_await read_more(unread_.size() + 1);
  co_return std::exchange(unread_, {});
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
