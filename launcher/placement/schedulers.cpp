#include "launcher/placement/schedulers.hpp"

#include <set>

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

std::string before_first_dot(const std::string& name) { return name.substr(0, name.find('.')); }

Strings words_of(std::string_view source) {
  return split_list(replace_all(replace_all(source, "\t", " "), "\n", " "), ' ');
}

bool has_variable_starting(const Environment& env, const std::string& start) {
  const auto next = env.lower_bound(start);
  return next != env.end() && next->first.starts_with(start);
}

// Null where there is no such field, whatever the value is.
Json field_of(const Json& value, const std::string& name) {
  return value.is_object() ? value.value(name, Json()) : Json();
}

std::string string_of(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

Strings strings_of(const Json& value) { return value.is_array() ? collect(value, string_of) : Strings(); }

Json json_or_null(const std::string& source) {
  try {
    return source.empty() ? Json() : parse_json(source);
  } catch (const std::exception&) {
    return {};
  }
}

std::optional<int> place_among(const Strings& hosts, const std::string& host) {
  const auto found = std::ranges::find(hosts, before_first_dot(host), before_first_dot);
  return found == hosts.end() ? std::nullopt : std::optional(static_cast<int>(found - hosts.begin()));
}

std::optional<Gang> one_on_each_machine(std::optional<int> machines, std::optional<int> index, const std::string& first,
                                        std::optional<int> port = {}) {
  if (machines <= 1 || !index || index >= machines || first.empty()) return std::nullopt;
  return Gang{machines, *machines, index, first, index == 0, port};
}

std::optional<Gang> skypilot_gang(const Environment& env) {
  const auto addresses = words_of(value_of(env, "SKYPILOT_NODE_IPS"));
  return one_on_each_machine(number_in(env, "SKYPILOT_NUM_NODES"), number_in(env, "SKYPILOT_NODE_RANK"),
                             addresses.empty() ? "" : addresses.front());
}

// Its toolkits set the variables. A bare image has only the file that they read.
std::optional<Gang> sagemaker_gang(const LaunchContext& here) {
  const auto& env = here.env;
  const auto port = number_in(env, "SM_MASTER_PORT");
  if (auto gang = one_on_each_machine(number_in(env, "SM_HOST_COUNT"), number_in(env, "SM_CURRENT_HOST_RANK"),
                                      value_of(env, "SM_MASTER_ADDR"), port)) {
    return gang;
  }
  const auto resources = json_or_null(here.sagemaker_resources);
  const auto hosts =
      strings_of(env.contains("SM_HOSTS") ? json_or_null(env.at("SM_HOSTS")) : field_of(resources, "hosts"));
  if (hosts.empty()) return std::nullopt;
  const auto current = lookup(env, "SM_CURRENT_HOST").value_or(string_of(field_of(resources, "current_host")));
  return one_on_each_machine(static_cast<int>(hosts.size()), place_among(hosts, current.empty() ? here.host : current),
                             hosts.front(), port);
}

// The first two pools train. The others are parameter or reduction servers, and evaluators.
std::optional<Gang> vertex_gang(const Environment& env) {
  const auto spec = json_or_null(value_of(env, "CLUSTER_SPEC"));
  const auto task = field_of(spec, "task");
  Strings replicas;
  std::optional<int> index;
  for (const auto* pool : {"workerpool0", "chief", "master", "workerpool1", "worker"}) {
    if (field_of(task, "type") == pool && field_of(task, "index").is_number_unsigned())
      index = static_cast<int>(replicas.size() + field_of(task, "index").get<std::uint16_t>());
    append(replicas, strings_of(field_of(field_of(spec, "cluster"), pool)));
  }
  const auto first = replicas.empty() ? Strings() : split(replicas.front(), ':');
  if (first.empty()) return std::nullopt;
  return one_on_each_machine(static_cast<int>(replicas.size()), index, first.front(), parse_integer(first.back()));
}

std::optional<Gang> leader_worker_set_gang(const Environment& env) {
  return one_on_each_machine(number_in(env, "LWS_GROUP_SIZE"), number_in(env, "LWS_WORKER_INDEX"),
                             value_of(env, "LWS_LEADER_ADDRESS"));
}

// Volcano's svc plugin lists the pods of each task in VC_<TASK>_HOSTS.
Strings volcano_hosts(const Environment& env) {
  Strings hosts;
  for (const auto& [name, value] : env) {
    if (name.starts_with("VC_") && name.ends_with("_HOSTS")) append(hosts, split_list(value, ','));
  }
  return hosts;
}

std::optional<Gang> volcano_gang(const LaunchContext& here) {
  const auto hosts = volcano_hosts(here.env);
  if (hosts.empty()) return std::nullopt;
  auto gang = one_on_each_machine(static_cast<int>(hosts.size()), place_among(hosts, here.host), hosts.front());
  if (gang) gang->needs_count = true;
  return gang;
}

// AzureML, Vertex AI, Volcano and Kubeflow's older operator count what they start in torch's own variables. So do
// people's scripts, and those may count workers.
std::optional<Gang> torch_variables_gang(const RendezvousSettings& settings, const Environment& env) {
  const auto size = number_in(env, "WORLD_SIZE");
  const auto node = number_in(env, "NODE_RANK");
  const auto rank = env.contains("RANK") ? number_in(env, "RANK") : node;
  const auto master = value_of(env, "MASTER_ADDR");
  auto gang = one_on_each_machine(size, rank, master, number_in(env, "MASTER_PORT"));
  if (!gang) return std::nullopt;
  const int local_rank = number_in(env, "LOCAL_RANK").value_or(0);
  if (has_variable_starting(env, "AZUREML_") && node) {
    gang->machines = number_in(env, "AZUREML_NODE_COUNT").value_or(settings.has_count ? settings.nodes.max : *size);
    gang->on_host = {local_rank, *size / std::max(gang->machines, 1)};
    const bool adds_up =
        local_rank < gang->on_host.count && *rank == std::int64_t{*node} * gang->on_host.count + local_rank;
    return adds_up ? gang : std::nullopt;
  }
  if (env.contains("CLOUD_ML_JOB_ID") || (env.contains("KUBERNETES_SERVICE_HOST") && !env.contains("LOCAL_RANK")))
    return env.contains("RANK") ? gang : std::nullopt;
  const bool counts_machines = settings.has_count ? settings.nodes.max == size : env.contains("RANK") && rank == node;
  return counts_machines && local_rank == 0 && !is_loopback_host(master) ? gang : std::nullopt;
}

std::optional<Gang> indexed_job_gang(const LaunchContext& here) {
  const auto index = number_in(here.env, "JOB_COMPLETION_INDEX");
  if (!index || here.qualified_name.empty()) return std::nullopt;
  // A pod of an Indexed Job is JOB-INDEX, and a JobSet's jobs are SET-NAME-REPLICA.
  const auto pod = before_first_dot(here.host);
  const auto replica = number_in(here.env, "JOB_INDEX");
  const auto ending = replica ? text("-{}-{}", *replica, *index) : text("-{}", *index);
  if (!pod.ends_with(ending)) return std::nullopt;
  Gang gang;
  gang.index = replica ? std::nullopt : index;
  gang.first_host =
      pod.substr(0, pod.size() - ending.size()) + (replica ? "-0-0" : "-0") + here.qualified_name.substr(pod.size());
  gang.is_first = gang.first_host == here.qualified_name;
  gang.needs_count = true;
  return gang;
}

// It names no address, so this takes one from the user.
std::optional<Gang> open_mpi_gang(const RendezvousSettings& settings, const Environment& env) {
  const auto size = number_in(env, "OMPI_COMM_WORLD_SIZE");
  const auto rank = number_in(env, "OMPI_COMM_WORLD_RANK");
  const auto master = value_of(env, "MASTER_ADDR");
  const LocalNode on_host{number_in(env, "OMPI_COMM_WORLD_LOCAL_RANK").value_or(0),
                          number_in(env, "OMPI_COMM_WORLD_LOCAL_SIZE").value_or(1)};
  const bool has_address =
      settings.has_address() || (!master.empty() && (!is_loopback_host(master) || on_host.count == size));
  if (size <= 1 || !rank || !has_address || on_host.index >= on_host.count) return std::nullopt;
  return Gang{size,      (*size - 1) / on_host.count + 1, rank, master,
              rank == 0, number_in(env, "MASTER_PORT"),   "",   on_host};
}

std::size_t count_distinct(const Strings& names) { return std::set(names.begin(), names.end()).size(); }

std::optional<ClusterSign> sign_of_a_batch_system(const LaunchContext& here) {
  const auto& env = here.env;
  const auto listed = count_distinct(words_of(here.batch_hosts.value_or("")));
  if (env.contains("PBS_NODEFILE") && (listed > 1 || (!here.batch_hosts && !env.contains("PBS_NUM_NODES"))))
    return ClusterSign{"PBS_NODEFILE lists this job's hosts", "start it once, with --hostfile $PBS_NODEFILE"};
  if (env.contains("LSB_DJOB_HOSTFILE") && listed > 1)
    return ClusterSign{"LSF gave this job several hosts", "start it once, with --hostfile $LSB_DJOB_HOSTFILE"};
  if (count_distinct(words_of(value_of(env, "LSB_HOSTS"))) > 1 || words_of(value_of(env, "LSB_MCPU_HOSTS")).size() > 2)
    return ClusterSign{"LSF gave this job several hosts", "start it once, with --hosts"};
  return std::nullopt;
}

}  // namespace

std::optional<int> number_in(const Environment& env, const std::string& name) {
  const auto number = parse_integer(value_of(env, name));
  return number && *number >= 0 && *number <= INT32_MAX ? std::optional(static_cast<int>(*number)) : std::nullopt;
}

std::optional<Gang> scheduled_gang(const RendezvousSettings& settings, const LaunchContext& here) {
  const auto& env = here.env;
  // A worker has inherited the variables of its launcher.
  if (env.contains("TORCHELASTIC_RUN_ID")) return std::nullopt;
  // These tell the job its ranks, in variables that the workers inherit. The others only number their pods.
  const auto ranked = [](std::optional<Gang> gang) {
    if (gang) gang->index_is_rank = true;
    return gang;
  };
  for (const auto& gang :
       {ranked(open_mpi_gang(settings, env)), ranked(skypilot_gang(env)), ranked(sagemaker_gang(here)),
        leader_worker_set_gang(env), ranked(torch_variables_gang(settings, env)), ranked(vertex_gang(env)),
        volcano_gang(here), indexed_job_gang(here)}) {
    if (gang && (settings.has_count || !gang->needs_count)) return gang;
  }
  return std::nullopt;
}

std::optional<ClusterSign> sign_of_other_processes(const LaunchContext& here) {
  const auto& env = here.env;
  const auto shown = [&](const char* name) { return text("{} is {}", name, value_of(env, name)); };
  for (const auto* count : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "JSM_NAMESPACE_SIZE", "SKYPILOT_NUM_NODES",
                            "SM_HOST_COUNT", "AZUREML_NODE_COUNT", "LWS_GROUP_SIZE"}) {
    if (number_in(env, count) > 1) return ClusterSign{shown(count)};
  }
  if (strings_of(json_or_null(value_of(env, "SM_HOSTS"))).size() > 1) return ClusterSign{shown("SM_HOSTS")};
  if (auto sign = sign_of_a_batch_system(here)) return sign;
  for (const auto& [name, when_alone] :
       {std::pair("PBS_NUM_NODES", 1), {"PBS_NODENUM", 0}, {"LSF_PM_TASKID", 1}, {"JSM_NAMESPACE_RANK", 0}}) {
    if (number_in(env, name) > when_alone) return ClusterSign{shown(name)};
  }
  const auto master = value_of(env, "MASTER_ADDR");
  if (number_in(env, "WORLD_SIZE") > 1 && !master.empty() && !is_loopback_host(master))
    return ClusterSign{text("{}, with MASTER_ADDR {}", shown("WORLD_SIZE"), master)};
  if (const auto pods = std::ssize(volcano_hosts(env)); pods > 1)
    return ClusterSign{text("this Volcano job has {} pods", pods), text("give every pod --nodes {}", pods), true};
  if (indexed_job_gang(here))
    return ClusterSign{"nothing tells a pod of an Indexed Job or JobSet how many there are", "give every pod --nodes N",
                       true};
  return std::nullopt;
}

std::string qualified_name(std::string_view etc_hosts, const std::string& host) {
  // setHostnameAsFQDN
  if (contains(host, ".")) return host;
  for (const auto& word : words_of(etc_hosts)) {
    if (word.starts_with(host + '.')) return word;
  }
  return "";
}

}  // namespace gpulaunch
