#include "launcher/cli/help.hpp"

#include <array>

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/cli/arguments.hpp"

namespace gpulaunch {
namespace {

constexpr std::string_view introduction =
    R"help(Starts a distributed training job, once it has proved that the GPUs, libraries and network will carry it.

Usage:
  gpulaunch [flags] SCRIPT [args]   Run a job. Takes every torchrun flag
  gpulaunch doctor [flags]          The same checks with no training, on one node or many
  gpulaunch env [flags]             Print this node's variables, each with its reason
  gpulaunch topo [flags]            Show GPUs, NICs and RDMA ports, and how near each other they are
  gpulaunch snapshot [flags] DIR    Save what discovery reads, for a bug report; --sysroot DIR replays it
  gpulaunch server [flags]          A rendezvous server for many jobs, which outlives any of their nodes
  gpulaunch status [flags]          Show running jobs: their nodes, ranks, attempt and findings
  gpulaunch bad-hosts [VERB]        Hosts that failed earlier jobs: list, exclude, forget HOST... or clear

Examples:
  gpulaunch --nodes 3 train.py --epochs 2
      Three nodes on this machine, or in an sbatch script, on three of its nodes
  srun gpulaunch train.py
      Every task of the step
  gpulaunch --hosts gpu[1-3] train.py
      Three machines, over ssh
  gpulaunch --nodes 3 --rdzv-endpoint 10.0.0.1:29400 train.py
      The same line on each of three machines, with a worker for each GPU
  gpulaunch --nnodes 2 --node-rank 0 --master-addr 10.0.0.1 --nproc-per-node 8 train.py
      A torchrun command with one word changed
  gpulaunch doctor --nodes 2 --rdzv-endpoint 10.0.0.1:29400
      Check two machines and the network between them
  eval "$(gpulaunch env)"
      Take the variables, and start the job some other way
)help";

constexpr std::string_view conclusion = R"(
A flag --some-name is also the variable GPULAUNCH_SOME_NAME and the TOML key some-name; torchrun's have PET_SOME_NAME.
Strongest first: flag, GPULAUNCH_*, PET_*, TOML.

Exit status: 0 success; the first failed worker's; 128 + a stopping signal; 2 bad flags or configuration;
69 a check failed; 75 the job did not form, lost a node or hung; 124 it was stopped for its time limit;
126, 127 the entrypoint cannot run or was not found.
)";

constexpr auto headings = std::to_array<std::pair<OptionGroup, std::string_view>>({
    {OptionGroup::job, "The job"},
    {OptionGroup::checks, "Checks"},
    {OptionGroup::entrypoint, "The entrypoint"},
    {OptionGroup::output, "Output"},
    {OptionGroup::torchrun_only, "Accepted for torchrun's sake, with no effect"},
    {OptionGroup::general, "General"},
});

}  // namespace

std::string help_text() {
  std::string help(introduction);
  for (const auto& [group, heading] : headings) {
    help += text("\n{}:\n", heading);
    for (const auto& option : all_options()) {
      if (option.group != group) continue;
      const auto letter = option.letter != 0 ? text("-{}, ", option.letter) : "";
      help += text("  {:<36} {}\n", text("{}{} {}", letter, option.flag(), option.value_name), option.help);
    }
  }
  return help.append(conclusion);
}

std::string completion_script(const std::string& shell) {
  auto bash = text("complete -o default -W '{} {}' gpulaunch\n", join({subcommands.begin(), subcommands.end()}, " "),
                   join(collect(all_options(), &Option::flag), " "));
  if (shell == "bash") return bash;
  if (shell == "zsh") return "autoload -U +X bashcompinit && bashcompinit\n" + bash;
  if (shell == "tcsh") {
    const auto names = collect(all_options(), [](const Option& option) { return std::string(option.name); });
    return text("complete gpulaunch 'c/--/({})/' 'n/*/f/'\n", join(names, " "));
  }
  throw UsageError(text("--print-completion: '{}' is not one of bash, zsh, tcsh", shell));
}

}  // namespace gpulaunch
