// The launcher's own lines. Each is made printable, since many quote peers, plugins and workers.
#pragma once

#include <functional>
#include <string>

namespace gpulaunch::log {

enum class Verbosity { quiet, normal, verbose };

// Until this is called, lines go straight to stderr.
void route_to(std::function<void(std::string)> sink, Verbosity verbosity);

void debug(const std::string& line);
void info(const std::string& line);
void warn(const std::string& line);
void error(const std::string& line);

}  // namespace gpulaunch::log
