#include "launcher/store/service.hpp"

#include <sys/epoll.h>

#include "launcher/base/fd.hpp"
#include "launcher/base/log.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {
namespace {

// A client that does not read its replies is not read either, once this much is waiting for it.
constexpr std::size_t reply_backlog = 1U << 20U;
constexpr std::size_t validation_size = 5;
// Then the loop has its turn, for the heartbeats.
constexpr int most_polls_in_a_row = 16;
constexpr int most_clients_in_a_poll = 64;

}  // namespace

struct StoreService::Client {
  Client(Loop& loop, int epoll, store::ClientId number, Fd connection)
      : poller(epoll), id(number), socket(std::move(connection)), handshake(loop) {}
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  // A child that has not reached its exec would keep it in the epoll.
  ~Client() { ::epoll_ctl(poller, EPOLL_CTL_DEL, socket.get(), nullptr); }

  [[nodiscard]] bool is_backed_up() const { return output.size() - sent > reply_backlog; }

  bool update_interest() {
    const std::uint32_t wanted = (is_backed_up() ? 0U : EPOLLIN) | (output.empty() && !is_held_up ? 0U : EPOLLOUT);
    epoll_event event{wanted, {.u64 = id}};
    const auto before = std::exchange(interest, wanted);
    return wanted == before ||
           ::epoll_ctl(poller, before == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, socket.get(), &event) == 0;
  }

  int poller;
  store::ClientId id;
  Fd socket;
  Alarm handshake;
  std::uint32_t interest = 0;
  std::string input;
  std::size_t needed = 1;
  std::string output;
  std::size_t sent = 0;  // of the output
  bool validated = false;
  bool is_held_up = false;  // it has requests that waited for its replies to go
};

StoreService::StoreService(Loop& loop, std::vector<Subnet> allowed)
    : loop_(loop), allowed_(std::move(allowed)), poller_(loop) {}

void StoreService::reset() {
  clients_.clear();
  if (!poller_.is_open()) {
    poller_.assign(checked(::epoll_create1(EPOLL_CLOEXEC), "cannot serve the store"));
    await_clients();
  }
  store_ =
      std::make_unique<store::Store>([this](store::ClientId id, std::string_view bytes) { queue_reply(id, bytes); });
  chunk_.resize(64U << 10U);
  used_ = false;
}

bool StoreService::admits(const Tcp::socket& socket) {
  if (allowed_.empty()) return true;
  ErrorCode error;
  const auto remote = socket.remote_endpoint(error);
  const auto peer = IpAddress::from_socket(remote.data());
  if (error || !peer) return false;
  if (peer->is_loopback() || remote.address() == socket.local_endpoint(error).address()) return true;
  if (std::ranges::any_of(allowed_, [&](const Subnet& subnet) { return subnet.holds(*peer); })) return true;
  if (!std::exchange(warned_of_stranger_, true)) {
    log::warn(text("the store refused {}, which is outside --store-allow", peer->to_string()));
  }
  return false;
}

void StoreService::serve(Tcp::socket socket, Instant handshake_deadline) {
  if (!store_ || !admits(socket)) return;
  ErrorCode ignored;
  socket.set_option(Tcp::no_delay(true), ignored);
  const auto client = std::make_shared<Client>(loop_, poller_.native_handle(), ++last_id_, Fd(socket.release(ignored)));
  client->handshake.set(handshake_deadline, [fd = client->socket.get()] { ::shutdown(fd, SHUT_RDWR); });
  if (client->update_interest()) clients_.emplace(client->id, client);
}

void StoreService::await_clients() {
  poller_.async_wait(asio::posix::descriptor_base::wait_read, [this](const ErrorCode& error) {
    if (error) return;
    std::array<epoll_event, most_clients_in_a_poll> events{};
    for (int polls = 0, count = 1; polls < most_polls_in_a_row && count > 0; ++polls) {
      count = ::epoll_wait(poller_.native_handle(), events.data(), events.size(), 0);
      for (int place = 0; place < count; ++place) attend(events[place].data.u64);
    }
    await_clients();
  });
}

void StoreService::attend(store::ClientId id) {
  auto& client = *clients_.at(id);
  send(client);
  const bool stays = (client.is_backed_up() || client.is_held_up || receive(client)) && apply_buffered(client);
  client.is_held_up = client.input.size() >= client.needed;
  send_replies();
  if (stays && client.update_interest()) return;
  store_->forget(id);
  clients_.erase(id);
}

bool StoreService::receive(Client& client) {
  const auto got = ::recv(client.socket.get(), chunk_.data(), chunk_.size(), MSG_DONTWAIT);
  if (got > 0) client.input.append(chunk_.data(), got);
  return got > 0 || (got < 0 && errno == EAGAIN);
}

bool StoreService::apply_buffered(Client& client) {
  std::string_view rest = client.input;
  while (rest.size() >= client.needed && !client.is_backed_up()) {
    const auto parsed = store::parse_request(rest);
    const bool validates = parsed.request.operation == store::Operation::validate && parsed.size == validation_size;
    if (!client.validated && !validates) return false;
    if (parsed.state == store::Parsed::State::incomplete) {
      client.needed = parsed.size;
      break;
    }
    if (validates && parsed.request.number != store::validation_magic) return false;
    const auto refusal = parsed.state == store::Parsed::State::complete
                             ? store_->apply(client.id, parsed.request)
                             : "its request is unknown or too long. TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 leaves the "
                               "store to rank 0";
    if (refusal) {
      log::warn("the store dropped a client: " + *refusal);
      return false;
    }
    if (!std::exchange(client.validated, true)) client.handshake.cancel();
    used_ = true;
    rest.remove_prefix(parsed.size);
    client.needed = 1;
  }
  client.input.erase(0, client.input.size() - rest.size());
  if (client.input.empty() && client.input.capacity() > chunk_.size()) client.input.shrink_to_fit();
  return true;
}

void StoreService::queue_reply(store::ClientId id, std::string_view bytes) {
  const auto& client = clients_.at(id);
  if (client->output.empty()) with_replies_.push_back(client.get());
  client->output += bytes;
}

void StoreService::send_replies() {
  for (auto* client : with_replies_) {
    send(*client);
    client->update_interest();
  }
  with_replies_.clear();
}

// A connection that has failed loses its replies, and is dropped when it is next read.
void StoreService::send(Client& client) {
  if (client.output.empty()) return;
  const auto rest = std::string_view(client.output).substr(client.sent);
  const auto size = ::send(client.socket.get(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (size < 0 && errno == EAGAIN) return;
  client.sent += size < 0 ? rest.size() : size;
  // Not after every write, which would move a long reply many times over.
  if (2 * client.sent >= client.output.size()) client.output.erase(0, std::exchange(client.sent, 0));
  if (client.output.empty() && client.output.capacity() > chunk_.size()) client.output.shrink_to_fit();
}

}  // namespace gpulaunch
