#include "launcher/plugin/runner.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/process/probe.hpp"
#include "launcher/report/log.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t max_node_reply = 256U << 10U;
// A decision may hold a task or a plan for every node.
constexpr std::size_t max_decision_reply = 64U << 20U;

Reply read_reply(const CallOutcome& outcome) {
  const auto output = trim(outcome.output);
  if (output.empty()) {
    const auto last_words = last_lines(outcome.errors, 1);
    throw std::runtime_error(last_words.empty() ? "it printed nothing" : "it printed only to stderr: " + last_words);
  }
  Json json;
  try {
    json = parse_json(output);
  } catch (const std::exception&) {
    throw std::runtime_error(text("it is not one JSON value, and begins: {}", output.substr(0, 80)));
  }
  return json.get<Reply>();
}

}  // namespace

PluginRunner::PluginRunner(Loop& loop, Reaper& reaper, PluginSpec spec, const BuiltinPlugin* builtin,
                           double default_timeout)
    : loop_(loop),
      reaper_(reaper),
      spec_(std::move(spec)),
      builtin_(builtin),
      timeout_(spec_.timeout.value_or(default_timeout)),
      hooks_(builtin != nullptr ? collect(builtin->handlers, &HookHandler::hook) : std::vector{Hook::describe}) {}

bool PluginRunner::has_hook(Hook hook) const { return has(hooks_, hook); }

Finding PluginRunner::breakage(const std::string& kind, const std::string& what, const std::string& node) const {
  return {text("{}.plugin_{}", name(), kind), spec_.required ? Severity::error : Severity::warning,
          text("plugin {} {}", name(), what),
          builtin_ != nullptr
              ? "raise --check-timeout if this machine is slow; otherwise please report it"
              : text("mend {}, or leave it out of `plugins` in the configuration", spec_.command.front()),
          node};
}

Async<Answer> PluginRunner::call(Request& request, std::function<void(const Json&)> on_offer) {
  Answer answer;
  if (!has_hook(request.hook)) co_return answer;
  request.settings = spec_.settings;
  if (request.timeout == 0) request.timeout = timeout_;
  const auto started = Clock::now();
  const auto* handler = builtin_ != nullptr ? find_by(builtin_->handlers, &HookHandler::hook, request.hook) : nullptr;
  try {
    if (handler != nullptr && handler->pure != nullptr) {
      answer.reply = handler->pure(request);
    } else {
      answer = co_await call_program(request, std::move(on_offer));
    }
    validate_reply(answer.reply, name(), request);
    if (request.hook == Hook::describe && answer.outcome == Outcome::ok) learn_hooks(answer.reply);
  } catch (const std::exception& error) {
    answer = {Outcome::failed, text("gave a bad reply ({})", json_problem(error))};
  }
  log::debug(text("{}: {} {} took {:.3f} s", request.node.host, name(), name_of(request.hook),
                  to_seconds(Clock::now() - started)));
  if (answer.outcome == Outcome::failed || answer.outcome == Outcome::timed_out) {
    answer.reply.findings = {breakage(answer.outcome == Outcome::failed ? "failed" : "timeout",
                                      text("in {} {}", name_of(request.hook), answer.problem), request.node.host)};
    // A measurement may fail for what it measures, and is tried again with other partners. An audit may fail
    // on one node after the others have been configured.
    if (request.hook != Hook::measure && request.hook != Hook::audit)
      std::erase_if(hooks_, [](Hook hook) { return hook != Hook::cleanup; });
  }
  co_return answer;
}

Async<Answer> PluginRunner::call_program(const Request& request, std::function<void(const Json&)> on_offer) {
  Call call(loop_, reaper_, {.argv = builtin_ != nullptr ? probe_command(name()) : spec_.command, .env = request.env},
            request.hook == Hook::decide ? max_decision_reply : max_node_reply);
  call.send(dump_json(request) + '\n', !on_offer);
  if (on_offer) {
    call.on_first_line([on_offer](const std::string& line) {
      try {
        on_offer(parse_json(line).at("exchange"));
        return true;
      } catch (const std::exception&) {
        return false;  // the reply itself, or the start of it
      }
    });
  }
  auto& running = request.hook == Hook::audit ? auditing_ : running_;
  running = &call;
  const auto outcome = co_await call.wait(
      Clock::now() + from_seconds(request.timeout + (builtin_ != nullptr ? probe_margin_seconds : 0)));
  running = nullptr;
  // A second copy would only get stuck beside the first.
  if (outcome.stuck_pid != 0) hooks_.clear();

  Answer answer;
  if (const auto trouble = describe_trouble(outcome, request.timeout)) {
    answer = {outcome.end == CallOutcome::End::timed_out ? Outcome::timed_out : Outcome::failed, *trouble};
    if (outcome.end == CallOutcome::End::stopped) answer.outcome = Outcome::stopped;
  } else {
    answer.reply = read_reply(outcome);
  }
  co_return answer;
}

void PluginRunner::learn_hooks(const Reply& reply) {
  if (!has(reply.protocols, plugin_protocol)) {
    throw std::runtime_error(text("its `protocols` does not list {}, which this gpulaunch speaks", plugin_protocol));
  }
  // A plugin written for a later release may know hooks that this one does not.
  for (const auto& hook : reply.hooks) {
    if (const auto known = enum_named<Hook>(hook)) add_once(hooks_, *known);
  }
}

void PluginRunner::deliver(const Exchanged& exchanged) {
  if (running_ != nullptr) running_->send(dump_json(exchanged) + '\n', true);
}

void PluginRunner::stop(bool audit_too) {
  if (auditing_ != nullptr && audit_too) auditing_->stop();
  if (running_ != nullptr) running_->stop();
}

}  // namespace gpulaunch
