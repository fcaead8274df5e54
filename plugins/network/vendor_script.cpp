#include "plugins/network/vendor_script.hpp"

#include "launcher/sdk/probe.hpp"
#include "launcher/sdk/values.hpp"

namespace gpulaunch::network {
namespace {

// Arguments: the script, and whether to distrust it. Prints its status, and then the exported variables.
// The script's own output goes to stderr, and a trap reports even when it calls exit.
constexpr const char* script_reader = R"sh(
exec 9>&1 1>&2
gpulaunch_report() {
  local status=$? name
  set +aeux
  [[ -z ${gpulaunch_sourced-} || $status != 1 ]] || status=0
  printf '%s\n' "$status"
  IFS=$'\n'
  for name in $(compgen -e); do [[ ${!name} == *$'\n'* ]] || printf '%s=%s\n' "$name" "${!name}"; done
  echo end
} >&9
trap gpulaunch_report EXIT
gpulaunch_script=$1 gpulaunch_distrusted=$2
set --
if [[ -n $gpulaunch_distrusted ]]; then
  gpulaunch_text=$(<"$gpulaunch_script")
  PATH=/dev/null
  enable -n kill hash history
  set -ar
  eval "$gpulaunch_text"
else
  set -a
  source "$gpulaunch_script"
fi
gpulaunch_sourced=$?
exit "$gpulaunch_sourced"
)sh";
constexpr std::size_t most_script_variables = 4096;

ScriptEffect difference(const Environment& before, const Environment& after) {
  ScriptEffect effect;
  for (const auto& [name, value] : after) {
    // A script saved with CRLF puts the CR in each value.
    if (lookup(before, name) != value && matches_any({"NCCL_*", "FI_*", "OFI_*", "UCX_*", "GLOO_*"}, name))
      effect.variables[name] = value.ends_with('\r') ? trim(value) : value;
  }
  const auto known = split_list(value_of(before, "LD_LIBRARY_PATH"), ':');
  for (const auto& entry : split_list(value_of(after, "LD_LIBRARY_PATH"), ':')) {
    if (!has(known, entry)) add_once(effect.library_path, entry);
  }
  return effect;
}

std::string as_plain_script(const ScriptEffect& effect) {
  std::string script = "# What the vendor's script set when this snapshot was taken.\n";
  for (const auto& [name, value] : effect.variables) script += text("export {}={}\n", name, shell_quote(value));
  if (!effect.library_path.empty())
    script += text("export LD_LIBRARY_PATH={}:$LD_LIBRARY_PATH\n", shell_quote(join(effect.library_path, ":")));
  return script;
}

}  // namespace

ScriptEffect read_vendor_script(const Tree& tree, const fs::path& script, const Environment& env, double seconds) {
  Helper shell(
      {"bash", "--norc", "-pc", script_reader, script, tree.host_path(script), tree.is_live() ? "" : "distrusted"},
      env);
  const auto deadline = Clock::now() + from_seconds(seconds);
  const auto status = shell.next_line(deadline);
  Environment after;
  auto line = shell.next_line(deadline);
  for (; line && line != "end" && after.size() < most_script_variables; line = shell.next_line(deadline))
    after[line->substr(0, line->find('='))] = line->substr(line->find('=') + 1);

  auto effect = difference(env, after);
  const auto said = shell.last_output();
  if (line != "end" && Clock::now() >= deadline) {
    effect = {.problem = text("did not finish within {:g} s", seconds)};
  } else if (line != "end" || (status != "0" && effect.variables.empty()) || status == "2") {
    effect = {.problem = "failed" + (said.empty() ? "" : ": " + said)};
  } else if (!tree.is_live() && matches_any({"*: restricted*", "*not found", "*No such file*"}, said)) {
    effect.problem = "needs more than it is allowed under --sysroot: " + said;
  }
  tree.save_as(script, effect.problem.empty() ? as_plain_script(effect)
                                              : text("echo {} >&2; exit 2\n", shell_quote("it " + effect.problem)));
  return effect;
}

}  // namespace gpulaunch::network
