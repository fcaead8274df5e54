#include "plugins/libs/tcp_ring.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <cerrno>
#include <random>
#include <system_error>
#include <thread>

#include "launcher/sdk/probe.hpp"

namespace gpulaunch::tcp_ring {
namespace {

constexpr std::size_t chunk_words = 16384;
constexpr std::size_t chunk_bytes = chunk_words * sizeof(std::uint32_t);
constexpr Duration long_enough_to_time = 15ms;
// The nodes leave the exchange at slightly different times.
constexpr auto start_skew = 500ms;

struct Door {
  std::string address;
  int port = 0;  // 0: it could not listen there
};
GPULAUNCH_JSON(Door, address, port)

struct Invitation {
  std::uint64_t token = 0;  // tells the neighbour from whoever else has that address on another network
  std::vector<Door> doors;
};
GPULAUNCH_JSON(Invitation, token, doors)

// Every word depends on its place in the stream, so lost, repeated and reordered bytes all show.
std::uint32_t word_at(std::uint64_t token, std::uint64_t place) {
  return static_cast<std::uint32_t>(token + place) * 0x9E3779B1U;
}

// Throws std::system_error, also when the other end makes no progress for `timeout`.
class Wire {
 public:
  Wire(Fd socket, Duration timeout, Instant deadline)
      : socket_(std::move(socket)), timeout_(timeout), deadline_(deadline) {
    const int on = 1;
    ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }

  void connect(const IpAddress& address, int port) {
    const auto name = address.to_socket(port);
    int error = ::connect(socket_.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0 ? 0 : errno;
    if (socklen_t size = sizeof error; error == EINPROGRESS) {
      wait(POLLOUT);
      ::getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    }
    if (error != 0) throw std::system_error(error, std::generic_category());
  }

  void send(const void* data, std::size_t size) {
    move(size, POLLOUT, [&](std::size_t done) {
      return ::send(socket_.get(), static_cast<const char*>(data) + done, size - done, MSG_NOSIGNAL);
    });
  }

  void receive(void* data, std::size_t size) {
    move(size, POLLIN,
         [&](std::size_t done) { return ::recv(socket_.get(), static_cast<char*>(data) + done, size - done, 0); });
  }

  void send_number(std::uint64_t number) { send(&number, sizeof number); }

  std::uint64_t receive_number() {
    std::uint64_t number = 0;
    receive(&number, sizeof number);
    return number;
  }

  void send_time() { send_number(std::chrono::nanoseconds(Clock::now().time_since_epoch()).count()); }

  // The latest that the other end can have sent it, by our clock. Its quickest message so far relates the two clocks.
  Instant receive_time() {
    const Instant theirs(std::chrono::nanoseconds{receive_number()});
    least_lag_ = std::min<Duration>(least_lag_, Clock::now() - theirs);
    return theirs + least_lag_;
  }

  void set_timeout(Duration timeout) { timeout_ = timeout; }
  [[nodiscard]] const Fd& socket() const { return socket_; }

 private:
  template <class Transfer>
  void move(std::size_t size, short event, Transfer transfer) {
    for (std::size_t done = 0; done < size;) {
      const auto moved = transfer(done);
      if (moved > 0) {
        done += moved;
      } else if (moved < 0 && errno == EAGAIN) {
        wait(event);
      } else {
        throw std::system_error(moved == 0 ? ECONNRESET : errno, std::generic_category());
      }
    }
  }

  void wait(short event) {
    if (!wait_until_ready(socket_.get(), event, std::min(deadline_, Clock::now() + timeout_))) {
      throw std::system_error(ETIMEDOUT, std::generic_category());
    }
  }

  Fd socket_;
  Duration timeout_;
  Instant deadline_;
  Duration least_lag_ = Duration::max();
};

// A block is its count of chunks and then the chunks. The answer is when it ended, and how many words were wrong.
void check_blocks(Wire& wire, std::uint64_t token) {
  std::vector<std::uint32_t> chunk(chunk_words);
  std::uint64_t place = 0;
  for (auto chunks = wire.receive_number(); chunks > 0; chunks = wire.receive_number()) {
    std::uint64_t wrong = 0;
    for (; chunks > 0; --chunks) {
      wire.receive(chunk.data(), chunk_bytes);
      for (const auto word : chunk) wrong += word != word_at(token, place++) ? 1 : 0;
    }
    wire.send_time();
    wire.send_number(wrong);
  }
}

void receive_from_previous(const Fd& listener, std::uint64_t token, Duration connect_time, Instant deadline) {
  const auto stop_waiting = std::min(deadline, Clock::now() + connect_time + start_skew);
  bool met = false;
  while (!met && wait_until_ready(listener.get(), POLLIN, stop_waiting)) {
    Wire wire(Fd(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)), connect_time, deadline);
    try {
      met = wire.receive_number() == token;
      if (!met) continue;
      wire.send_number(~token);
      wire.send_time();
      // The sender times its networks one after another, so this one may be quiet for a long while.
      wire.set_timeout(deadline - Clock::now());
      check_blocks(wire, token);
    } catch (const std::system_error&) {
      continue;  // the sender reports it
    }
  }
}

class Sender {
 public:
  Sender(Door door, std::uint64_t token) : door_(std::move(door)), token_(token), link_{.target = door_.address} {}

  void connect(Duration connect_time, Instant deadline) {
    const auto address = IpAddress::parse(door_.address);
    if (!address || door_.port == 0) {
      link_.error = "the peer cannot listen on that address";
      return;
    }
    guarded("", [&] {
      auto& wire = wire_.emplace(open_socket(*address), connect_time, deadline);
      wire.connect(*address, door_.port);
      link_.source = local_address(wire.socket());
      const auto asked = Clock::now();
      wire.send_number(token_);
      if (wire.receive_number() != ~token_) {
        link_.error = "another program answered at that address";
        return;
      }
      round_trip_ = wire.receive_time() - asked;
    });
  }

  void measure(const RingTask& task) {
    guarded("connected, but data did not get through: ", [&] {
      if (wire_) sample(*wire_, task);
    });
    wire_.reset();
  }

  [[nodiscard]] const Link& link() const { return link_; }

 private:
  template <class Step>
  void guarded(std::string_view context, Step step) {
    try {
      if (link_.error.empty()) step();
    } catch (const std::system_error& error) {
      link_.error = text("{}{}", context, lower(error.code().message()));
    }
  }

  // The best of a few samples: on a busy machine any one of them can be slow, and none can be too fast.
  void sample(Wire& wire, const RingTask& task) {
    const auto enough = std::clamp<Duration>(4 * round_trip_, long_enough_to_time, 200ms);
    std::size_t chunks = 1;
    for (int taken = 0; taken < task.samples;) {
      const auto took = send_block(wire, chunks);
      const double rate = 8.0 * static_cast<double>(chunks * chunk_bytes) / to_seconds(took);
      // Small blocks fit a shaper's burst allowance, so only the last size counts.
      link_.bits_per_second = taken == 0 ? rate : std::max(link_.bits_per_second, rate);
      const bool grow = took < enough && 2 * chunks * chunk_bytes <= task.max_block;
      chunks *= grow ? 2 : 1;
      taken = grow ? 0 : taken + 1;
    }
    wire.send_number(0);
  }

  Duration send_block(Wire& wire, std::size_t chunks) {
    std::vector<std::uint32_t> chunk(chunk_words);
    const auto started = Clock::now();
    wire.send_number(chunks);
    for (std::size_t i = 0; i < chunks; ++i) {
      auto place = (link_.bytes + i * chunk_bytes) / sizeof(std::uint32_t);
      for (auto& word : chunk) word = word_at(token_, place++);
      wire.send(chunk.data(), chunk_bytes);
    }
    const auto ended = wire.receive_time();
    link_.wrong_words += wire.receive_number();
    link_.bytes += chunks * chunk_bytes;
    // The answer may queue behind the receiver's own block, and that wait is not the link's. The floor is for drift.
    return std::max<Duration>(ended - started, (Clock::now() - started) / 16);
  }

  Door door_;
  std::uint64_t token_;
  Link link_;
  std::optional<Wire> wire_;
  Duration round_trip_{};
};

Fd listen_if_possible(const std::string& address) {
  try {
    return address.empty() ? Fd() : listen_on(address, 0);
  } catch (const std::system_error&) {
    return {};
  }
}

}  // namespace

std::vector<Link> run(const RingTask& task, const Exchange& exchange, Instant deadline) {
  std::random_device random;
  Invitation ours{.token = (std::uint64_t{random()} << 32U) | random()};
  std::vector<Fd> listeners;
  for (const auto& address : task.addresses) {
    const auto& listener = listeners.emplace_back(listen_if_possible(address));
    ours.doors.push_back({address, listener ? local_port(listener) : 0});
  }
  const auto exchanged = exchange(ours);
  if (!exchanged.complete) return {};
  const auto theirs = exchanged.next.get<Invitation>();
  const auto connect_time = from_seconds(task.connect_seconds);

  std::vector<std::jthread> receivers;
  for (const auto& listener : listeners) {
    if (listener) receivers.emplace_back([&] { receive_from_previous(listener, ours.token, connect_time, deadline); });
  }
  std::vector<Sender> senders;
  senders.reserve(theirs.doors.size());
  for (const auto& door : theirs.doors) senders.emplace_back(door, theirs.token);
  {
    // All at once, so that dead networks cost one timeout between them.
    std::vector<std::jthread> connecting;
    connecting.reserve(senders.size());
    for (auto& sender : senders) connecting.emplace_back([&] { sender.connect(connect_time, deadline); });
  }
  std::vector<Link> links;
  for (auto& sender : senders) {
    sender.measure(task);
    links.push_back(sender.link());
  }
  return links;
}

}  // namespace gpulaunch::tcp_ring
