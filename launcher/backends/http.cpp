#include "launcher/backends/http.hpp"

#include "launcher/net/connect.hpp"
#include "launcher/process/call.hpp"
#include "scripts/tls_exchange_py.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t longest_reply = 1U << 20U;
// As in tls_exchange.py.
constexpr int tls_refused = 3;

}  // namespace

std::string percent_encoded(std::string_view value) {
  std::string encoded;
  for (const unsigned char letter : value) {
    const std::string itself(1, static_cast<char>(letter));
    encoded += std::isalnum(letter) != 0 || contains("-._~", itself) ? itself : text("%{:02X}", unsigned{letter});
  }
  return encoded;
}

Async<std::string> HttpClient::exchange(std::string bytes, Instant deadline) {
  const auto addresses = co_await resolve_host(loop_, settings_.etcd.host, deadline);
  const auto connection = co_await connect_to(loop_, addresses, port());
  if (!connection.channel) throw BackendError(BackendError::Kind::unreachable, connection.problem);
  connection.channel->close_at(deadline);
  connection.channel->send(bytes);
  co_return co_await connection.channel->read_to_end(longest_reply);
}

Async<std::string> HttpClient::exchange_over_tls(std::string bytes, Instant deadline) {
  using enum BackendError::Kind;
  if (settings_.python.empty()) throw BackendError(refused, "https needs a Python, and none was found");
  const Command command{{settings_.python, "-I", "-c", std::string(embedded::tls_exchange_py()), settings_.etcd.host,
                         std::to_string(port()), settings_.ca_file, settings_.certificate_file, settings_.key_file},
                        env_};
  Call call(loop_, reaper_, command, longest_reply);
  call.send(bytes, true);
  const auto outcome = co_await call.wait(deadline);
  if (outcome.end == CallOutcome::End::exited && !outcome.status.succeeded())
    throw BackendError(outcome.status.code == tls_refused ? refused : unreachable, last_lines(outcome.errors, 1));
  co_return outcome.output;
}

// Version 1.0 has no chunks, and its reply ends with the connection.
Async<HttpReply> HttpClient::send(HttpRequest request, Instant deadline) {
  auto bytes = text("{} {} HTTP/1.0\r\nHost: {}\r\nContent-Length: {}\r\n", request.method, request.target, endpoint(),
                    request.body.size());
  if (!request.content_type.empty()) bytes += text("Content-Type: {}\r\n", request.content_type);
  bytes += "\r\n" + request.body;
  auto exchanging = settings_.uses_tls ? exchange_over_tls(bytes, deadline) : exchange(bytes, deadline);
  const auto reply = co_await std::move(exchanging);
  co_await throw_if_cancelled();
  const auto first_line = split(reply.substr(0, reply.find('\r')), ' ');
  const auto status = reply.starts_with("HTTP/") && first_line.size() > 1 ? parse_integer(first_line[1]) : std::nullopt;
  const auto header_end = reply.find("\r\n\r\n");
  if (status && header_end != std::string::npos)
    co_return HttpReply{static_cast<int>(*status), reply.substr(header_end + 4)};
  if (Clock::now() >= deadline) throw BackendError(BackendError::Kind::unreachable, "no answer");
  throw BackendError(BackendError::Kind::unreachable,
                     settings_.uses_tls ? "it does not answer in HTTP"
                                        : "it does not answer in HTTP. For TLS, add --rdzv-conf protocol=https");
}

}  // namespace gpulaunch
