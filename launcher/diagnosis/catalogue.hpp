// The known errors: a text or a signal, the facts that confirm it, its cause and its cure.
#pragma once

#include <map>

#include "launcher/base/files.hpp"
#include "launcher/diagnosis/stacks.hpp"
#include "launcher/model/failure.hpp"

namespace gpulaunch {

// Something that may be so of a failed worker's node.
enum class Fact {
  several_workers,
  too_few_gpus,
  gpu_for_each_worker,
  shm_short,
  disk_full,
  out_of_memory,
  signal_passed_on,
  library_too_old,
  blank_argument,
};
GPULAUNCH_JSON_ENUM(Fact, "several_workers", "too_few_gpus", "gpu_for_each_worker", "shm_short", "disk_full",
                    "out_of_memory", "signal_passed_on", "library_too_old", "blank_argument")

// Those that hold, each with its figures in words.
using HeldFacts = std::map<Fact, std::string>;

struct KnownError {
  std::string id;
  Strings texts;
  Strings inside;  // functions, of which the traceback must have one
  std::vector<int> signals;
  std::vector<Fact> when;
  std::string quote;  // a line of the worker's stderr to show as evidence
  bool is_certain = false;
  std::string cause;
  std::string cure;
};

using Catalogue = std::vector<KnownError>;

const Catalogue& builtin_errors();
// From SITE_DIR/errors. Throws UsageError.
Catalogue read_site_errors(const fs::path& site_dir);

struct Symptoms {
  Strings error_lines;
  Frames frames;
  int signal = 0;
};

// The entries that fit, in their order.
Catalogue find_candidates(const Catalogue& catalogue, const Symptoms& symptoms);
// The first candidate whose facts hold.
std::optional<Diagnosis> confirm(const Catalogue& candidates, const HeldFacts& facts, const Strings& stderr_lines);

}  // namespace gpulaunch
