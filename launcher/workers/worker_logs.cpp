#include "launcher/workers/worker_logs.hpp"

#include "launcher/base/log.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/workers/worker_command.hpp"

namespace gpulaunch {
namespace {

constexpr std::string_view no_files = "/dev/null";
constexpr std::array both_streams{Stream::out, Stream::err};

bool passes(const std::set<int>& filter, int rank) { return filter.empty() || filter.contains(rank); }

bool is_shown(const OutputSettings& settings, const WorkerName& worker) {
  return passes(settings.local_ranks, worker.local_rank) && passes(settings.ranks, worker.rank);
}

std::string_view stream_name(Stream stream) { return stream == Stream::out ? "stdout" : "stderr"; }

bool holds_files(const fs::path& directory) {
  std::error_code ignored;
  return !fs::is_directory(directory, ignored) || std::ranges::any_of(list_directory(directory), [&](const auto& name) {
    return holds_files(directory / name);
  });
}

// ROOT/attempt_0/rank_5 leads to the newest run's. A file system without links does without.
void link_by_rank(const fs::path& attempt, const std::vector<WorkerName>& workers) {
  const auto run = attempt.parent_path();
  const auto links = run.parent_path() / attempt.filename();
  std::error_code ignored;
  fs::create_directory(links, ignored);
  for (const auto& worker : workers) {
    const auto link = links / text("rank_{}", worker.rank);
    if (fs::is_symlink(link, ignored)) fs::remove(link, ignored);
    fs::create_directory_symlink(".." / run.filename() / attempt.filename() / std::to_string(worker.local_rank), link,
                                 ignored);
  }
}

}  // namespace

StreamRoute route_stream(const OutputSettings& settings, const WorkerName& worker, Stream stream) {
  const int bit = stream == Stream::out ? 1 : 2;
  const bool teed = (settings.tee.of(worker.local_rank) & bit) != 0;
  const bool redirected = (settings.redirects.of(worker.local_rank) & bit) != 0;
  StreamRoute route{is_shown(settings, worker) && (teed || !redirected), teed || redirected};
  if (teed) {
    route.prefix = substitute(settings.prefix_template.value_or("[${role_name}${local_rank}]:"),
                              {{"hostname", worker.host},
                               {"role_name", worker.role},
                               {"rank", std::to_string(worker.rank)},
                               {"local_rank", std::to_string(worker.local_rank)}});
  }
  return route;
}

fs::path LogTree::run_directory(const std::string& run_id) {
  if (!run_directory_.empty()) return run_directory_;
  const fs::path root = settings_.log_dir.empty() ? temporary_.make() : fs::path(settings_.log_dir);
  if (root.empty()) throw std::runtime_error("no temporary directory is writable");
  fs::create_directories(root);
  run_directory_ = make_unique_directory(root, replace_all(run_id.substr(0, 200), "/", "_") + "_");
  return run_directory_;
}

std::vector<WorkerLogs> LogTree::open_files(const fs::path& attempt, const std::vector<WorkerName>& workers) const {
  fs::create_directories(attempt);
  std::vector<WorkerLogs> logs(workers.size());
  for (const auto stream : both_streams) {
    const auto& filters = stream == Stream::out ? settings_.stdout_filters : settings_.stderr_filters;
    const auto filtered =
        filters.empty() ? nullptr : std::make_shared<LogFile>(attempt / text("filtered_{}.log", stream_name(stream)));
    for (std::size_t place = 0; place < workers.size(); ++place) {
      const auto& worker = workers[place];
      const auto directory = attempt / std::to_string(worker.local_rank);
      fs::create_directory(directory);
      logs[place].error_file = directory / "error.json";
      const auto route = route_stream(settings_, worker, stream);
      auto& source = logs[place].streams.at(static_cast<std::size_t>(stream));
      source.to_console = route.to_console;
      source.prefix = route.prefix;
      if (route.to_file) source.file.emplace(directory / text("{}.log", stream_name(stream)));
      if (route.is_teed() && filtered) source.filter.emplace(filtered, filters, route.prefix);
    }
  }
  return logs;
}

std::vector<WorkerLogs> LogTree::open_attempt(const std::string& run_id, int attempt,
                                              const std::vector<WorkerName>& workers, bool is_one_of_several) {
  try {
    if (settings_.log_dir != no_files) {
      const auto directory = run_directory(run_id) / text("attempt_{}", attempt);
      auto logs = open_files(directory, workers);
      if (is_one_of_several && !settings_.log_dir.empty()) link_by_rank(directory, workers);
      return logs;
    }
  } catch (const std::exception& error) {
    log::warn(text("cannot make the log files ({}), so all output goes to the console", error.what()));
  }
  std::vector<WorkerLogs> logs;
  for (const auto& worker : workers) {
    for (auto& source : logs.emplace_back().streams) source.to_console = is_shown(settings_, worker);
  }
  return logs;
}

fs::path tidy_logs(const TemporaryPath& temporary) {
  const auto root = temporary.find();
  if (root.empty() || !holds_files(root)) {
    temporary.remove();
    return {};
  }
  return root / list_directory(root).front();
}

}  // namespace gpulaunch
