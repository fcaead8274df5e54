// Lists of hosts, as Slurm, MPI and DeepSpeed write them. Every error is a UsageError.
#pragma once

#include <optional>

#include "launcher/base/text.hpp"
#include "launcher/model/placement.hpp"

namespace gpulaunch {

inline constexpr std::size_t max_listed_hosts = 65536;

// "a,gpu[01-03,7]-ib" is a, gpu01-ib, gpu02-ib, gpu03-ib and gpu7-ib. `place` starts any error's message.
Strings expand_host_list(std::string_view list, const std::string& place);
// A list whose items may end in ":SLOTS". A repeated host counts once, with the sum of its slots.
std::vector<ListedHost> parse_hosts(std::string_view list, const std::string& place);
struct FileLine {
  std::string place;  // PATH:NUMBER
  std::string content;
};
// Without comments, tabs and blank lines, however the file was saved.
std::vector<FileLine> lines_of_list(std::string_view content, const std::string& path);

// Such a list on each line, which may go on with slots=N.
std::vector<ListedHost> parse_host_file(std::string_view content, const std::string& path);

}  // namespace gpulaunch
