#include "launcher/node/neighbours.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <list>
#include <thread>

#include "launcher/net/seal.hpp"

namespace gpulaunch {
namespace {

// An abstract name needs no directory, leaves nothing behind, and reaches into containers on the host's network.
sockaddr_un meeting_place(const std::string& group) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const auto name = text("gpulaunch-{}-{}", ::getuid(), hexadecimal(digest_of(group)).substr(0, 32));
  name.copy(&address.sun_path[1], name.size());
  return address;
}

Fd open_local_socket() { return Fd(checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")); }

// Any user may use an abstract name.
bool is_same_user(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == ::getuid();
}

std::vector<Strings> gather_views(const NeighboursQuery& query, JsonLines& agent, Instant deadline) {
  const auto address = meeting_place(query.group);
  const auto listener = open_local_socket();
  checked(::bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind");
  checked(::listen(listener.get(), query.count), "listen");
  std::list<JsonLines> others;
  while (std::ssize(others) + 1 < query.count) {
    if (!wait_until_ready(listener.get(), POLLIN, deadline)) return {};
    if (Fd other(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)); is_same_user(other))
      others.emplace_back(std::move(other));
  }
  std::vector<Strings> views(query.count);
  views.front() = agent.receive().value_or(Json::array()).get<Strings>();
  for (auto& other : others) {
    const auto told = other.receive();
    if (!told) return {};
    views.at(told->at("index").get<std::size_t>()) = told->at("view").get<Strings>();
  }
  for (auto& other : others) other.send(views);
  return views;
}

std::vector<Strings> offer_view(const NeighboursQuery& query, JsonLines& agent, Instant deadline) {
  const auto address = meeting_place(query.group);
  auto socket = open_local_socket();
  for (Duration pause = 1ms; ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0;
       pause = std::min<Duration>(2 * pause, 50ms)) {
    if (Clock::now() >= deadline) return {};
    std::this_thread::sleep_for(pause);
  }
  if (!is_same_user(socket)) return {};
  JsonLines first(std::move(socket));
  first.send({{"index", query.index}, {"view", agent.receive().value_or(Json::array())}});
  return first.receive().value_or(Json::array()).get<std::vector<Strings>>();
}

}  // namespace

std::vector<Strings> exchange_views(const NeighboursQuery& query, JsonLines& agent) {
  const auto deadline = Clock::now() + from_seconds(query.arrival_seconds);
  return query.index == 0 ? gather_views(query, agent, deadline) : offer_view(query, agent, deadline);
}

}  // namespace gpulaunch
