#pragma once

#include <string>

#include "launcher/base/json.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {

// From the likeliest cause of a job's end to the likeliest victim of another failure.
enum class FailureKind {
  lost_node,
  killed,  // from outside: out of memory, or a signal that we did not send
  error,
  hang,
  unfinished_error,  // had printed a traceback, and was still running when the job was stopped
  communication,
};
GPULAUNCH_JSON_ENUM(FailureKind, "lost_node", "killed", "error", "hang", "unfinished_error", "communication")

enum class Confidence { certain, likely, unknown };
GPULAUNCH_JSON_ENUM(Confidence, "certain", "likely", "unknown")

// Why a failure happened, and what that rests on.
struct Diagnosis {
  std::string id;
  Confidence confidence = Confidence::unknown;
  std::string cause;
  std::string cure;
  Strings evidence;
  std::vector<int> ranks;  // at fault, where the failed worker is their victim
  std::string host;        // of the first of them
};
GPULAUNCH_JSON(Diagnosis, id, confidence, cause, cure, evidence, ranks, host)

struct Failure {
  FailureKind kind = FailureKind::error;
  std::string host;
  int rank = -1;
  int local_rank = -1;
  int pid = 0;
  int status = 1;  // as a shell gives it
  int signal = 0;
  std::string detail;     // what happened, in a few words
  std::string exception;  // "Type: text", where there is one
  std::string output;     // the traceback, or the last lines of stderr
  std::string error_file;
  std::optional<Diagnosis> diagnosis;
};
GPULAUNCH_JSON(Failure, kind, host, rank, local_rank, pid, status, signal, detail, exception, output, error_file,
               diagnosis)

// How the detail starts for a node that was lost because it was told to go.
inline constexpr std::string_view signalled_node_detail = "it received";

// One cause of a job's restarts.
struct RepeatedFailure {
  int attempt = 0;  // the first that it ended
  int times = 1;
  Failure failure;
};
GPULAUNCH_JSON(RepeatedFailure, attempt, times, failure)

// Why the entrypoint cannot start on this node.
struct EntrypointProblem {
  int status = 0;
  std::string message;
};
GPULAUNCH_JSON(EntrypointProblem, status, message)

}  // namespace gpulaunch
