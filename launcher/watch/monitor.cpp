#include "launcher/watch/monitor.hpp"

#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>

#include "launcher/base/json.hpp"

namespace gpulaunch {
namespace {

constexpr auto request_time = 10s;
constexpr int most_connections = 256;

// A JSON string is valid UTF-8, and printable text has only the escapes that Prometheus knows.
std::string label_value(const std::string& value) { return dump_json(printable(replace_all(value, "\t", " "))); }

}  // namespace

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

Monitor::Monitor(Loop& loop, Fd socket, std::function<Readout()> read)
    : loop_(loop), read_(std::move(read)), listener_(loop, std::move(socket), [this](Tcp::socket client) {
        if (connections_ < most_connections) start(loop_, answer(std::move(client)));
      }) {}

Async<> Monitor::answer(Tcp::socket socket) {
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
      const auto readout = read_();
      const bool is_ill = target == "/healthz" && !readout.trouble.empty();
      response.result(is_ill ? http::status::service_unavailable : http::status::ok);
      response.body() =
          target == "/metrics" ? prometheus_text(readout.gauges) : (is_ill ? readout.trouble : "ok") + '\n';
    }
    response.set(http::field::content_type, "text/plain; version=0.0.4; charset=utf-8");
    response.keep_alive(false);
    response.prepare_payload();
    co_await http::async_write(socket, response, into(error));
  }
  --connections_;
}

}  // namespace gpulaunch
