#pragma once

#include "launcher/diagnosis/host_faults.hpp"
#include "launcher/report/reporter.hpp"

namespace gpulaunch {

// A node's use of the file of bad hosts, off the loop. Whatever goes wrong with it costs a note.
class HostMemory {
 public:
  // Nothing is done with an empty path.
  HostMemory(Loop& loop, std::string path, Reporter& reporter)
      : loop_(loop), path_(std::move(path)), reporter_(reporter), work_(loop) {}

  void start_reading();
  // Records the faults that an event shows, if this node speaks for the job.
  void take(const Event& event);
  Async<> settle() { return work_.wait(); }
  [[nodiscard]] const Strings& names() const { return names_; }

 private:
  struct Outcome {
    std::optional<Strings> names;
    std::string note;
  };
  Async<> use_file(std::function<Outcome()> work, Duration timeout);

  Loop& loop_;
  std::string path_;
  Reporter& reporter_;
  Scope work_;
  Strings names_;
  bool has_complained_ = false;
};

}  // namespace gpulaunch
