#include "plugins/health/investigation.hpp"

#include "launcher/sdk/values.hpp"
#include "plugins/health/trials.hpp"
#include "plugins/health/workarounds.hpp"
#include "plugins/libs/tcp_ring.hpp"

namespace gpulaunch::health {
namespace {

bool is_on_gpus(const PluginRound& round) { return round.groups.front().tasks.front().contains("gpus"); }

DecideReply ask_for(PluginRound round, std::string label) {
  DecideReply reply;
  round.label = std::move(label);
  reply.round = std::move(round);
  return reply;
}

// Follows up one test of the whole job, over NCCL or over TCP.
class FollowUp {
 public:
  FollowUp(const DecideRequest& request, Rounds rounds)
      : request_(request),
        on_gpus_(is_on_gpus(rounds.front())),
        hosts_(hosts_of(request.nodes)),
        later_(rounds.subspan(1)),
        whole_(read(rounds.front(), 0)) {}

  DecideReply run() {
    reply_.findings = whole_.findings;
    reply_.summary = whole_.summary;
    reply_.details = whole_.details;
    const bool has_culprit = find_by(whole_.findings, &Finding::severity, Severity::error) != nullptr;
    if (has_culprit || whole_.skipped) return std::move(reply_);
    if (failed() && !is_worth_tracing()) {
      append(reply_.findings, whole_.suspicions);
      return std::move(reply_);
    }
    if (failed() && on_gpus_) {
      if (later_.empty()) return ask_for(make_round(hosts_), "each host by itself");
      if (judge_hosts_alone()) return std::move(reply_);
      later_ = later_.subspan(1);
    }
    if (hosts_.size() > 1 && (failed() || stands_out() || tries_all_pairs())) {
      if (const auto pairs = inquire_in_pairs(); !pairs.empty())
        return ask_for(make_round(pairs), counted(std::ssize(pairs), "pair") + " of hosts");
    }
    if (failed() && !explained_) report_unexplained();
    if (!on_gpus_) hold_links_to_floor();
    if (request_.job.command == Mode::doctor && hosts_.size() > 1) add_link_details();
    return std::move(reply_);
  }

 private:
  [[nodiscard]] bool failed() const { return !whole_.suspicions.empty(); }
  [[nodiscard]] const std::string& name_of(int host) const { return request_.nodes[hosts_[host].front()].host; }
  [[nodiscard]] std::string names_of(const std::vector<int>& hosts) const {
    return abbreviate(collect(hosts, [&](int host) { return name_of(host); }), 4);
  }
  [[nodiscard]] double setting(const char* name) const { return request_.settings.at(name).get<double>(); }
  // Between nodes of one machine, a rate only says who had the processor.
  [[nodiscard]] bool has_network() const { return !contains(name_of(0), "#") && name_of(0) != name_of(1); }
  [[nodiscard]] bool tries_all_pairs() const {
    return request_.job.check == CheckLevel::full && hosts_.size() > 2 && has_network();
  }

  [[nodiscard]] Trial read(const PluginRound& round, std::size_t group) const {
    return on_gpus_ ? read_collective(request_, round.groups[group], round.timeout.value_or(request_.timeout))
                    : read_exchange(request_, round.groups[group]);
  }

  [[nodiscard]] PluginRound make_round(const Groups& groups) const {
    return (on_gpus_ ? collective_round : exchange_round)(request_, groups, Scope::part);
  }

  [[nodiscard]] bool is_worth_tracing() const {
    if (!whole_.timeouts_only) return hosts_.size() >= 3 && !is_one_gpus_own();
    // Each try at a hang is a long wait, and is wasted on a job that will start in any case.
    return !on_gpus_ || (hosts_.size() > 1 && !request_.inventory.script.steers_nccl());
  }

  // Bad input to an all-reduce would have reached every rank.
  [[nodiscard]] bool is_one_gpus_own() const {
    return on_gpus_ && whole_.suspicions.size() == 1 && whole_.suspicions.front().id == "health.wrong_values";
  }

  [[nodiscard]] InquiryTerms terms() const {
    InquiryTerms terms{static_cast<int>(hosts_.size()), tries_all_pairs(),
                       has_network() ? setting("straggler_ratio") : 0};
    if (on_gpus_)
      terms.domains =
          collect(hosts_, [&](const Group& host) { return facts_of(request_.nodes[host.front()]).nvlink_domain; });
    return terms;
  }

  [[nodiscard]] bool stands_out() const { return ring_has_straggler(terms(), whole_.neighbour_rates); }

  static const Finding& first_failure(const Trial& trial) {
    return trial.suspicions.empty() ? *find_by(trial.findings, &Finding::severity, Severity::error)
                                    : trial.suspicions.front();
  }

  // The whole job's account of a host is the better one: it has the job's own rank numbers.
  [[nodiscard]] Finding evidence_against(int host, const Finding& from_part) const {
    const auto* own = on_gpus_ ? find_by(whole_.suspicions, &Finding::node, name_of(host)) : nullptr;
    auto finding = own != nullptr && own->id == from_part.id ? *own : from_part;
    if (!finding.node.empty() && finding.node != name_of(host))
      finding.message = text("{} {}", finding.node, on_gpus_ ? "says that " + finding.message : finding.message);
    finding.node = name_of(host);
    return finding;
  }

  bool judge_hosts_alone() {
    Findings failures;
    for (int host = 0; host < std::ssize(hosts_); ++host) {
      const auto trial = read(later_.front(), host);
      if (trial.outcome() == PairOutcome::fails) failures.push_back(evidence_against(host, first_failure(trial)));
    }
    if (failures.size() == hosts_.size() && hosts_.size() > 1) {
      suspect_the_configuration(failures.front(), "Every host fails by itself too");
      return true;
    }
    for (auto& finding : failures) finding.message += hosts_.size() > 1 ? ". This host fails by itself too" : "";
    append(reply_.findings, failures);
    return !failures.empty();
  }

  void suspect_the_configuration(Finding example, const std::string& why) {
    example.message = text("{}{}. {}, so suspect the configuration and not a node",
                           example.node.empty() || on_gpus_ ? "" : example.node + " ", example.message, why);
    example.node.clear();
    reply_.findings.push_back(std::move(example));
    explained_ = true;
  }

  // The groups to test next; none when the findings are made.
  Groups inquire_in_pairs() {
    std::vector<int> host_of(request_.nodes.size());
    for (int host = 0; host < std::ssize(hosts_); ++host) {
      for (const int node : hosts_[host]) host_of[node] = host;
    }
    for (const auto& round : later_) {
      auto& tests = tests_.emplace_back();
      for (std::size_t group = 0; group < round.groups.size(); ++group) {
        const auto trial = read(round, group);
        const auto& nodes = round.groups[group].nodes;
        tests.push_back({{host_of[nodes.front()], host_of[nodes.back()]}, trial.outcome(), trial.bits_per_second});
        if (trial.outcome() == PairOutcome::fails) failures_.emplace_back(tests.back().hosts, first_failure(trial));
      }
    }
    const auto step = inquire(terms(), tests_);
    if (step.next.empty()) report(step);
    return collect(step.next, [&](const Pair& pair) {
      auto nodes = hosts_[pair.first];
      append(nodes, hosts_[pair.second]);
      return nodes;
    });
  }

  static bool is_between(const Pair& pair, int a, std::optional<int> b) {
    return (pair.first == a && b.value_or(pair.second) == pair.second) ||
           (pair.second == a && b.value_or(pair.first) == pair.first);
  }

  [[nodiscard]] const Finding& failure_between(int a, std::optional<int> b = std::nullopt) const {
    return std::ranges::find_if(failures_, [&](const auto& failure) { return is_between(failure.first, a, b); })
        ->second;
  }

  [[nodiscard]] double best_rate_between(int a, std::optional<int> b = std::nullopt) const {
    double best = 0;
    for (const auto& round : tests_) {
      for (const auto& test : round) best = is_between(test.hosts, a, b) ? std::max(best, test.bits_per_second) : best;
    }
    return best;
  }

  void report(const InquiryStep& step) {
    if (step.all_fail) {
      suspect_the_configuration(failures_.front().second, "Every pair of hosts that was tried fails");
      return;
    }
    auto& findings = reply_.findings;
    for (const int host : step.dead.hosts) {
      std::vector<int> partners;
      for (const auto& [pair, finding] : failures_) {
        const int other = pair.first + pair.second - host;
        if (is_between(pair, host, std::nullopt) && !has(step.dead.hosts, other)) add_once(partners, other);
      }
      auto& finding = findings.emplace_back(evidence_against(host, failure_between(host, partners.front())));
      finding.message =
          text("this node fails with {}, which work with others: {}", names_of(partners), finding.message);
    }
    for (const auto& [a, b] : step.dead.links) {
      auto& finding = findings.emplace_back(failure_between(a, b));
      finding.message = text("the link between {} and {} fails, {}: {}{}", name_of(a), name_of(b),
                             hosts_.size() == 2 ? "and with two hosts there is no telling whose fault it is"
                                                : "though each works with others",
                             finding.node.empty() || on_gpus_ ? "" : finding.node + " ", finding.message);
      finding.node.clear();
    }
    if (!step.dead.unsettled.empty() && hosts_.size() > 2) {
      const auto& example = failure_between(step.dead.unsettled.front());
      findings.push_back({"health.cannot_tell", example.severity,
                          text("{} worked with no partner, but met too few that work to be blamed: {}",
                               names_of(step.dead.unsettled), example.message),
                          example.fix, "", example.certainty});
    }
    explained_ =
        !step.dead.hosts.empty() || !step.dead.links.empty() || (!step.dead.unsettled.empty() && hosts_.size() > 2);
    report_slow(step);
  }

  void report_slow(const InquiryStep& step) {
    const auto all = terms();
    const auto slow_hosts = std::ssize(step.slow.hosts) + std::ssize(step.slow_in_domain.hosts);
    if (step.usual_in_domain == 0) {
      report_slow(step.slow, step.usual_bits_per_second, "", slow_hosts, [](Pair /*any*/) { return true; });
      return;
    }
    const auto is_inside = [&](Pair pair) { return all.is_inside_domain(pair); };
    report_slow(step.slow, step.usual_bits_per_second, " outside its NVLink domain", slow_hosts,
                std::not_fn(is_inside));
    report_slow(step.slow_in_domain, step.usual_in_domain, " in its NVLink domain", slow_hosts, is_inside);
  }

  // On one kind of link.
  void report_slow(const Blame& slow, double usual_rate, const char* where, std::ptrdiff_t slow_hosts,
                   const std::function<bool(Pair)>& is_of_kind) {
    // Above this, one TCP stream measures the processor.
    const auto is_measurable = [&](double rate) { return on_gpus_ || rate < tcp_ring::one_stream_ceiling; };
    const auto usual = describe_rate(usual_rate);
    const char* cure = "every step will wait for it. Check its link speed, cable and switch port";
    for (const int host : slow.hosts) {
      double rate = 0;
      for (const auto& round : tests_) {
        for (const auto& test : round) {
          if (is_between(test.hosts, host, std::nullopt) && is_of_kind(test.hosts))
            rate = std::max(rate, test.bits_per_second);
        }
      }
      if (!is_measurable(rate)) continue;
      const Finding finding{"health.node_slow", Severity::warning,
                            text("this node reaches {} at best with any partner{}, and the others reach {}",
                                 describe_rate(rate), where, usual),
                            cure, name_of(host)};
      const bool can_go = slow_hosts <= request_.expendable_nodes / std::ssize(hosts_[host]);
      reply_.findings.push_back(can_go ? suspected(finding) : finding);
      if (can_go) reply_.exclude.push_back(name_of(host));
    }
    for (const auto& [a, b] : slow.links) {
      const double rate = best_rate_between(a, b);
      if (is_measurable(rate)) {
        reply_.findings.push_back({"health.link_slow", Severity::warning,
                                   text("the link between {} and {} reaches {} at best, and the others reach {}",
                                        name_of(a), name_of(b), describe_rate(rate), usual),
                                   cure});
      }
    }
  }

  // A TCP timeout that does not repeat is no dead path. What NCCL did is for the second opinion to judge.
  void report_unexplained() {
    auto finding = whole_.suspicions.front();
    if (whole_.timeouts_only && !on_gpus_) finding.severity = Severity::warning;
    if (!whole_.timeouts_only) finding.message = text("on {}, {}", std::exchange(finding.node, ""), finding.message);
    finding.message += hosts_.size() > 1
                           ? ". Tests in pairs did not repeat it, so there is no telling where the fault is"
                           : ". A second try did not repeat it";
    reply_.findings.push_back(std::move(finding));
  }

  void hold_links_to_floor() {
    for (int host = 0; whole_.neighbour_rates.size() == hosts_.size() && host < std::ssize(hosts_); ++host) {
      const double best = std::max(whole_.neighbour_rates[host], best_rate_between(host));
      hold_to_floor(request_, "least_link_gigabits_per_second", best / 1e9, "the rate to the next host", name_of(host),
                    reply_.findings);
    }
  }

  // For the heat map: [host, host, bits per second], where 0 is a failure. Pairs replace the ring's rougher figures.
  void add_link_details() {
    std::map<Pair, double> links;
    const int count = static_cast<int>(hosts_.size());
    for (int host = 0; tests_.empty() && whole_.neighbour_rates.size() == hosts_.size() && host < count; ++host)
      links[std::minmax({host, (host + 1) % count})] = whole_.neighbour_rates[host];
    if (links.empty() && count == 2 && whole_.bits_per_second > 0) links[{0, 1}] = whole_.bits_per_second;
    for (const auto& round : tests_) {
      for (const auto& [pair, outcome, rate] : round) {
        if (outcome == PairOutcome::untested) continue;
        auto& best = links[std::minmax({pair.first, pair.second})];
        best = std::max(best, outcome == PairOutcome::works ? rate : 0);
      }
    }
    reply_.details["hosts"] = collect(hosts_, [&](const Group& host) { return request_.nodes[host.front()].host; });
    reply_.details["links"] = collect(
        links, [](const auto& link) { return Json::array({link.first.first, link.first.second, link.second}); });
  }

  const DecideRequest& request_;
  bool on_gpus_;
  Groups hosts_;
  Rounds later_;
  Trial whole_;
  std::vector<std::vector<PairTest>> tests_;
  std::vector<std::pair<Pair, Finding>> failures_;
  bool explained_ = false;
  DecideReply reply_;
};

// Where NCCL could not be tried, or only each GPU by itself, TCP shows at least that the nodes reach each other.
DecideReply go_on_over_tcp(const DecideRequest& request, Rounds rounds, DecideReply so_far) {
  if (request.nodes.size() == 1) return so_far;
  if (rounds.empty())
    return ask_for(exchange_round(request, whole_job(request), Scope::whole_job), "TCP around the ring");
  auto reply = FollowUp(request, rounds).run();
  if (reply.round) return reply;
  append(reply.findings, so_far.findings);
  if (!so_far.summary.empty()) reply.summary += (reply.summary.empty() ? "" : "; ") + so_far.summary;
  if (so_far.details.contains("gpus")) reply.details["gpus"] = so_far.details["gpus"];
  return reply;
}

DecideReply follow(const DecideRequest& request, Rounds rounds) {
  const auto first_over_tcp = std::ranges::find_if_not(rounds, is_on_gpus);
  const Rounds on_gpus(rounds.begin(), first_over_tcp);
  const Rounds over_tcp(first_over_tcp, rounds.end());
  DecideReply so_far;
  so_far.findings = obstacles_to_collective(request.nodes);
  if (so_far.findings.empty() && no_network_works(request)) {
    so_far.findings.push_back({"health.collective_skipped", Severity::skipped,
                               "the NCCL check: no network reaches every node, so it would only hang"});
  }
  if (so_far.findings.empty()) {
    if (rounds.empty())
      return ask_for(collective_round(request, whole_job(request), Scope::whole_job),
                     "every GPU, and NCCL across the job");
    const Rounds tracing(on_gpus.begin(), std::ranges::find_if(on_gpus, is_workaround));
    so_far = FollowUp(request, tracing).run();
    if (!so_far.round) so_far = try_workarounds(request, on_gpus.subspan(tracing.size()), std::move(so_far));
    // A busy GPU or an NCCL that does not load shows only once the collective is tried.
    if (so_far.round || find_by(so_far.findings, &Finding::id, "health.collective_skipped") == nullptr) return so_far;
  } else if (!on_gpus.empty()) {
    auto trial = read_collective(request, on_gpus.front().groups.front(), request.timeout);
    for (auto& suspicion : trial.suspicions) {
      suspicion.severity = Severity::warning;
      suspicion.certainty.reset();
    }
    append(so_far.findings, trial.findings);
    append(so_far.findings, trial.suspicions);
    so_far.summary = trial.summary;
    so_far.details = trial.details;
  } else if (auto local = rounds.empty() ? local_round(request) : std::nullopt) {
    return ask_for(std::move(*local), "every GPU by itself");
  }
  return go_on_over_tcp(request, over_tcp, std::move(so_far));
}

// A crash or an error in NCCL, with our profiler loaded. A second hang would take too long to wait for.
std::optional<Finding> failure_under_profiler(const DecideRequest& request) {
  if (request.rounds.empty()) return std::nullopt;
  const auto& group = request.rounds.front().groups.front();
  const auto was_profiled = [](const NodeResult& node) {
    return node.result.is_object() && node.result.value("failed_with_profiler", false);
  };
  if (std::ranges::none_of(group.results, was_profiled)) return std::nullopt;
  auto trial = read_collective(request, group, request.timeout);
  append(trial.findings, trial.suspicions);
  const auto* failure = find_by(trial.findings, &Finding::id, "health.collective_failed");
  const bool has_other_error = std::ranges::any_of(trial.findings, [](const Finding& finding) {
    return finding.severity == Severity::error && finding.id != "health.collective_failed";
  });
  return failure != nullptr && !has_other_error ? std::optional(*failure) : std::nullopt;
}

}  // namespace

DecideReply investigate(const DecideRequest& request) {
  const Rounds rounds = request.rounds;
  const auto failure = failure_under_profiler(request);
  if (!failure) return follow(request, rounds);
  // A node where it failed leaves the profiler out from then on.
  if (rounds.size() == 1)
    return ask_for(collective_round(request, whole_job(request), Scope::whole_job), "the same without our profiler");
  auto reply = follow(request, rounds.subspan(1));
  if (!reply.round && read_collective(request, rounds[1].groups.front(), 0).outcome() == PairOutcome::works) {
    reply.findings.push_back(
        {"health.profiler_left_out", Severity::note,
         "the NCCL check passes without our profiler, and so the job runs without it. With it, " + failure->message});
  }
  return reply;
}

}  // namespace gpulaunch::health
