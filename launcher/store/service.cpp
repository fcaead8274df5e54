#include "launcher/store/service.hpp"

#include "launcher/base/log.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {
namespace {

// A client that does not read its replies is not read either, once this much is waiting for it.
constexpr std::size_t reply_backlog = 1U << 20U;
constexpr std::size_t validation_size = 5;

}  // namespace

struct StoreService::Client {
  Client(Loop& loop, store::ClientId number, Tcp::socket connection)
      : id(number), socket(std::move(connection)), handshake(loop), drained(loop) {}

  void close() {
    ErrorCode ignored;
    socket.close(ignored);
  }

  store::ClientId id;
  Tcp::socket socket;
  Alarm handshake;
  Condition drained;
  std::string input;
  std::size_t needed = 1;
  std::string output;
  bool validated = false;
  bool idle = true;  // no write is in progress
};

StoreService::StoreService(Loop& loop, std::vector<Subnet> allowed) : loop_(loop), allowed_(std::move(allowed)) {}

void StoreService::reset() {
  for (const auto& [id, client] : std::exchange(clients_, {})) client->close();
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
  socket.non_blocking(true, ignored);
  const auto client = std::make_shared<Client>(loop_, ++last_id_, std::move(socket));
  client->handshake.set(handshake_deadline, [raw = client.get()] { raw->close(); });
  clients_.emplace(client->id, client);
  start(loop_, read_requests(client));
}

Async<> StoreService::read_requests(std::shared_ptr<Client> client) {
  while (client->socket.is_open()) {
    if (client->input.size() < client->needed) {
      // Thousands of clients sit idle, so each waits with room for a usual request, and they share the rest.
      std::array<char, 512> first{};
      ErrorCode error;
      const auto got = co_await client->socket.async_read_some(asio::buffer(first), into(error));
      if (error || !client->socket.is_open()) break;
      client->input.append(first.data(), got);
      if (got == first.size())
        client->input.append(chunk_.data(), client->socket.read_some(asio::buffer(chunk_), error));
    }
    const bool acceptable = apply_buffered(*client);
    send_replies();
    if (!acceptable) break;
    if (client->output.size() > reply_backlog) co_await client->drained.wait_for(client->idle);
  }
  client->close();
  if (clients_.erase(client->id) > 0) store_->forget(client->id);
}

bool StoreService::apply_buffered(Client& client) {
  std::string_view rest = client.input;
  while (rest.size() >= client.needed && client.output.size() <= reply_backlog) {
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
  if (client->output.empty()) with_replies_.push_back(client);
  client->output += bytes;
}

void StoreService::send_replies() {
  for (const auto& client : with_replies_) {
    if (!client->idle || client->output.empty()) continue;
    // Nearly every reply fits the socket's buffer, which saves a trip through the event loop.
    ErrorCode ignored;
    client->output.erase(0, client->socket.write_some(asio::buffer(client->output), ignored));
    if (client->output.empty()) continue;
    client->idle = false;
    start(loop_, write_backlog(client));
  }
  with_replies_.clear();
}

Async<> StoreService::write_backlog(std::shared_ptr<Client> client) {
  ErrorCode error;
  while (!client->output.empty() && !error) {
    const auto batch = std::exchange(client->output, {});
    co_await asio::async_write(client->socket, asio::buffer(batch), into(error));
  }
  if (error) client->close();
  client->idle = true;
  client->drained.notify();
}

}  // namespace gpulaunch
