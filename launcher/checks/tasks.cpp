#include "launcher/checks/tasks.hpp"

#include "launcher/net/connect.hpp"
#include "launcher/net/socket.hpp"

namespace gpulaunch {
namespace {

constexpr auto reach_resolve_time = 15s;
constexpr auto store_handshake_time = 30s;

Json read_offer(const std::string& payload) { return payload.empty() ? Json() : parse_json(payload); }

}  // namespace

Tasks::Tasks(Loop& loop, Node& node, SendToServer send, bool loopback_only, std::vector<Subnet> store_clients)
    : loop_(loop),
      node_(node),
      send_(std::move(send)),
      loopback_only_(loopback_only),
      running_(loop),
      freed_(loop),
      store_(loop, std::move(store_clients)) {}

Async<> Tasks::exclusively(Async<> work) {
  while (is_busy_) co_await freed_.wait();
  is_busy_ = true;
  const OnExit free([this] {
    is_busy_ = false;
    round_ = 0;
    freed_.notify();
  });
  co_await std::move(work);
}

Async<> Tasks::perform(message::Task task) {
  round_ = task.round;
  const PluginRunner::OnOffer offer = [this](const Json& value) { send_(message::Offer{round_, dump_json(value)}); };
  const auto report = co_await carry_out(task, offer);
  co_await throw_if_cancelled();
  send_(message::Result{task.round, report.halt, dump_json(report)});
}

Async<StepReport> Tasks::carry_out(message::Task task, PluginRunner::OnOffer on_offer) {
  auto order = parse_json(task.payload).get<Order>();
  StepReport report;
  auto& result = report.outcome.result;
  if (order.step == Step::measure) {
    const GroupPlace place{task.index, task.group_size};
    report = co_await measure(std::move(order), place, on_offer);
  } else if (order.step == Step::configure) {
    report.findings = co_await node_.configure(std::move(order.plans), order.setup);
    result = node_.differences();
  } else if (order.step == Step::adopt) {
    node_.adopt(order.setup);
  } else if (order.step == Step::diagnose) {
    const FailureInput failure{order.task.get<Failure>(), task.index == 0};
    report.findings = co_await node_.diagnose(failure);
    result = std::ranges::any_of(node_.plugins(), &PluginRunner::has_broken);
  } else if (order.step == Step::inspect) {
    co_await node_.survey_again();
    report.findings = node_.findings();
    result = Inspection{node_.info().facts.texts(), node_.audits()};
  } else if (order.step == Step::audit) {
    const auto audit = co_await node_.finish_audits();
    report.findings = audit.findings;
    result = audit.facts;
  } else if (order.step == Step::reserve_ports) {
    result = reserve_ports(order.serves_store, order.host);
  } else {
    report.findings = co_await reach(order.host, order.port != 0 ? order.port : server_port_);
  }
  report.findings = condense(std::move(report.findings));
  co_return report;
}

Async<StepReport> Tasks::measure(Order order, GroupPlace place, PluginRunner::OnOffer on_offer) {
  Measurement measurement{order.plugin, {std::move(order.task), place}, order.timeout, order.setup, order.label,
                          order.waiting};
  if (!order.exchange) on_offer = nullptr;
  auto answer = co_await node_.measure(std::move(measurement), std::move(on_offer));
  StepReport report;
  report.outcome = {answer.outcome, std::move(answer.reply.result), answer.problem};
  report.findings = std::move(answer.reply.findings);
  report.halt = answer.reply.halt || (order.exchange && answer.outcome == Outcome::failed);
  co_return report;
}

void Tasks::deliver(const message::Offers& offers) {
  if (offers.round != round_) return;
  node_.deliver({offers.complete, read_offer(offers.first), read_offer(offers.previous), read_offer(offers.next)});
}

void Tasks::halt(const message::Halt& halt) {
  if (halt.round == round_) node_.stop_measuring();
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
