#include "launcher/net/listener.hpp"

#include "launcher/base/log.hpp"
#include "launcher/base/status.hpp"
#include "launcher/base/text.hpp"
#include "launcher/net/socket.hpp"

namespace gpulaunch {
namespace {

Async<> accept_all(Loop& loop, std::shared_ptr<Tcp::acceptor> acceptor, std::function<void(Tcp::socket)> serve) {
  bool warned = false;
  while (acceptor->is_open()) {
    ErrorCode error;
    Tcp::socket socket(loop);
    co_await acceptor->async_accept(socket, into(error));
    if (!acceptor->is_open()) break;
    if (!error) {
      serve(std::move(socket));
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
  start(loop, accept_all(loop, acceptor_, std::move(serve)));
}

Listener::~Listener() {
  // A child that has not yet reached its exec has the socket too, and would keep the port busy.
  ::shutdown(acceptor_->native_handle(), SHUT_RDWR);
  ErrorCode ignored;
  acceptor_->close(ignored);
}

}  // namespace gpulaunch
