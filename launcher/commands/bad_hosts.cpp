#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/commands/commands.hpp"
#include "launcher/diagnosis/bad_hosts_file.hpp"
#include "launcher/report/text_report.hpp"
#include "launcher/slurm/controller.hpp"

namespace gpulaunch {
namespace {

std::string list_bad_hosts(BadHosts hosts, bool as_json) {
  std::erase_if(hosts.records, [](const HostRecord& record) { return !record.counts(); });
  if (as_json) {
    const auto with_expiry = [](const HostRecord& record) {
      Json json = record;
      json.erase("occasion");
      json["expires"] = record.expires();
      return json;
    };
    return dump_json({{"version", 1}, {"hosts", collect(hosts.records, with_expiry)}}, 2) + '\n';
  }
  Rows rows{{"Host", "Fault", "Times", "Last seen", "Expires", ""}};
  for (const auto& record : hosts.records) {
    rows.push_back({record.host, record.id, std::to_string(record.times), local_time(record.last_seen, "%F %R"),
                    local_time(record.expires(), "%F"), record.message});
  }
  return hosts.records.empty() ? "No host is remembered\n" : table_of(rows);
}

// Nothing for no host, so that a shell passes no argument. Slurm refuses a job for a name that it does not know.
std::string exclude_flag(const Strings& hosts, const Environment& env) {
  if (hosts.empty()) return "";
  auto nodes = output_of_slurm({"sinfo", "--noheader", "--Node", "--all", node_names_format}, env);
  if (nodes.empty()) {
    nodes = collect(hosts, [](const std::string& host) { return host.substr(0, host.find_first_of(".#")); });
    std::erase_if(nodes, [](const std::string& name) { return !is_variable_name("_" + replace_all(name, "-", "_")); });
  }
  const auto names = slurm_names_of(hosts, nodes);
  return names.empty() ? "" : text("--exclude={}\n", join(names, ","));
}

}  // namespace

std::string manage_bad_hosts(const Settings& settings, const Environment& env) {
  const auto& path = settings.bad_hosts_file;
  const auto& words = settings.workers.entrypoint;
  const auto verb = words.empty() ? "list" : words.front();
  const auto names = words.empty() ? Strings() : split_list(join({words.begin() + 1, words.end()}, ","), ',');
  const auto is_flag = [](const std::string& name) { return name.starts_with('-'); };
  if (!has(Strings{"list", "exclude", "forget", "clear"}, verb) || names.empty() == (verb == "forget") ||
      std::ranges::any_of(names, is_flag))
    throw UsageError("after any flags, gpulaunch bad-hosts takes list, exclude, forget HOST... or clear");
  if (path.empty()) throw UsageError("no hosts are remembered: --bad-hosts-file is off, or HOME is not set");
  try {
    if (verb == "list") return list_bad_hosts(read_bad_hosts(path), settings.reports.json);
    if (verb == "exclude") return exclude_flag(read_bad_hosts(path).names(), env);
    const auto remark = change_bad_hosts(path, [&](BadHosts& hosts) {
      if (verb == "clear") hosts.records.clear();
      for (const auto& name : names) {
        if (!hosts.forget(name)) log::info(text("{} was not remembered", name));
      }
    });
    if (!remark.empty()) log::info(remark);
    return "";
  } catch (const std::runtime_error& error) {
    throw LaunchError(exit_status::output_failed, error.what());
  }
}

}  // namespace gpulaunch
