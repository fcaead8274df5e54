#include "launcher/rendezvous/server.hpp"

#include "launcher/base/socket.hpp"
#include "launcher/base/text.hpp"
#include "launcher/rendezvous/handshake.hpp"
#include "launcher/rendezvous/wire.hpp"
#include "launcher/report/log.hpp"

namespace gpulaunch {
namespace {

constexpr auto handshake_time = 30s;
constexpr auto farewell_time = 2s;

bool is_wildcard(const Fd& listener) {
  return IpAddress::parse(local_address(listener)).value_or(IpAddress()).is_unspecified();
}

}  // namespace

Server::Server(Loop& loop, Fd listener, const message::Terms& terms, std::string token,
               std::vector<Subnet> store_clients)
    : loop_(loop),
      token_(std::move(token)),
      run_id_(terms.run_id),
      job_(terms, Clock::now()),
      store_(loop, std::move(store_clients)),
      alarm_(loop),
      changed_(loop),
      port_(local_port(listener)),
      listens_everywhere_(is_wildcard(listener)) {
  listen(std::move(listener));
  perform(job_.tick(Clock::now()));
}

void Server::listen(Fd listener) {
  const auto protocol = contains(local_address(listener), ":") ? Tcp::v6() : Tcp::v4();
  acceptors_.push_back(std::make_shared<Tcp::acceptor>(loop_, protocol, listener.release()));
  start(loop_, accept(acceptors_.back()));
}

void Server::stop_listening() {
  for (const auto& acceptor : std::exchange(acceptors_, {})) acceptor->close();
}

Async<> Server::accept(std::shared_ptr<Tcp::acceptor> acceptor) {
  bool warned = false;
  while (acceptor->is_open()) {
    ErrorCode error;
    Tcp::socket socket(loop_);
    co_await acceptor->async_accept(socket, into(error));
    if (!error) {
      start(loop_, route(std::move(socket)));
    } else if (acceptor->is_open()) {
      if (!std::exchange(warned, true)) log::warn(text("cannot accept a connection: {}", error.message()));
      // Out of descriptors, as a rule. The listener stays readable, so trying again at once would spin.
      co_await pause_for(loop_, 100ms);
    }
  }
}

// The first byte tells an agent from a client of the store.
Async<> Server::route(Tcp::socket socket) {
  const auto deadline = Clock::now() + handshake_time;
  Alarm alarm(loop_);
  alarm.set(deadline, [&socket] { socket.close(); });
  char first = 0;
  ErrorCode error;
  co_await socket.async_receive(asio::buffer(&first, 1), Tcp::socket::message_peek, into(error));
  alarm.cancel();
  if (error) co_return;
  if (first == wire::magic.front()) {
    start(loop_, serve_agent(std::make_shared<Channel>(loop_, std::move(socket)), deadline));
  } else {
    store_.serve(std::move(socket), deadline);
  }
}

Async<> Server::serve_agent(std::shared_ptr<Channel> channel, Instant handshake_deadline) {
  channel->close_at(handshake_deadline);
  const auto hello = co_await greet_client(*channel, token_);
  if (!hello) co_return;
  channel->send_frame(wire::encode(message::Welcome{run_id_}));
  channel->limit_frames(wire::max_member_frame);

  const MemberId id = ++last_id_;
  channels_.emplace(id, channel);
  while (true) {
    const auto body = co_await channel->read_frame();
    if (!body) break;
    std::optional<message::ToServer> incoming;
    try {
      incoming = wire::read_to_server(*body);
    } catch (const std::exception& error) {
      log::debug(text("dropped {}: {}", channel->peer_address(), json_problem(error)));
      break;
    }
    perform(job_.receive(id, std::move(*incoming), Clock::now()));
    if (job_.is_member(id)) channel->stay_open();
  }
  channel->close();
  channels_.erase(id);
  perform(job_.disconnect(id, Clock::now()));
}

void Server::perform(const Actions& actions) {
  // Under --exec the entrypoint takes this port as soon as any node hears of the end.
  if (job_.ended()) stop_listening();
  for (const auto& action : actions) {
    std::visit([this](const auto& step) { perform(step); }, action);
  }
  if (const auto next = job_.next_tick(); next != alarm_at_) {
    alarm_at_ = next;
    alarm_.set(next, [this] {
      alarm_at_ = never;
      perform(job_.tick(Clock::now()));
    });
  }
  changed_.notify();
}

void Server::perform(const action::Send& send) {
  const auto found = channels_.find(send.to);
  if (found == channels_.end()) return;
  if (std::holds_alternative<message::Lead>(send.message)) found->second->limit_frames(wire::max_leader_frame);
  found->second->send_frame(wire::encode(send.message));
  if (const auto* refusal = std::get_if<message::Refused>(&send.message)) {
    log::warn(text("refused a node at {}: {}", found->second->peer_address(), refusal->reason));
    found->second->close_at(Clock::now() + farewell_time);
  }
}

// A loopback endpoint does not say where the other nodes are: many scripts name "localhost" on the first node alone.
// Only now is it known whether the job is on one machine.
void Server::perform(action::CloseDoors /*unused*/) {
  if (!listens_everywhere_) return;
  std::set<std::string> dialled;
  for (const auto& [id, channel] : channels_) {
    if (job_.is_member(id)) dialled.insert(channel->local_address());
  }
  if (!std::ranges::all_of(dialled, is_loopback_address)) return;
  stop_listening();
  for (const auto& address : dialled) listen(listen_on(address, port_));
}

void Server::perform(action::ResetStore /*unused*/) { store_.reset(); }

void Server::perform(action::ReleasePort /*unused*/) { stop_listening(); }

Async<> Server::wait_for_end() {
  while (!job_.ended() && !channels_.empty()) co_await changed_.wait();
}

Async<> Server::wait_for_agents_to_leave(Instant deadline) {
  stop_listening();
  while (!channels_.empty() && Clock::now() < deadline) co_await changed_.wait(deadline);
}

}  // namespace gpulaunch
