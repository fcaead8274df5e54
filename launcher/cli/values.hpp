// Typed values from what the user wrote. Every error is a UsageError that names the value's place.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "launcher/cli/options.hpp"
#include "launcher/model/settings.hpp"

namespace gpulaunch {

[[noreturn]] void reject(const Given& given, const std::string& problem);

int to_integer(const Given& given, int least, int most);
double to_duration(const Given& given, bool may_be_zero = false);
// By its name, with or without SIG, or by its number.
int to_catchable_signal(const Given& given);
bool to_switch(const Given& given);
// One of the choices, whatever its letter case.
std::string to_choice(const Given& given, const Strings& choices);
std::set<int> to_ranks(const Given& given);

NodeCount to_node_count(const Given& given);

// host, host:port, [v6], [v6]:port or a bare IPv6 address.
HostPort to_host_port(const Given& given);

StreamChoice to_stream_choice(const Given& given);

// A comma list in which ",," is a comma.
Strings to_filters(const Given& given);

}  // namespace gpulaunch
