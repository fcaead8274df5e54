#include "launcher/backends/listing.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/inventory/devices.hpp"
#include "launcher/net/connect.hpp"
#include "launcher/net/socket.hpp"

namespace gpulaunch {
namespace {

constexpr auto answering_interval = 2s;
// As long as torchrun gives a silent node.
constexpr auto doubt_time = 15s;
constexpr auto backend_time = 10s;
// A running job must not wait long for a backend that it hardly needs.
constexpr auto brief_backend_time = 2s;
constexpr std::size_t most_listed_addresses = 16;

// Anything else under our key is in nobody's way.
std::optional<ListedServer> parse_listed_server(const std::string& value) {
  try {
    auto server = parse_json(value).get<ListedServer>();
    server.addresses.resize(std::min(server.addresses.size(), most_listed_addresses));
    return server.port > 0 && server.port <= UINT16_MAX ? std::optional(server) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace

Listing::Listing(Loop& loop, Reaper& reaper, const BackendSettings& settings, const std::string& run_id,
                 const Environment& env, std::string local_addr)
    : loop_(loop),
      backend_(settings.file.empty() ? make_etcd_backend(loop, reaper, settings, run_id, env)
                                     : make_file_backend(loop, settings.file, run_id)),
      local_addr_(std::move(local_addr)),
      network_id_(read_network_id()),
      answering_(loop) {}

Async<> Listing::read(Instant deadline) {
  // A host cannot answer while the backend is down, so that time does not count against it.
  const auto since = std::exchange(unchanged_since_, never);
  auto value = co_await backend_->get(deadline);
  unchanged_since_ = value == value_ ? std::min(since, Clock::now()) : Clock::now();
  listed_ = parse_listed_server(value_ = std::move(value));
}

Async<> Listing::write(std::optional<ListedServer> server, Instant deadline) {
  return backend_->compare_set(value_, server ? dump_json(*server) : "", deadline);
}

Async<std::string> Listing::attempt(Async<> work, bool refusal_is_fatal) const {
  try {
    co_await std::move(work);
  } catch (const BackendError& error) {
    if (refusal_is_fatal && error.is_refusal())
      throw LaunchError(exit_status::job_broken, text("cannot meet through {}: {}", name(), error.what()));
    co_return error.what();
  }
  co_return "";
}

ListedServer Listing::describe_own_server() const {
  ListedServer server{hexadecimal(random_bytes(8)), host_name(), network_id_, {}, local_port(listener_)};
  auto nics = read_nics(Tree());
  std::erase_if(nics, [](const Nic& nic) { return nic.loopback || !nic.running; });
  std::ranges::stable_partition(nics, &Nic::default_route);
  if (!local_addr_.empty()) server.addresses.push_back(local_addr_);
  for (const auto& nic : local_addr_.empty() ? nics : std::vector<Nic>()) {
    for (const auto& [address, prefix] : nic.addresses) {
      if (!IpAddress::parse(address).value_or(IpAddress()).is_link_local()) server.addresses.push_back(address);
    }
  }
  return server;
}

Async<> Listing::read_or_claim(Instant deadline) {
  co_await read(deadline);
  const bool is_vacant =
      !listed_ || listed_->id == dead_server_ || (listed_->is_doubted && Clock::now() - unchanged_since_ >= doubt_time);
  if (!is_vacant) co_return;
  if (!listener_) {
    listener_ = listen_on("", 0);
    own_ = describe_own_server();
  }
  co_await write(own_, deadline);
  co_await read(deadline);
}

Async<Listing::Found> Listing::locate(ListedServer server, Instant deadline) {
  Found found{followed_host_ = server.host, {}, server.port};
  if (server.network_id == network_id_) {
    found.addresses.emplace_back("127.0.0.1");
    co_return found;
  }
  for (const auto& name : server.addresses) {
    const auto addresses = co_await resolve_host(loop_, name, deadline);
    append(found.addresses, addresses);
  }
  // Every host may have docker0's.
  std::erase_if(found.addresses,
                [nics = read_nics(Tree())](const auto& address) { return has_address(nics, address); });
  co_return found;
}

Async<Listing::Found> Listing::find_or_host(Instant deadline) {
  deadline = std::clamp(deadline, Clock::now() + 1s, Clock::now() + backend_time);
  Found found;
  found.problem = co_await attempt(read_or_claim(deadline), true);
  if (!found.problem.empty() || !listed_) co_return found;
  is_host_ = own_ && listed_->id == own_->id;
  found = co_await locate(*listed_, deadline);
  auto listener = std::exchange(listener_, {});
  if (!is_host_) co_return found;
  found.listener = std::move(listener);
  answering_.start(answer_doubts());
  co_return found;
}

Async<> Listing::doubt(bool nobody_listens, Instant deadline) {
  if (!listed_) co_return;
  // From another host, a firewall looks the same.
  if (nobody_listens && listed_->network_id == network_id_) dead_server_ = listed_->id;
  if (listed_->is_doubted || listed_->id == dead_server_) co_return;
  auto doubted = *listed_;
  doubted.is_doubted = true;
  auto writing = write(doubted, std::min(deadline, Clock::now() + backend_time));
  co_await attempt(std::move(writing), true);
}

Async<Listing::Found> Listing::find_successor() {
  const auto known = listed_.value_or(ListedServer()).id;
  const auto deadline = Clock::now() + brief_backend_time;
  co_await attempt(read(deadline), false);
  Found found;
  if (listed_ && listed_->id != known && listed_->host == followed_host_) found = co_await locate(*listed_, deadline);
  co_return found;
}

Async<Listing::Found> Listing::find() {
  const auto deadline = Clock::now() + backend_time;
  Found found;
  found.problem = co_await attempt(read(deadline), true);
  if (listed_) found = co_await locate(*listed_, deadline);
  co_return found;
}

Async<> Listing::answer_doubt() {
  co_await read(Clock::now() + backend_time);
  auto own = own_.value_or(ListedServer());
  if (listed_ && listed_->id != own.id) {
    throw LaunchError(exit_status::job_broken,
                      text("{} could not reach this node, and now serves a job of this name in {}. If that is another "
                           "job, give each its own --rdzv-id",
                           listed_->host, name()));
  }
  if (listed_ && !listed_->is_doubted) co_return;
  own.answers = listed_.value_or(own).answers % INT16_MAX + 1;
  auto writing = write(own, Clock::now() + backend_time);
  co_await std::move(writing);
}

Async<> Listing::answer_doubts() {
  while (true) {
    co_await pause_for(loop_, answering_interval);
    co_await attempt(answer_doubt(), false);
  }
}

Async<> Listing::remove_own_entry() {
  const auto deadline = Clock::now() + brief_backend_time;
  // A doubt may come between the reading and the writing.
  while (true) {
    co_await read(deadline);
    if (!listed_ || !own_ || listed_->id != own_->id) co_return;
    auto writing = write(std::nullopt, deadline);
    co_await std::move(writing);
  }
}

Async<> Listing::withdraw() {
  if (!is_host_) co_return;
  co_await answering_.close();
  const auto problem = co_await attempt(remove_own_entry(), false);
  if (!problem.empty()) log::debug(text("this job stays listed in {}: {}", name(), problem));
}

}  // namespace gpulaunch
