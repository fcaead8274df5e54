#include "launcher/other_launchers/misuse.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

std::string with_line(const std::string& problem, Strings words, const Strings& entrypoint) {
  words.insert(words.begin(), "gpulaunch");
  append(words, entrypoint);
  return text("{}. Run: {}", problem, shell_line(words));
}

// What gpulaunch needs in order to start the same workers itself.
Strings in_our_words(const LauncherCommand& command, const OuterJob& job) {
  auto script = command.script;
  if (command.launcher == OtherLauncher::deepspeed) {
    Strings words;
    if (command.worker_count() || !job.asked_for_nodes)
      words = {"--nproc-per-node", command.worker_count().value_or("gpu")};
    for (const std::string name : {"module", "no_python"}) {
      if (command.value(name)) words.push_back("--" + name);
    }
    if (!command.value("no_local_rank")) script.insert(script.begin() + 1, "--local_rank=${local_rank}");
    append(words, script);
    return words;
  }
  auto words = command.without(job.nodes > 1 ? command.meeting_flags() : Strings()).without({"use_env"}).flag_words();
  if (command.head.back().ends_with(".launch") && !command.value("use_env"))
    script.insert(script.begin() + 1, "--local-rank=${local_rank}");
  // Without flags, tune finds the recipe and runs it in its own process.
  if (command.launcher == OtherLauncher::tune) {
    words.emplace_back("--no-python");
    append(words, command.head);
  }
  append(words, script);
  return words;
}

void refuse_as_worker(const LauncherCommand& command, const WorkerSettings& workers, const OuterJob& job) {
  const auto& first = workers.entrypoint.front();
  const bool is_taken_for_script = workers.launch == Launch::script && !contains(first, "/") && !first.starts_with('-');
  const bool starts_workers = command.launcher != OtherLauncher::tune || !command.flags.empty();
  const bool is_one_for_each_node =
      !workers.count_is_given || (workers.per == WorkersPer::number && workers.count == 1);
  const bool makes_one_job = is_one_for_each_node && (job.nodes == 1 || command.node_count());
  if (!is_taken_for_script && (!starts_workers || makes_one_job)) return;
  auto own_words = job.own_words;
  std::erase_if(own_words,
                [](const auto& word) { return has(Strings{"--no-python", "--no_python", "--module", "-m"}, word); });
  const auto problem = text("{} is a launcher{}", name_of(command.launcher),
                            is_taken_for_script ? ", and no script" : ", so each worker would start a job of its own");
  throw LaunchError(is_taken_for_script ? exit_status::not_found : exit_status::usage,
                    with_line(problem, own_words, in_our_words(command, job)));
}

bool allows_node_count(const std::string& range, int nodes) {
  const auto bounds = split(range, ':');
  return !bounds.empty() && parse_integer(bounds.front()) <= nodes && parse_integer(bounds.back()) >= nodes;
}

void refuse_another_job(const LauncherCommand& command, const WorkerSettings& workers, const OuterJob& job) {
  // It has been told everything.
  if (job.nodes == 1 || command.value("no_ssh")) return;
  Strings contrary{"standalone", "include", "exclude", "autotuning"};
  if (const auto count = command.node_count(); count && !allows_node_count(*count, job.nodes))
    append(contrary, {command.meeting_flags().front(), "num_processes"});
  const auto found = std::ranges::find_if(command.flags, [&](const auto& flag) { return has(contrary, flag.name); });
  if (found == command.flags.end()) return;
  auto entrypoint = command.without(contrary).words();
  if (!workers.python.empty()) entrypoint.insert(entrypoint.begin(), workers.python);
  refuse_with_line(text("the job has {} nodes, and with {} {} would make another", job.nodes, shell_line(found->words),
                        name_of(command.launcher)),
                   job.own_words, entrypoint);
}

}  // namespace

void refuse_with_line(const std::string& problem, const Strings& own_words, const Strings& entrypoint) {
  throw UsageError(with_line(problem, own_words, entrypoint));
}

void refuse_misuse(const LauncherCommand& command, const WorkerSettings& workers, const OuterJob& job) {
  if (workers.exec) {
    refuse_another_job(command, workers, job);
  } else if (command.launcher != OtherLauncher::accelerate) {
    refuse_as_worker(command, workers, job);
  }
}

std::string doubt_shell_command(const WorkerSettings& workers, const OuterJob& job) {
  if (!workers.exec || job.nodes == 1 || mentions_flag(workers.entrypoint, "_rank")) return "";
  const auto line = " " + join(workers.entrypoint, " ");
  for (const auto* launcher : {" accelerate launch ", " deepspeed "}) {
    if (contains(line, launcher))
      return text("{} is not told this node's rank, and may run a job of its own. Put it straight after --exec",
                  trim(launcher));
  }
  return "";
}

}  // namespace gpulaunch
