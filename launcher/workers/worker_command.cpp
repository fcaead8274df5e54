#include "launcher/workers/worker_command.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/model/variables.hpp"

namespace gpulaunch {
namespace {

constexpr const char* run_path_program =
    "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')";

Strings entrypoint_argv(const WorkerContext& context, const Strings& entrypoint) {
  Strings argv{context.inventory.python.executable, "-u"};
  if (context.settings.launch == Launch::program) argv.clear();
  if (context.settings.launch == Launch::module) argv.emplace_back("-m");
  if (context.settings.launch == Launch::run_path) append(argv, {"-c", run_path_program});
  append(argv, entrypoint);
  return argv;
}

void give_one_gpu(Environment& env, int local_rank) {
  const auto variable = visible_devices_variable(env);
  const auto device = env.contains(variable) ? std::string(trim(split(env[variable] + " ", ',').at(local_rank)))
                                             : std::to_string(local_rank);
  env[variable] = env["CUDA_VISIBLE_DEVICES"] = device;
  env["LOCAL_RANK"] = "0";
}

void add_jax_variables(const WorkerContext& context, int local_rank, Environment& env) {
  if (context.jax_coordinator.empty()) return;
  const bool ours = env.emplace("JAX_COORDINATOR_ADDRESS", context.jax_coordinator).second;
  if (ours && context.loopback_only) env.emplace("JAX_COORDINATOR_BIND_ADDRESS", context.jax_coordinator);
  if (local_rank - context.first_local_rank >= context.gpus) return;
  if (context.local_world_size > 1 || context.settings.virtual_local_rank) {
    env.emplace("JAX_LOCAL_DEVICE_IDS", env["LOCAL_RANK"]);
  } else if (env.contains("SLURM_LOCALID") || env.contains("OMPI_COMM_WORLD_LOCAL_RANK")) {
    // A lone worker keeps all of its node's GPUs. Under these schedulers, JAX would take only that of its local rank.
    Strings all;
    for (int gpu = 0; gpu < context.gpus; ++gpu) all.push_back(std::to_string(gpu));
    env.emplace("JAX_LOCAL_DEVICE_IDS", join(all, ","));
  }
}

// JAX, Megatron and others take their rank from these, which would be the launcher's.
void describe_worker_to_slurm_readers(Environment& env) {
  if (!env.contains("SLURM_PROCID")) return;
  for (const auto& [theirs, ours] : Environment{{"SLURM_PROCID", "RANK"},
                                                {"SLURM_LOCALID", "LOCAL_RANK"},
                                                {"SLURM_NODEID", "GROUP_RANK"},
                                                {"SLURM_NTASKS", "WORLD_SIZE"},
                                                {"SLURM_NPROCS", "WORLD_SIZE"},
                                                {"SLURM_NNODES", "GROUP_WORLD_SIZE"}}) {
    env[theirs] = env[ours];
  }
  if (env.contains("SLURM_NTASKS_PER_NODE")) env["SLURM_NTASKS_PER_NODE"] = env["LOCAL_WORLD_SIZE"];
}

}  // namespace

bool torch_is_older_than(const Inventory& inventory, std::string_view version) {
  return inventory.python.torch && natural_less(inventory.python.torch->version, version);
}

std::string why_no_store(const WorkerSettings& settings, const Inventory& inventory, const Environment& env) {
  if (settings.exec) return "the launcher does not stay";
  if (value_of(env, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1") return "TORCH_DISABLE_SHARE_RDZV_TCP_STORE is 1";
  for (const auto& [name, value] : env) {
    if (name.starts_with("TORCH_TCPSTORE_TLS_") && !value.empty() && value != "0") return name + " asks for TLS";
  }
  if (settings.launch == Launch::program) return "the entrypoint's torch, if it has one, is unknown";
  if (!inventory.python.torch) return "no torch was found";
  if (torch_is_older_than(inventory, "2.3"))
    return text("torch '{}' is not known to be 2.3 or later", inventory.python.torch->version);
  return "";
}

Environment shared_environment(Environment env, const Inventory& inventory, int workers_on_machine) {
  env.emplace(async_error_variables(inventory.python).first, "1");
  if (workers_on_machine > 1) env.emplace("OMP_NUM_THREADS", "1");
  return env;
}

Command worker_command(const WorkerContext& context, int worker) {
  const int local_rank = context.first_local_rank + worker;
  const auto& place = context.place;
  const auto& settings = context.settings;
  auto env = shared_environment(context.env, context.inventory, context.workers_on_machine);
  for (const auto& [name, number] : std::map<std::string, int>{{"RANK", place.first_rank + worker},
                                                               {"WORLD_SIZE", place.world_size},
                                                               {"LOCAL_RANK", local_rank},
                                                               {"LOCAL_WORLD_SIZE", context.local_world_size},
                                                               {"GROUP_RANK", place.group_rank},
                                                               {"GROUP_WORLD_SIZE", place.groups},
                                                               {"ROLE_RANK", place.first_role_rank + worker},
                                                               {"ROLE_WORLD_SIZE", place.role_world_size},
                                                               {"MASTER_PORT", context.master_port},
                                                               {"TORCHELASTIC_RESTART_COUNT", context.attempt},
                                                               {"TORCHELASTIC_MAX_RESTARTS", place.max_restarts}}) {
    env[name] = std::to_string(number);
  }
  env["ROLE_NAME"] = settings.role;
  env["MASTER_ADDR"] = context.master_addr;
  env["TORCHELASTIC_RUN_ID"] = place.run_id;
  env["TORCHELASTIC_USE_AGENT_STORE"] = context.store_is_served ? "True" : "False";
  env["TORCHELASTIC_SIGNALS_TO_HANDLE"] = settings.signals_text;

  if (settings.virtual_local_rank) give_one_gpu(env, local_rank);
  add_jax_variables(context, local_rank, env);
  if (context.answers_for_slurm) describe_worker_to_slurm_readers(env);

  auto entrypoint = collect(settings.entrypoint, [&](const std::string& word) {
    return substitute(word, {{"local_rank", std::to_string(local_rank)}});
  });
  if (settings.launch == Launch::program) entrypoint.front() = settings.entrypoint.front();
  return {entrypoint_argv(context, entrypoint), std::move(env)};
}

Command node_command(const WorkerContext& context, const Strings& entrypoint) {
  auto env = context.env;
  if (!context.jax_coordinator.empty()) env.emplace("JAX_COORDINATOR_ADDRESS", context.jax_coordinator);
  return {entrypoint_argv(context, entrypoint), std::move(env)};
}

std::string substitute(std::string_view source, const std::map<std::string, std::string>& macros) {
  constexpr std::string_view name_letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  std::string result;
  for (auto dollar = source.find('$'); dollar != std::string_view::npos; dollar = source.find('$')) {
    result += source.substr(0, dollar);
    source.remove_prefix(dollar);
    const bool braced = source.starts_with("${");
    const auto after_sign = source.substr(braced ? 2 : 1);
    const auto name = after_sign.substr(0, after_sign.find_first_not_of(name_letters));
    const auto macro = macros.find(std::string(name));
    const bool known = macro != macros.end() && (!braced || after_sign.substr(name.size()).starts_with('}'));
    const auto literal = source.substr(0, source.starts_with("$$") ? 2 : 1);
    result += known ? macro->second : literal;
    source.remove_prefix(known ? name.size() + (braced ? 3 : 1) : literal.size());
  }
  return result.append(source);
}

}  // namespace gpulaunch
