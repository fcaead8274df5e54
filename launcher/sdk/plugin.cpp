#include "launcher/sdk/plugin.hpp"

#include "launcher/process/probe.hpp"

namespace gpulaunch {

std::vector<Hook> BuiltinPlugin::hooks() const {
  std::vector<Hook> all;
  if (prepare != nullptr) all.push_back(Hook::prepare);
  if (inspect != nullptr) all.push_back(Hook::inspect);
  if (audit != nullptr) all.push_back(Hook::audit);
  if (decide != nullptr) all.push_back(Hook::decide);
  if (measure != nullptr) all.push_back(Hook::measure);
  if (configure != nullptr) all.push_back(Hook::configure);
  if (diagnose != nullptr || explain_failure != nullptr) all.push_back(Hook::diagnose);
  if (monitor != nullptr) all.push_back(Hook::monitor);
  return all;
}

void BuiltinPlugin::serve() const {
  auto agent = JsonLines::standard();
  const auto request = agent.receive().value_or(Json());
  const auto hook = request.at("hook").get<Hook>();
  const Exchange exchange = [&](const Json& offer) {
    agent.send({{"exchange", offer}});
    return agent.receive().value_or(Json::object()).get<Exchanged>();
  };
  if (hook == Hook::prepare && prepare != nullptr) return agent.send(prepare(PrepareRequest::read(request)));
  if (hook == Hook::inspect && inspect != nullptr) return agent.send(inspect(InspectRequest::read(request)));
  if (hook == Hook::audit && audit != nullptr) return agent.send(audit(AuditRequest::read(request)));
  if (hook == Hook::measure && measure != nullptr) return agent.send(measure(MeasureRequest::read(request), exchange));
  if (hook == Hook::diagnose && diagnose != nullptr) return agent.send(diagnose(DiagnoseRequest::read(request)));
  if (hook == Hook::monitor && monitor != nullptr)
    return monitor(MonitorRequest::read(request), [&](const MonitorReply& reply) { agent.send(reply); });
  throw std::runtime_error("no such hook");
}

}  // namespace gpulaunch
