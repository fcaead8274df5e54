#include "launcher/net/listener.hpp"

#include <boost/asio/post.hpp>
#include <deque>

#include "launcher/base/log.hpp"
#include "launcher/base/status.hpp"
#include "launcher/base/text.hpp"
#include "launcher/net/socket.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t most_served_in_a_turn = 32;

// A client that finds the kernel's queue full waits a second, so emptying that comes before serving anyone.
Async<> serve_burst(Loop& loop, Tcp::acceptor& acceptor, const std::function<void(Tcp::socket)>& serve) {
  std::deque<Tcp::socket> accepted;
  while (acceptor.is_open()) {
    ErrorCode error;
    while (!error) {
      auto socket = acceptor.accept(loop, error);
      if (!error) accepted.emplace_back(std::move(socket));
    }
    for (auto left = most_served_in_a_turn; left > 0 && !accepted.empty(); --left) {
      serve(std::move(accepted.front()));
      accepted.pop_front();
    }
    if (accepted.empty()) break;
    co_await asio::post(loop, asio::use_awaitable);
  }
}

Async<> accept_all(Loop& loop, std::shared_ptr<Tcp::acceptor> acceptor, std::function<void(Tcp::socket)> serve) {
  bool warned = false;
  while (acceptor->is_open()) {
    ErrorCode error;
    Tcp::socket socket(loop);
    co_await acceptor->async_accept(socket, into(error));
    if (!acceptor->is_open()) break;
    if (!error) {
      serve(std::move(socket));
      co_await serve_burst(loop, *acceptor, serve);
      continue;
    }
    if (!std::exchange(warned, true))
      log::warn(as_launch_error(std::system_error(error.value(), std::generic_category(), "cannot accept a connection"))
                    .what());
    // Out of descriptors, as a rule. The listener stays readable, so trying again at once would spin.
    co_await pause_for(loop, 100ms);
  }
}

}  // namespace

Listener::Listener(Loop& loop, Fd socket, std::function<void(Tcp::socket)> serve) {
  const auto protocol = contains(local_address(socket), ":") ? Tcp::v6() : Tcp::v4();
  acceptor_ = std::make_shared<Tcp::acceptor>(loop, protocol, socket.release());
  acceptor_->non_blocking(true);
  start(loop, accept_all(loop, acceptor_, std::move(serve)));
}

Listener::~Listener() {
  // A child that has not yet reached its exec has the socket too, and would keep the port busy.
  ::shutdown(acceptor_->native_handle(), SHUT_RDWR);
  ErrorCode ignored;
  acceptor_->close(ignored);
}

}  // namespace gpulaunch
