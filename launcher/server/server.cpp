#include "launcher/server/server.hpp"

#include "launcher/base/environment.hpp"
#include "launcher/base/log.hpp"
#include "launcher/base/parallel.hpp"
#include "launcher/net/socket.hpp"
#include "launcher/protocol/handshake.hpp"
#include "launcher/protocol/wire.hpp"

namespace gpulaunch {
namespace {

constexpr auto handshake_time = 30s;
constexpr auto closing_time = 2s;
constexpr std::size_t max_jobs = 4096;

bool is_wildcard(const Fd& listener) {
  return IpAddress::parse(local_address(listener)).value_or(IpAddress()).is_unspecified();
}

void turn_away(Channel& channel, const std::string& reason) {
  log::warn(text("refused a node at {}: {}", channel.peer_address(), reason));
  channel.close_at(Clock::now() + closing_time);
}

void refuse(Channel& channel, const std::string& reason) {
  turn_away(channel, reason);
  channel.send_frame(wire::encode(message::ToAgent(message::Refused{reason})));
}

Async<std::optional<message::ToServer>> next_message(Channel& channel) {
  const auto body = co_await channel.read_frame();
  try {
    co_return body ? std::optional(wire::read_to_server(*body)) : std::nullopt;
  } catch (const std::exception& error) {
    log::debug(text("dropped {}: {}", channel.peer_address(), json_problem(error)));
  }
  co_return std::nullopt;
}

}  // namespace

Server::Hosted::Hosted(Loop& loop, const message::Terms& terms)
    : job(terms, random_number(), Clock::now()), alarm(loop) {}

Server::Server(Loop& loop, Fd listener, const std::optional<message::Terms>& own_job, std::string token,
               std::vector<Subnet> store_clients)
    : loop_(loop),
      token_(std::move(token)),
      store_(loop, std::move(store_clients)),
      changed_(loop),
      port_(local_port(listener)),
      listens_everywhere_(is_wildcard(listener)) {
  listen(std::move(listener));
  if (!own_job) return;
  jobs_[own_job->run_id] = own_ = std::make_shared<Hosted>(loop, *own_job);
  perform(*own_, own_->job.tick(Clock::now()));
}

void Server::listen(Fd listener) {
  listeners_.emplace_back(loop_, std::move(listener),
                          [this](Tcp::socket socket) { start(loop_, route(std::move(socket))); });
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
  channel->send_frame(wire::encode(message::Welcome{
      own_ ? own_->job.terms().run_id : "", !own_ && !awaited_job_serves_store_.has_value(), GPULAUNCH_VERSION}));
  channel->limit_frames(wire::max_member_frame);
  if (hello->member != 0) {
    co_await serve_member(channel, *hello);
  } else {
    co_await serve_status(channel, *hello);
  }
  channel->close();
}

Async<> Server::serve_status(std::shared_ptr<Channel> channel, message::Hello hello) {
  std::vector<std::shared_ptr<Hosted>> asked;
  for (const auto& [id, hosted] : jobs_) {
    if (hello.with_stacks && (hello.run_id.empty() || id == hello.run_id)) asked.push_back(hosted);
  }
  for (const auto& hosted : asked) perform(*hosted, hosted->job.take_stacks(Clock::now()));
  for (const auto& hosted : asked) {
    while (hosted->job.is_taking_stacks()) co_await changed_.wait();
  }
  auto views = view(hello.run_id);
  for (auto& job : views) {
    if (!hello.with_stacks) job.stacks.reset();
  }
  channel->send_frame(wire::encode(views));
  co_await channel->read_exactly(1);
}

std::shared_ptr<Server::Hosted> Server::job_for(const message::Join& join, Channel& channel) {
  if (own_) return own_;
  auto terms = join.terms;
  if (awaited_job_serves_store_) {
    terms.server_host = host_name();
    terms.server_rank.reset();
    terms.server_is_standalone = !*awaited_job_serves_store_;
    return jobs_[terms.run_id] = own_ = std::make_shared<Hosted>(loop_, terms);
  }
  const auto known = jobs_.find(terms.run_id);
  if (known != jobs_.end() && (join.rejoin || !known->second->job.is_over())) return known->second;
  if (terms.run_id == unnamed_job) {
    refuse(channel, "this server has many jobs. Give yours a name with --rdzv-id");
  } else if (jobs_.size() >= max_jobs || terms.min_nodes < 1 || terms.max_nodes < terms.min_nodes ||
             terms.max_nodes > max_nodes_in_job || terms.spares < 0 || terms.spares > max_nodes_in_job ||
             terms.segment < 1 || terms.min_nodes % terms.segment != 0 || terms.max_nodes % terms.segment != 0) {
    refuse(channel, text("this server takes up to {} jobs, of 1 to {} nodes", max_jobs, max_nodes_in_job));
  } else {
    terms.server_host = host_name();
    terms.server_rank.reset();
    terms.release = GPULAUNCH_VERSION;
    terms.server_is_standalone = true;
    terms.host_command.clear();
    // Without one, nothing would say how long the nodes wait for us to restart.
    if (terms.lease_seconds <= 0) terms.lease_seconds = default_lease_seconds;
    log::info(text("job {}: {}", terms.run_id, join.rejoin ? "its nodes are coming back" : "its first node is here"));
    return jobs_[terms.run_id] = std::make_shared<Hosted>(loop_, terms);
  }
  return nullptr;
}

Async<> Server::serve_member(std::shared_ptr<Channel> channel, message::Hello hello) {
  auto incoming = co_await next_message(*channel);
  const auto* join = incoming ? std::get_if<message::Join>(&*incoming) : nullptr;
  if (join == nullptr) co_return;
  const auto hosted = job_for(*join, *channel);
  if (!hosted) {
    co_await channel->read_exactly(wire::max_member_frame);
    co_return;
  }
  const auto id = hello.member;
  auto& link = hosted->links[id];
  // A connection that its node has already given up can be the later one to get here.
  if (link.channel && link.dial >= hello.dial) co_return;
  if (link.channel) link.channel->reset();
  link = {channel, hello.dial};
  const std::function<bool()> is_current = [&] {
    return hosted->links.contains(id) && hosted->links[id].channel == channel;
  };
  while (incoming && is_current()) {
    perform(*hosted, hosted->job.receive(id, std::move(*incoming), Clock::now()));
    if (hosted->job.is_member(id)) channel->stay_open();
    incoming = co_await next_message(*channel);
  }
  if (!is_current()) co_return;
  hosted->links.erase(id);
  perform(*hosted, hosted->job.disconnect(id, channel->was_closed_by_peer() ? Disconnect::closed : Disconnect::broken,
                                          Clock::now()));
}

void Server::perform(Hosted& hosted, Actions actions) {
  const bool is_own = &hosted == own_.get();
  // Under --exec the entrypoint takes this port as soon as any node hears of the end.
  if (is_own && hosted.job.ended()) listeners_.clear();
  for (const auto& step : actions) {
    if (is_own && std::holds_alternative<action::JobIsFull>(step)) restrict_to_loopback(hosted);
    if (is_own && std::holds_alternative<action::ResetStore>(step)) store_.reset();
    if (is_own && std::holds_alternative<action::ReleasePort>(step)) listeners_.clear();
    if (is_own && std::holds_alternative<action::LookAtStore>(step))
      hosted.job.take_awaited_keys(store_.awaited_keys());
  }
  deliver(hosted, std::move(actions));
  if (const auto next = hosted.job.next_tick(); next < hosted.alarm_at) {
    hosted.alarm_at = next;
    hosted.alarm.set(next, [this, &hosted] {
      hosted.alarm_at = never;
      perform(hosted, hosted.job.tick(Clock::now()));
    });
  }
  if (!is_own && hosted.job.ended()) retire(hosted);
  changed_.notify();
}

// It is remembered for as long as a node that was cut off may ask for it.
void Server::retire(Hosted& hosted) {
  if (std::exchange(hosted.is_retired, true)) return;
  const auto& terms = hosted.job.terms();
  log::info(text("job {}: ended", terms.run_id));
  hosted.alarm.set(Clock::now() + from_seconds(terms.join_seconds + 2 * terms.lease_seconds),
                   [this, id = terms.run_id, address = &hosted] {
                     if (const auto known = jobs_.find(id); known != jobs_.end() && known->second.get() == address)
                       jobs_.erase(known);
                   });
}

// Telling every node of a large job is most of the server's work, so its cores share that.
void Server::deliver(Hosted& hosted, Actions actions) {
  std::vector<std::pair<Channel*, std::vector<message::ToAgent*>>> batches;
  std::unordered_map<MemberId, std::size_t> places;
  for (auto& step : actions) {
    auto* send = std::get_if<action::Send>(&step);
    const auto found = send != nullptr ? hosted.links.find(send->to) : hosted.links.end();
    if (found == hosted.links.end()) continue;
    auto& channel = *found->second.channel;
    if (std::holds_alternative<message::Lead>(send->message)) channel.limit_frames(wire::max_leader_frame);
    if (const auto* refusal = std::get_if<message::Refused>(&send->message)) turn_away(channel, refusal->reason);
    const auto [place, is_new] = places.try_emplace(send->to, batches.size());
    if (is_new) batches.push_back({&channel, {}});
    batches[place->second].second.push_back(&send->message);
  }
  count_in_parallel(batches.size(), [&](std::size_t place) {
    const auto& [channel, messages] = batches[place];
    for (auto* outgoing : messages) channel->write_frame(wire::encode(std::move(*outgoing)));
  });
  for (const auto& batch : batches) batch.first->go_on_writing();
}

// A loopback endpoint does not say where the other nodes are: many scripts name "localhost" on the first node alone.
// Only now is it known whether the job is on one machine.
void Server::restrict_to_loopback(const Hosted& hosted) {
  if (!listens_everywhere_) return;
  std::set<std::string> dialled;
  for (const auto& [id, link] : hosted.links) {
    if (hosted.job.is_member(id)) dialled.insert(link.channel->local_address());
  }
  if (!std::ranges::all_of(dialled, is_loopback_address)) return;
  listeners_.clear();
  for (const auto& address : dialled) listen(listen_on(address, port_));
}

std::vector<message::JobView> Server::view(const std::string& run_id) const {
  std::vector<message::JobView> views;
  for (const auto& [id, hosted] : jobs_) {
    if (run_id.empty() || id == run_id) views.push_back(hosted->job.view());
  }
  return views;
}

Async<int> Server::job_status() {
  while (!own_ || !own_->job.ended()) co_await changed_.wait();
  co_return own_->job.ending().value_or(message::End()).status;
}

Async<> Server::wait_for_end() {
  while (!own_->job.ended() && !own_->links.empty()) co_await changed_.wait();
}

Async<> Server::wait_for_agents_to_leave(Instant deadline) {
  listeners_.clear();
  while (!own_->links.empty() && Clock::now() < deadline) co_await changed_.wait(deadline);
}

}  // namespace gpulaunch
