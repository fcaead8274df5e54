#include "launcher/other_launchers/command.hpp"

#include "launcher/base/files.hpp"
#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

struct Spelling {
  std::string_view name;  // of a program or a module
  std::string_view verb;
  OtherLauncher launcher;
};

constexpr auto spellings = std::to_array<Spelling>({
    {"torchrun", "", OtherLauncher::torchrun},
    {"torch.distributed.run", "", OtherLauncher::torchrun},
    {"torch.distributed.launch", "", OtherLauncher::torchrun},
    {"accelerate", "launch", OtherLauncher::accelerate},
    {"accelerate-launch", "", OtherLauncher::accelerate},
    {"accelerate.commands.launch", "", OtherLauncher::accelerate},
    {"accelerate.commands.accelerate_cli", "launch", OtherLauncher::accelerate},
    {"deepspeed", "", OtherLauncher::deepspeed},
    {"ds", "", OtherLauncher::deepspeed},
    {"deepspeed.launcher.runner", "", OtherLauncher::deepspeed},
    {"tune", "run", OtherLauncher::tune},
});

// Any flag that is not among the switches takes a value.
struct Grammar {
  const char* switches;
  const char* meeting;  // the count of nodes first
  const char* others;   // that we read
  const char* synonyms;
  bool takes_prefixes;
};

Grammar grammar_of(OtherLauncher launcher) {
  if (launcher == OtherLauncher::accelerate) {
    return {
        "cpu debug downcast_bf16 dynamo_use_dynamic dynamo_use_fullgraph dynamo_use_regional_compilation "
        "enable_cpu_affinity fp8_use_autocast_during_eval module multi_gpu no_python quiet same_network tpu "
        "use_deepspeed use_fsdp use_megatron_lm use_parallelism_config",
        "num_machines num_processes machine_rank main_process_ip main_process_port rdzv_backend same_network "
        "deepspeed_multinode_launcher",
        "", "m=module q=quiet r=redirects t=tee", false};
  }
  if (launcher == OtherLauncher::deepspeed) {
    return {"bind_cores_to_rank force_multi module no_local_rank no_python no_ssh no_ssh_check quiet save_pid",
            "num_nodes hostfile num_gpus node_rank master_addr master_port launcher force_multi",
            "include exclude autotuning", "H=hostfile i=include e=exclude q=quiet num_accelerators=num_gpus", true};
  }
  return {"module no_python run_path standalone use_env virtual_local_rank",
          "nnodes node_rank master_addr master_port rdzv_backend rdzv_endpoint standalone", "nproc_per_node",
          "m=module", true};
}

std::string full_name(const std::string& typed, const Grammar& grammar) {
  for (const auto& synonym : split(grammar.synonyms, ' ')) {
    if (synonym.starts_with(typed + '=')) return synonym.substr(typed.size() + 1);
  }
  auto known = split_list(text("{} {} {}", grammar.switches, grammar.meeting, grammar.others), ' ');
  if (has(known, typed) || !grammar.takes_prefixes || typed.size() < 2) return typed;
  std::erase_if(known, [&](const std::string& name) { return !name.starts_with(typed); });
  return known.empty() ? typed : known.front();
}

// Takes its words from the front.
LauncherFlag read_launcher_flag(Strings& rest, const Grammar& grammar) {
  const auto word = rest.front();
  const bool is_long = word.starts_with("--");
  const auto name_end = is_long ? std::min(word.find('='), word.size()) : 2;
  const std::size_t name_start = is_long ? 2 : 1;
  LauncherFlag flag{full_name(replace_all(word.substr(name_start, name_end - name_start), "-", "_"), grammar),
                    word.substr(name_end + (word[name_end] == '=' ? 1 : 0)),
                    {word}};
  // A later release may have switches that we do not know.
  const bool takes_next = name_end == word.size() && !has(split(grammar.switches, ' '), flag.name) && rest.size() > 1 &&
                          !rest[1].starts_with("--") && !rest[1].ends_with(".py");
  if (takes_next) flag.words.push_back(flag.value = rest[1]);
  rest.erase(rest.begin(), rest.begin() + std::ssize(flag.words));
  return flag;
}

}  // namespace

std::optional<LauncherCommand> recognise_launcher(const WorkerSettings& workers) {
  const auto& words = workers.entrypoint;
  // As in python -u -m torch.distributed.run.
  auto next = std::ranges::find_if(words, [](const std::string& word) { return word != "-u" && word != "-m"; });
  const auto* spelling =
      next == words.end() ? nullptr : find_by(spellings, &Spelling::name, fs::path(*next++).filename().string());
  if (spelling == nullptr) return std::nullopt;
  if (!spelling->verb.empty() && (next == words.end() || *next++ != spelling->verb)) return std::nullopt;
  LauncherCommand command{spelling->launcher, {words.begin(), next}, {}, {next, words.end()}};
  auto& rest = command.script;
  while (!rest.empty() && rest.front().size() > 1 && rest.front().starts_with('-') && rest.front() != "--")
    command.flags.push_back(read_launcher_flag(rest, grammar_of(command.launcher)));
  // Without a script it only prints its usage.
  return rest.empty() ? std::nullopt : std::optional(command);
}

bool mentions_flag(const Strings& words, std::string_view name) {
  return contains(replace_all(join(words, " "), "-", "_"), name);
}

std::optional<std::string> LauncherCommand::value(std::string_view name) const {
  const auto last = std::ranges::find(flags.rbegin(), flags.rend(), name, &LauncherFlag::name);
  return last == flags.rend() ? std::nullopt : std::optional(last->value);
}

std::optional<int> LauncherCommand::number(std::string_view name) const {
  const auto found = parse_integer(value(name).value_or(""));
  return found > 0 && found <= INT32_MAX ? std::optional(static_cast<int>(found.value_or(0))) : std::nullopt;
}

LauncherCommand LauncherCommand::without(const Strings& names) const {
  auto command = *this;
  std::erase_if(command.flags, [&](const LauncherFlag& flag) { return has(names, flag.name); });
  return command;
}

Strings LauncherCommand::flag_words() const {
  Strings all;
  for (const auto& flag : flags) append(all, flag.words);
  return all;
}

Strings LauncherCommand::words(const Strings& more) const {
  auto all = head;
  for (const auto& part : {more, flag_words(), script}) append(all, part);
  return all;
}

Strings LauncherCommand::meeting_flags() const { return split(grammar_of(launcher).meeting, ' '); }

std::optional<std::string> LauncherCommand::node_count() const { return value(meeting_flags().front()); }

std::optional<std::string> LauncherCommand::worker_count() const {
  return value(launcher == OtherLauncher::deepspeed ? "num_gpus" : "nproc_per_node");
}

std::string shell_line(const Strings& words) {
  const auto needs_no_quotes = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || contains("-_./=:,@%+", std::string(1, static_cast<char>(letter)));
  };
  return join(collect(words,
                      [&](const std::string& word) {
                        return !word.empty() && std::ranges::all_of(word, needs_no_quotes) ? word : shell_quote(word);
                      }),
              " ");
}

}  // namespace gpulaunch
