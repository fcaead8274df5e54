// The launcher's own lines. Each is made printable, since many quote peers, plugins and workers.
#pragma once

#include <functional>
#include <string>

namespace gpulaunch::log {

enum class Verbosity { quiet, normal, verbose };
using Sink = std::function<void(std::string)>;

void set_verbosity(Verbosity verbosity);
bool is_verbose();

// Sends the lines to a sink for as long as it lives. Otherwise they go to stderr, and are dropped if it stays blocked.
class Redirection {
 public:
  explicit Redirection(Sink sink);
  Redirection(const Redirection&) = delete;
  Redirection& operator=(const Redirection&) = delete;
  ~Redirection();

 private:
  Sink previous_;
};

void debug(const std::string& line);
void info(const std::string& line);
void warn(const std::string& line);
void error(const std::string& line);

}  // namespace gpulaunch::log
