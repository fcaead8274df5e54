#include "launcher/plugin/plugin.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/process/probe.hpp"

namespace gpulaunch {

Reply about_the_failure(const Request& request, std::optional<Finding> finding) {
  if (!finding || !request.reports_failure) return {};
  finding->node = request.failure.value("host", "");
  return {.findings = {std::move(*finding)}};
}

void serve_plugin(const BuiltinPlugin& plugin) {
  auto agent = JsonLines::standard();
  const auto request = agent.receive().value_or(Json()).get<Request>();
  const auto* handler = find_by(plugin.handlers, &HookHandler::hook, request.hook);
  if (handler == nullptr || handler->in_probe == nullptr) throw std::runtime_error("no such hook");
  agent.send(handler->in_probe(request, [&](const Json& offer) {
    agent.send({{"exchange", offer}});
    return agent.receive().value_or(Json::object()).get<Exchanged>();
  }));
}

}  // namespace gpulaunch
