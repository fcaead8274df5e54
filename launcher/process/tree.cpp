#include "launcher/process/tree.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <map>
#include <thread>

#include "launcher/base/files.hpp"
#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

// "PID (NAME) STATE PARENT GROUP ...", where the name may hold anything.
std::optional<ProcessEntry> read_process(const std::string& directory) {
  const auto pid = parse_integer(directory);
  const auto stat = pid ? read_attribute("/proc/" + directory + "/stat") : "";
  const auto open = stat.find('(');
  const auto close = stat.rfind(')');
  if (!pid || open == std::string::npos || close == std::string::npos) return std::nullopt;
  const auto fields = split_list(std::string_view(stat).substr(close + 1, 40), ' ');
  if (fields.size() < 3) return std::nullopt;
  return ProcessEntry{static_cast<pid_t>(*pid), static_cast<pid_t>(parse_integer(fields[1]).value_or(0)),
                      static_cast<pid_t>(parse_integer(fields[2]).value_or(0)),
                      stat.substr(open + 1, close - open - 1)};
}

// Spares a listing of every process on the machine. Children that have exited and are not yet reaped count.
bool has_other_children(const std::set<pid_t>& spared) {
  siginfo_t info{};
  if (::waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0) return false;
  // The main thread starts every child, and adopts the orphans.
  const auto children = split_list(read_attribute(text("/proc/self/task/{}/children", ::getpid())), ' ');
  return children.empty() || !std::ranges::all_of(children, [&](const std::string& pid) {
           return spared.contains(static_cast<pid_t>(parse_integer(pid).value_or(0)));
         });
}

}  // namespace

ProcessUsage read_usage(pid_t pid) {
  // From the state on, which is the third field of proc_pid_stat(5).
  constexpr std::size_t user_time = 11;
  constexpr std::size_t resident_pages = 21;
  const auto stat = read_attribute(text("/proc/{}/stat", pid));
  const auto fields = split_list(stat.substr(stat.rfind(')') + 1), ' ');
  if (fields.size() <= resident_pages) return {};
  const auto number = [&](std::size_t place) { return parse_number(fields[place]).value_or(0); };
  const auto scheduling = split_list(read_attribute(text("/proc/{}/schedstat", pid)), ' ');
  return {static_cast<std::uint64_t>(parse_integer(fields[resident_pages]).value_or(0) * ::sysconf(_SC_PAGESIZE)),
          (number(user_time) + number(user_time + 1)) / static_cast<double>(::sysconf(_SC_CLK_TCK)),
          scheduling.size() > 1 ? parse_number(scheduling[1]).value_or(0) / 1e9 : 0};
}

std::string status_field(pid_t pid, std::string_view name) {
  for (const auto& line : split(read_file(text("/proc/{}/status", pid)).value_or(""), '\n')) {
    if (line.starts_with(name)) return std::string(trim(line.substr(name.size())));
  }
  return "";
}

bool has_handler(pid_t pid, int signal) {
  const auto caught = std::strtoull(status_field(pid, "SigCgt:").c_str(), nullptr, 16);
  return (caught >> static_cast<unsigned>(signal - 1) & 1U) != 0;
}

std::vector<pid_t> find_handlers(pid_t pid, int signal, const std::vector<ProcessEntry>& processes) {
  std::vector<pid_t> handlers;
  for (std::vector unseen{pid}; !unseen.empty();) {
    const auto next = unseen.back();
    unseen.pop_back();
    const auto program = real_path(text("/proc/{}/exe", next)).filename().string();
    // A shell's own handler waits for its command to end, and a Python's children are its data loaders.
    const bool is_shell = has(Strings{"sh", "bash", "dash", "zsh"}, program);
    const bool handles = has_handler(next, signal);
    if (handles) handlers.push_back(next);
    if ((handles && !is_shell) || program.starts_with("python")) continue;
    for (const auto& process : processes) {
      if (process.parent == next) unseen.push_back(process.pid);
    }
  }
  return handlers;
}

void become_subreaper() { ::prctl(PR_SET_CHILD_SUBREAPER, 1); }

std::vector<ProcessEntry> descendants(const std::set<pid_t>& spared) {
  // A /proc from another pid namespace would name other people's processes.
  if (!has_other_children(spared) || real_path("/proc/self").filename() != std::to_string(::getpid())) return {};
  std::multimap<pid_t, ProcessEntry> by_parent;
  for (const auto& directory : list_directory("/proc")) {
    if (auto process = read_process(directory); process && !spared.contains(process->pid)) {
      by_parent.emplace(process->parent, std::move(*process));
    }
  }
  std::vector<ProcessEntry> found;
  for (std::size_t next = 0; next <= found.size(); ++next) {
    const pid_t parent = next == 0 ? ::getpid() : found[next - 1].pid;
    while (auto child = by_parent.extract(parent)) found.push_back(std::move(child.mapped()));
  }
  return found;
}

std::vector<ProcessEntry> kill_descendants(const std::set<pid_t>& spared, Duration timeout) {
  const auto deadline = Clock::now() + timeout;
  // A process can fork between the listing and the kill, so go on until a listing is empty.
  for (Duration pause = 1ms;; pause = std::min<Duration>(2 * pause, 50ms)) {
    auto left = descendants(spared);
    for (const auto& process : left) ::kill(process.pid, SIGKILL);
    if (left.empty() || Clock::now() >= deadline) return left;
    std::this_thread::sleep_for(pause);
    for (const auto& process : left) ::waitpid(process.pid, nullptr, WNOHANG);
  }
}

std::string describe_unkillable(const std::vector<ProcessEntry>& processes) {
  const auto names =
      collect(processes, [](const auto& process) { return text("pid {} ({})", process.pid, process.name); });
  return text("{} outlasted SIGKILL on {}, and may be stuck in a driver or a file system; giving up on it",
              abbreviate(names), host_name());
}

}  // namespace gpulaunch
