#pragma once

#include "launcher/base/async.hpp"
#include "launcher/base/fd.hpp"

namespace gpulaunch {

// Hands over each connection to a listening socket, until it is destroyed.
class Listener {
 public:
  Listener(Loop& loop, Fd socket, std::function<void(Tcp::socket)> serve);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

 private:
  std::shared_ptr<Tcp::acceptor> acceptor_;
};

}  // namespace gpulaunch
