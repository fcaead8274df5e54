#include "launcher/report/metrics.hpp"

#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>

#include "launcher/base/json.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/long_waits.hpp"
#include "launcher/net/seal.hpp"

namespace gpulaunch {
namespace {

constexpr auto request_time = 10s;
constexpr int most_connections = 256;

// A JSON string is valid UTF-8, and printable text has only the escapes that Prometheus knows.
std::string label_value(const std::string& value) { return dump_json(printable(replace_all(value, "\t", " "))); }

void add_rank_gauges(const RankView& rank, std::map<std::string, std::string> labels, std::vector<Gauge>& gauges) {
  labels["rank"] = std::to_string(rank.rank);
  const auto add = [&](const char* name, const char* help, auto value) {
    gauges.push_back({name, help, static_cast<double>(value), labels});
  };
  add("rank_pid", "The worker's process", rank.pid);
  add("rank_memory_bytes", "Its resident memory", rank.memory_bytes);
  add("rank_collectives_total", "Collectives that it has begun in this attempt", rank.collectives);
  add("rank_idle_seconds", "Since it last began or ended one", rank.idle_seconds);
  add("rank_waiting", "1 while it waits in one", rank.waits_in.empty() ? 0 : 1);
  if (rank.step_seconds) add("rank_step_seconds", "Its usual step", *rank.step_seconds);
}

}  // namespace

Metrics node_metrics(const LaunchState& state, const Membership& membership) {
  const auto history = membership.history().value_or(message::History());
  const auto place = state.place.value_or(message::Assigned{.nodes = 0, .world_size = 0});
  Metrics metrics;
  if (membership.is_cut_off()) metrics.trouble = "this node is cut off from its job";
  const auto add = [&](const char* name, const char* help, double value,
                       std::map<std::string, std::string> labels = {}) {
    labels.emplace("node", state.host);
    metrics.gauges.push_back({name, help, value, std::move(labels)});
  };
  add("phase", "1 for this node's phase", 1, {{"phase", std::string(name_of(state.phase))}, {"job_id", place.run_id}});
  add("attempt", "The last attempt that started, from 0", history.attempt);
  add("restarts_total", "Restarts after a failure", history.restarts);
  add("nodes", "Nodes in the job", place.nodes);
  add("world_size", "Workers in the job", place.world_size);
  add("server_silence_seconds", "Since the server was last heard", to_seconds(membership.silence()));
  const auto findings = condense(state.findings);
  for (const auto severity : {Severity::error, Severity::warning})
    add("findings", "Findings of the checks",
        static_cast<double>(std::ranges::count(findings, severity, &Finding::severity)),
        {{"severity", std::string(name_of(severity))}});
  // Nodes on one machine have one port between them.
  const bool speaks_for_all = state.is_one_machine && state.phase == NodePhase::running && !state.ranks.empty();
  for (const auto& rank : speaks_for_all ? state.ranks : collect(membership.ranks(), view_of))
    add_rank_gauges(rank, {{"node", state.host}}, metrics.of_ranks);
  return metrics;
}

Metrics server_metrics(const std::vector<message::JobView>& jobs) {
  Metrics metrics;
  metrics.gauges.push_back({"jobs", "Jobs that the server knows", static_cast<double>(jobs.size())});
  for (const auto& job : jobs) {
    metrics.gauges.push_back({"phase", "1 for the job's phase", 1, {{"job_id", job.id}, {"phase", job.phase}}});
    metrics.gauges.push_back(
        {"attempt", "The last attempt that started, from 0", static_cast<double>(job.attempt), {{"job_id", job.id}}});
    metrics.gauges.push_back(
        {"restarts_total", "Restarts after a failure", static_cast<double>(job.restarts), {{"job_id", job.id}}});
    for (const auto& rank : job.ranks) add_rank_gauges(rank, {{"job_id", job.id}}, metrics.of_ranks);
    std::map<std::string, int> states;
    for (const auto& node : job.nodes) ++states[node.state];
    for (const auto& [state, count] : states)
      metrics.gauges.push_back(
          {"members", "The job's nodes, by state", static_cast<double>(count), {{"job_id", job.id}, {"state", state}}});
  }
  return metrics;
}

std::string prometheus_text(std::vector<Gauge> gauges) {
  std::ranges::stable_sort(gauges, {}, &Gauge::name);
  std::string page;
  std::string described;
  for (const auto& [name, help, value, labels] : gauges) {
    if (std::exchange(described, name) != name)
      page += text("# HELP gpulaunch_{0} {1}\n# TYPE gpulaunch_{0} {2}\n", name, help,
                   name.ends_with("_total") ? "counter" : "gauge");
    Strings pairs;
    for (const auto& [label, content] : labels) pairs.push_back(text("{}={}", label, label_value(content)));
    page += text("gpulaunch_{}{{{}}} {}\n", name, join(pairs, ","), value);
  }
  return page;
}

MetricsServer::MetricsServer(Loop& loop, Fd socket, std::string token, std::function<Metrics()> read)
    : loop_(loop),
      token_(token.starts_with(made_token_prefix) ? "" : std::move(token)),
      read_(std::move(read)),
      listener_(loop, std::move(socket), [this](Tcp::socket client) {
        if (connections_ < most_connections) start(loop_, answer(std::move(client)));
      }) {}

Async<> MetricsServer::answer(Tcp::socket socket) {
  namespace http = boost::beast::http;
  ++connections_;
  Alarm alarm(loop_);
  alarm.set(Clock::now() + request_time, [&socket] { socket.close(); });
  boost::beast::flat_buffer buffer;
  http::request<http::empty_body> request;
  ErrorCode error;
  co_await http::async_read(socket, buffer, request, into(error));
  if (!error) {
    const std::string target(request.target().substr(0, request.target().find('?')));
    http::response<http::string_body> response(http::status::not_found, request.version(),
                                               "try /healthz or /metrics\n");
    if (target == "/metrics" || target == "/healthz") {
      auto metrics = read_();
      const auto credentials = split_list(std::string(request[http::field::authorization]), ' ');
      if (token_.empty() || (!credentials.empty() && stands_for_token(credentials.back(), token_)))
        append(metrics.gauges, metrics.of_ranks);
      const bool is_ill = target == "/healthz" && !metrics.trouble.empty();
      response.result(is_ill ? http::status::service_unavailable : http::status::ok);
      response.body() =
          target == "/metrics" ? prometheus_text(metrics.gauges) : (is_ill ? metrics.trouble : "ok") + '\n';
    }
    response.set(http::field::content_type, "text/plain; version=0.0.4; charset=utf-8");
    response.keep_alive(false);
    response.prepare_payload();
    co_await http::async_write(socket, response, into(error));
  }
  --connections_;
}

}  // namespace gpulaunch
