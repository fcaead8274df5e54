// The command line of a launcher that the user has put behind gpulaunch. No I/O.
#pragma once

#include "launcher/model/settings.hpp"

namespace gpulaunch {

enum class OtherLauncher { torchrun, accelerate, deepspeed, tune };
GPULAUNCH_JSON_ENUM(OtherLauncher, "torchrun", "accelerate", "deepspeed", "tune")

struct LauncherFlag {
  std::string name;  // in full, with underscores and no dashes
  std::string value;
  Strings words;
};

struct LauncherCommand {
  OtherLauncher launcher = OtherLauncher::torchrun;
  Strings head;  // as in "accelerate launch"
  std::vector<LauncherFlag> flags;
  Strings script;  // with its arguments

  // Of the last such flag. Empty for a switch.
  [[nodiscard]] std::optional<std::string> value(std::string_view name) const;
  [[nodiscard]] std::optional<int> number(std::string_view name) const;
  [[nodiscard]] LauncherCommand without(const Strings& names) const;
  [[nodiscard]] Strings flag_words() const;
  // `more` goes ahead of the user's own flags.
  [[nodiscard]] Strings words(const Strings& more = {}) const;

  // Those that say how many nodes there are, and where they meet.
  [[nodiscard]] Strings meeting_flags() const;
  [[nodiscard]] std::optional<std::string> node_count() const;
  // Nothing for Accelerate, which counts the whole job's.
  [[nodiscard]] std::optional<std::string> worker_count() const;
};

std::optional<LauncherCommand> recognise_launcher(const WorkerSettings& workers);
// Anywhere in the words, which may hold a shell's command that we cannot parse. A dash counts as an underscore.
bool mentions_flag(const Strings& words, std::string_view name);

// A command that can be pasted into a shell.
std::string shell_line(const Strings& words);

}  // namespace gpulaunch
