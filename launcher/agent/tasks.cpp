#include "launcher/agent/tasks.hpp"

#include "launcher/base/socket.hpp"
#include "launcher/rendezvous/dial.hpp"

namespace gpulaunch {
namespace {

constexpr auto reach_resolve_time = 15s;
constexpr auto store_handshake_time = 30s;

Json read_offer(const std::string& payload) { return payload.empty() ? Json() : parse_json(payload); }

}  // namespace

Tasks::Tasks(Loop& loop, Node& node, Send send, const ServerLink& link, bool loopback_only,
             std::vector<Subnet> store_clients)
    : loop_(loop),
      node_(node),
      send_(std::move(send)),
      link_(link),
      loopback_only_(loopback_only),
      released_(loop),
      store_(loop, std::move(store_clients)) {}

Async<> Tasks::hold() {
  while (held_) co_await released_.wait();
  held_ = true;
}

void Tasks::release() {
  held_ = false;
  released_.notify();
}

void Tasks::abandon() {
  ++generation_;
  if (std::exchange(round_, 0) != 0) node_.halt();
}

Async<> Tasks::perform(message::Task task, int generation) {
  co_await hold();
  if (generation == generation_) {
    round_ = task.round;
    const std::function<void(const Json&)> offer = [this](const Json& value) {
      send_(message::Offer{round_, dump_json(value)});
    };
    const auto report = co_await carry_out(task, offer);
    round_ = 0;
    if (generation == generation_) send_(message::Result{task.round, report.halt, dump_json(report)});
  }
  release();
}

Async<StepReport> Tasks::carry_out(message::Task task, std::function<void(const Json&)> on_offer) {
  auto order = parse_json(task.payload).get<Order>();
  StepReport report;
  if (order.step == Step::measure) {
    const GroupPlace place{task.index, task.group_size};
    report = co_await node_.measure(std::move(order), place, on_offer);
  } else if (order.step == Step::configure) {
    report.findings = co_await node_.configure(std::move(order.plans));
  } else if (order.step == Step::diagnose) {
    report.findings = co_await node_.diagnose(order.task, task.index == 0);
  } else if (order.step == Step::audit) {
    report = co_await node_.finish_audits();
  } else if (order.step == Step::reserve_ports) {
    report.outcome.result = reserve_ports(order.serves_store, order.host);
  } else {
    report.findings = co_await reach(order.host, order.port != 0 ? order.port : link_.port());
  }
  report.findings = condense(std::move(report.findings));
  co_return report;
}

void Tasks::deliver(const message::Offers& offers) {
  if (offers.round != round_) return;
  node_.deliver({offers.complete, read_offer(offers.first), read_offer(offers.previous), read_offer(offers.next)});
}

void Tasks::halt(const message::Halt& halt) {
  if (halt.round == round_) node_.halt();
}

ReservedPorts Tasks::reserve_ports(bool serves_store, const std::string& host) {
  const std::string address = loopback_only_ && host.empty() ? "127.0.0.1" : host;
  reserved_.clear();
  reserved_.push_back(serves_store ? listen_on(address, 0) : bind_socket(address, 0));
  reserved_.push_back(bind_socket(address, 0));
  reserved_.push_back(listen_on(address, 0));
  const ReservedPorts ports{local_port(reserved_[0]), local_port(reserved_[1]), local_port(reserved_[2])};
  if (!serves_store) return ports;
  store_.reset();
  store_listener_.emplace(loop_, std::move(reserved_[0]), [this](Tcp::socket client) {
    store_.serve(std::move(client), Clock::now() + store_handshake_time);
  });
  return ports;
}

Async<Findings> Tasks::reach(std::string host, int port) {
  const auto addresses = co_await resolve_host(loop_, host, Clock::now() + reach_resolve_time);
  auto connection = co_await connect_to(loop_, addresses, port);
  // One lost connection attempt proves nothing.
  if (!connection.channel) connection = co_await connect_to(loop_, addresses, port);
  Findings findings;
  if (!connection.channel) {
    findings.push_back(
        {"launcher.master_unreachable", Severity::error,
         text("cannot connect to {}, which would be the workers' MASTER_ADDR: {}", host, connection.problem),
         "give that node a --local-addr that the others can reach", node_.info().host});
  }
  co_return findings;
}

}  // namespace gpulaunch
