// torchrun's log tree: LOG_DIR/<run id>_<random>/attempt_<n>/<local rank>/{stdout.log,stderr.log,error.json}.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "launcher/base/files.hpp"
#include "launcher/model/settings.hpp"
#include "launcher/process/output.hpp"

namespace gpulaunch {

struct WorkerName {
  std::string host;
  std::string role;
  int rank = 0;
  int local_rank = 0;
};

struct StreamRoute {
  bool to_console = true;
  bool to_file = false;
  std::string prefix;
  [[nodiscard]] bool is_teed() const { return to_console && to_file; }
};

StreamRoute route_stream(const OutputSettings& settings, const WorkerName& worker, Stream stream);

struct WorkerLogs {
  std::string error_file;               // empty when there are no files
  std::array<OutputSource, 2> streams;  // by Stream, with nothing to read from yet
};

// Every member function may block on the file system.
class LogTree {
 public:
  // `temporary` is the root without --log-dir.
  LogTree(OutputSettings settings, TemporaryPath temporary)
      : settings_(std::move(settings)), temporary_(std::move(temporary)) {}

  // What cannot be made is done without, after a warning: a full disk must not stop a job.
  std::vector<WorkerLogs> open_attempt(const std::string& run_id, int attempt, const std::vector<WorkerName>& workers,
                                       bool is_one_of_several);

 private:
  fs::path run_directory(const std::string& run_id);
  [[nodiscard]] std::vector<WorkerLogs> open_files(const fs::path& attempt,
                                                   const std::vector<WorkerName>& workers) const;

  OutputSettings settings_;
  TemporaryPath temporary_;
  fs::path run_directory_;
};

// Removes a temporary tree that holds no file. Otherwise returns where the files are.
fs::path tidy_logs(const TemporaryPath& temporary);

}  // namespace gpulaunch
