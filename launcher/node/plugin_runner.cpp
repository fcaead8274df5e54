#include "launcher/node/plugin_runner.hpp"

#include <csignal>
#include "launcher/base/log.hpp"
#include "launcher/base/threads.hpp"
#include "launcher/node/replies.hpp"
#include "launcher/process/probe.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t max_node_reply = 256U << 10U;
// A decision may hold a task or a plan for every node.
constexpr std::size_t max_decision_reply = 64U << 20U;
// Well below what the launcher reads, since it wraps parts of a reply in its own messages.
constexpr int max_reply_depth = 100;
constexpr int most_replies_a_second = 100;

Json parse_reply(const CallOutcome& outcome) {
  const auto output = trim(outcome.output);
  if (output.empty()) {
    const auto last_line = last_lines(outcome.errors, 1);
    throw std::runtime_error(last_line.empty() ? "it printed nothing" : "it printed only to stderr: " + last_line);
  }
  try {
    return parse_json(output, max_reply_depth);
  } catch (const std::exception&) {
    throw std::runtime_error(text("it is not one JSON value, and begins: {}", output.substr(0, 80)));
  }
}

// Nothing for a hook that needs a probe.
template <class AnyRequest>
std::optional<typename AnyRequest::Reply> answer_purely(const BuiltinPlugin& plugin, const AnyRequest& request) {
  if constexpr (AnyRequest::hook == Hook::decide) {
    return plugin.decide(request);
  } else if constexpr (AnyRequest::hook == Hook::configure) {
    return plugin.configure(request);
  } else if constexpr (AnyRequest::hook == Hook::inspect) {
    if (plugin.inspect_is_pure == nullptr || !plugin.inspect_is_pure(request)) return std::nullopt;
    return plugin.inspect(request);
  } else if constexpr (AnyRequest::hook == Hook::diagnose) {
    if (plugin.explain_failure == nullptr) return std::nullopt;
    // Every node would find the same, so each console gets it once.
    auto finding = request.failure && request.reports_failure ? plugin.explain_failure(request) : std::nullopt;
    if (!finding) return FindingsReply();
    finding->node = request.failure->host;
    return FindingsReply{{std::move(*finding)}};
  } else {
    return std::nullopt;
  }
}

}  // namespace

PluginRunner::PluginRunner(Loop& loop, Reaper& reaper, PluginSpec spec, const BuiltinPlugin* builtin,
                           const CheckSettings& settings)
    : loop_(loop),
      reaper_(reaper),
      spec_(std::move(spec)),
      builtin_(builtin),
      policy_(settings.policy),
      timeout_(spec_.timeout.value_or(settings.timeout_seconds)),
      hooks_(builtin != nullptr ? builtin->hooks() : std::vector{Hook::describe}) {}

bool PluginRunner::has_hook(Hook hook) const {
  // A second copy would only get stuck beside the first.
  return has(hooks_, hook) && stuck_pid_ == 0 && (!is_left_out_ || hook == Hook::cleanup);
}

std::optional<Finding> PluginRunner::restore(const std::string& node) {
  if (stuck_pid_ != 0 && ::kill(stuck_pid_, 0) == 0)
    return skipped(text("is left out here, since its pid {} is still stuck", stuck_pid_), node);
  stuck_pid_ = 0;
  has_broken_ = is_left_out_ = false;
  return std::nullopt;
}

Finding PluginRunner::breakage(Outcome outcome, const std::string& what, const std::string& node) const {
  return {text("{}.plugin_{}", name(), outcome == Outcome::timed_out ? "timeout" : "failed"),
          spec_.required ? Severity::error : Severity::warning, text("plugin {} {}", name(), what),
          builtin_ != nullptr
              ? "raise --check-timeout if this machine is slow; otherwise please report it"
              : text("mend {}, or leave it out of `plugins` in the configuration", spec_.command.front()),
          node};
}

Finding PluginRunner::skipped(const std::string& what, const std::string& node) const {
  return {name() + ".plugin_skipped", Severity::skipped, text("plugin {} {}", name(), what), "", node};
}

template <Hook Which, class Reply, class... Inputs>
Async<Answer<Reply>> PluginRunner::call(HookRequest<Which, Reply, Inputs...>& request, OnOffer on_offer) {
  Answer<Reply> answer;
  if (!has_hook(Which)) co_return answer;
  request.settings = spec_.settings;
  if (request.timeout == 0) request.timeout = timeout_;
  const auto accept = [&](Reply reply) {
    finish_findings(reply.findings, Which == Hook::decide ? "" : request.node.host);
    if constexpr (Which == Hook::decide) validate_decision(reply, request.nodes.size());
    if constexpr (std::is_same_v<Reply, ChangesReply>) validate_changes(reply.changes);
    if constexpr (Which == Hook::describe) validate_protocols(reply.protocols);
    answer.reply = std::move(reply);
  };
  Steps steps;
  steps.begin = [&]() -> std::optional<std::string> {
    auto reply = builtin_ != nullptr ? answer_purely(*builtin_, request) : std::nullopt;
    if (!reply) return dump_json(request.write());
    accept(std::move(*reply));
    return std::nullopt;
  };
  steps.take_reply = [&](const Json& reply) { accept(reply.get<Reply>()); };
  const auto result = co_await run(Which, request, steps, std::move(on_offer));
  answer.outcome = result.outcome;
  answer.problem = result.problem;
  if (result.outcome == Outcome::failed || result.outcome == Outcome::timed_out)
    answer.reply = Reply{record_failure(Which, result, request.node.host)};
  if constexpr (Which == Hook::describe) learn_hooks(answer.reply);
  policy_.apply(answer.reply.findings);
  co_return answer;
}

template Async<Answer<DescribeReply>> PluginRunner::call(DescribeRequest&, OnOffer);
template Async<Answer<ChangesReply>> PluginRunner::call(PrepareRequest&, OnOffer);
template Async<Answer<FactsReply>> PluginRunner::call(InspectRequest&, OnOffer);
template Async<Answer<FactsReply>> PluginRunner::call(AuditRequest&, OnOffer);
template Async<Answer<DecideReply>> PluginRunner::call(DecideRequest&, OnOffer);
template Async<Answer<MeasureReply>> PluginRunner::call(MeasureRequest&, OnOffer);
template Async<Answer<ChangesReply>> PluginRunner::call(ConfigureRequest&, OnOffer);
template Async<Answer<FindingsReply>> PluginRunner::call(DiagnoseRequest&, OnOffer);
template Async<Answer<FindingsReply>> PluginRunner::call(CleanupRequest&, OnOffer);

Async<NodeResult> PluginRunner::run(Hook hook, const Request& request, Steps steps, OnOffer on_offer) {
  const auto started = Clock::now();
  NodeResult result;
  std::optional<std::string> input;
  CallOutcome outcome;
  const auto blaming_the_plugin = [&result](const std::function<void()>& step) {
    return std::function<void()>([&result, step] {
      try {
        step();
      } catch (const std::bad_alloc&) {
        throw;
      } catch (const std::exception& error) {
        result = {Outcome::failed, {}, text("gave a bad reply ({})", json_problem(error))};
      }
    });
  };
  const auto begin = blaming_the_plugin([&] { input = steps.begin(); });
  const auto take_reply = blaming_the_plugin([&] {
    const auto reply = parse_reply(outcome);
    steps.take_reply(reply);
    // In protocol 1, any reply may have them. They are checked even where they do nothing.
    std::vector<Change> changes;
    read_json_field(reply, "changes", changes);
    validate_changes(changes);
  });

  co_await perform(hook, begin);
  try {
    if (input) outcome = co_await run_program(hook, request, std::move(*input), std::move(on_offer));
  } catch (const std::system_error& error) {
    result = {Outcome::failed, {}, text("could not be run: {}", as_launch_error(error).what())};
    co_return result;
  }
  if (const auto trouble = describe_trouble(outcome, request.timeout)) {
    result = {outcome.end == CallOutcome::End::timed_out ? Outcome::timed_out : Outcome::failed, {}, *trouble};
    if (outcome.end == CallOutcome::End::stopped) result.outcome = Outcome::stopped;
  } else if (input) {
    co_await perform(hook, take_reply);
  }
  log::debug(
      text("{}: {} {} took {:.3f} s", request.node.host, name(), name_of(hook), to_seconds(Clock::now() - started)));
  co_return result;
}

// Only a decision grows with the job. The other hooks' steps take less time than a change of thread does.
Async<> PluginRunner::perform(Hook hook, std::function<void()> step) {
  if (hook == Hook::decide) co_return co_await compute(loop_, std::move(step));
  step();
}

Command PluginRunner::command_for(const Request& request) const {
  return {.argv = builtin_ != nullptr ? probe_command(name()) : spec_.command, .env = request.env};
}

Async<> PluginRunner::monitor(MonitorRequest request, Publish publish) {
  if (builtin_ != nullptr && !builtin_->needs_monitor(request)) co_return;
  request.settings = spec_.settings;
  std::string problem;
  try {
    Call call(loop_, reaper_, command_for(request), max_node_reply);
    call.send(dump_json(request.write()) + '\n', true);
    call.on_line([&, second = Instant(), replies = 0](const std::string& line) mutable {
      if (Clock::now() > second + 1s) std::tie(second, replies) = std::pair(Clock::now(), 0);
      try {
        if (++replies > most_replies_a_second) throw std::runtime_error("they come too fast");
        if (trim(line).empty()) return true;
        auto reply = parse_json(line, max_reply_depth).get<MonitorReply>();
        finish_findings(reply.findings, request.node.host);
        policy_.apply(reply.findings);
        publish(reply);
      } catch (const std::exception& error) {
        problem = text("gave a bad reply ({})", json_problem(error));
        call.stop();
      }
      return problem.empty();
    });
    const auto outcome = co_await call.wait(never);
    if (outcome.stuck_pid != 0) stuck_pid_ = outcome.stuck_pid;
    if (problem.empty()) problem = describe_trouble(outcome, 0).value_or("");
  } catch (const std::system_error& error) {
    problem = text("could not be run: {}", error.what());
  }
  co_await throw_if_cancelled();
  if (problem.empty()) co_return;
  MonitorReply last{{skipped("no longer monitors here, since it " + problem, request.node.host)}};
  policy_.apply(last.findings);
  publish(last);
}

Async<CallOutcome> PluginRunner::run_program(Hook hook, const Request& request, std::string input, OnOffer on_offer) {
  Call call(loop_, reaper_, command_for(request), hook == Hook::decide ? max_decision_reply : max_node_reply);
  call.send(input + '\n', !on_offer);
  if (on_offer) {
    call.on_line([on_offer, has_offered = false](const std::string& line) mutable {
      try {
        if (std::exchange(has_offered, true)) return false;
        on_offer(parse_json(line, max_reply_depth).at("exchange"));
        return true;
      } catch (const std::exception&) {
        return false;  // the reply itself, or the start of it
      }
    });
  }
  if (hook == Hook::measure) measurement_ = &call;
  const OnExit forget([&] { measurement_ = measurement_ == &call ? nullptr : measurement_; });
  auto outcome = co_await call.wait(Clock::now() +
                                    from_seconds(request.timeout + (builtin_ != nullptr ? probe_margin_seconds : 0)));
  if (outcome.stuck_pid != 0) stuck_pid_ = outcome.stuck_pid;
  co_return outcome;
}

void PluginRunner::finish_findings(Findings& findings, const std::string& node) const {
  validate_findings(findings, name(), node);
  for (auto& finding : findings) {
    if (finding.severity == Severity::error && !finding.certainty)
      finding.certainty = builtin_ != nullptr ? Certainty::suspicion : Certainty::proof;
  }
}

Findings PluginRunner::record_failure(Hook hook, const NodeResult& failure, const std::string& node) {
  Findings findings{breakage(failure.outcome, text("in {} {}", name_of(hook), failure.problem), node)};
  // A measurement may fail for what it measures, and is tried again with other partners.
  has_broken_ = has_broken_ || hook != Hook::measure || stuck_pid_ != 0;
  // The later hooks build on these.
  is_left_out_ = is_left_out_ || hook <= Hook::inspect;
  Strings left_out;
  for (const auto later : hooks_) {
    if (later > hook && !has_hook(later)) left_out.emplace_back(name_of(later));
  }
  if (!left_out.empty())
    findings.push_back(skipped(text("does not run {} here, since it broke", join(left_out, ", ")), node));
  return findings;
}

void PluginRunner::learn_hooks(const DescribeReply& reply) {
  // A plugin written for a later release may know hooks that this one does not.
  for (const auto& hook : reply.hooks) {
    if (const auto known = enum_named<Hook>(hook)) add_once(hooks_, *known);
  }
}

void PluginRunner::deliver(const Exchanged& exchanged) {
  if (measurement_ != nullptr) measurement_->send(dump_json(exchanged) + '\n', true);
}

void PluginRunner::stop_measuring() {
  if (measurement_ != nullptr) measurement_->stop();
}

}  // namespace gpulaunch
