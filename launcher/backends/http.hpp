// As much of HTTP as etcd needs: one request for each connection.
#pragma once

#include "launcher/backends/backend.hpp"

namespace gpulaunch {

struct HttpRequest {
  std::string method;
  std::string target;
  std::string content_type;
  std::string body;
};

struct HttpReply {
  int status = 0;
  std::string body;
};

// All but letters, digits and "-._~".
std::string percent_encoded(std::string_view value);

class HttpClient {
 public:
  HttpClient(Loop& loop, Reaper& reaper, BackendSettings settings, Environment env)
      : loop_(loop), reaper_(reaper), settings_(std::move(settings)), env_(std::move(env)) {}

  [[nodiscard]] std::string endpoint() const { return host_and_port(settings_.etcd.host, port()); }
  // Throws BackendError.
  Async<HttpReply> send(HttpRequest request, Instant deadline);

 private:
  [[nodiscard]] int port() const { return settings_.etcd.port.value_or(0); }
  Async<std::string> exchange(std::string bytes, Instant deadline);
  Async<std::string> exchange_over_tls(std::string bytes, Instant deadline);

  Loop& loop_;
  Reaper& reaper_;
  BackendSettings settings_;
  Environment env_;
};

}  // namespace gpulaunch
