#include "launcher/agent/tasks.hpp"

#include "launcher/base/socket.hpp"
#include "launcher/rendezvous/dial.hpp"

namespace gpulaunch {
namespace {

constexpr auto reach_resolve_time = 15s;

Json read_offer(const std::string& payload) { return payload.empty() ? Json() : parse_json(payload); }

}  // namespace

Tasks::Tasks(Loop& loop, Node& node, Send send, const ServerLink& link, bool loopback_only)
    : loop_(loop), node_(node), send_(std::move(send)), link_(link), loopback_only_(loopback_only) {}

Async<> Tasks::perform(message::Task task) {
  round_ = task.round;
  auto order = parse_json(task.payload).get<Order>();
  StepReport report;
  if (order.step == Step::measure) {
    const GroupPlace place{task.index, task.group_size};
    const std::function<void(const Json&)> offer = [this](const Json& value) {
      send_(message::Offer{round_, dump_json(value)});
    };
    report = co_await node_.measure(std::move(order), place, offer);
  } else if (order.step == Step::configure) {
    report.findings = co_await node_.configure(std::move(order.plans));
  } else if (order.step == Step::reserve_ports) {
    report.outcome.result = reserve_ports();
  } else {
    report.findings = co_await reach(order.host, order.port != 0 ? order.port : link_.port());
  }
  report.findings = condense(std::move(report.findings));
  round_ = 0;
  send_(message::Result{task.round, report.halt, dump_json(report)});
}

void Tasks::deliver(const message::Offers& offers) {
  if (offers.round != round_) return;
  node_.deliver({offers.complete, read_offer(offers.first), read_offer(offers.previous), read_offer(offers.next)});
}

void Tasks::halt(const message::Halt& halt) {
  if (halt.round == round_) node_.halt();
}

ReservedPorts Tasks::reserve_ports() {
  const std::string address = loopback_only_ ? "127.0.0.1" : "";
  reserved_.clear();
  reserved_.push_back(bind_socket(address, 0));
  reserved_.push_back(bind_socket(address, 0));
  reserved_.push_back(listen_on(address, 0));
  return {local_port(reserved_[0]), local_port(reserved_[1]), local_port(reserved_[2])};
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
