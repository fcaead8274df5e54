#include "launcher/model/variables.hpp"

namespace gpulaunch {
namespace {

bool contradict(const Change& a, const Change& b) {
  if (a.name != b.name) return false;
  if (a.action == b.action) return a.action == ChangeAction::by_default && a.value != b.value;
  const auto& removal = a.action == ChangeAction::remove ? a : b;
  if (removal.action == ChangeAction::remove) return removal.value.empty() || a.value == b.value;
  // A default that comes after a prepend would be lost without a word.
  return b.action == ChangeAction::by_default;
}

std::string describe(const Change& change) { return text("{} '{}'", name_of(change.action), change.value); }

}  // namespace

std::optional<Finding> Variables::apply(const std::string& plugin, const Change& change, const Inventory& inventory) {
  const bool by_default = change.action == ChangeAction::by_default;
  if (const auto users = by_default ? user_setting(change.name, users_, inventory) : std::nullopt) {
    explained_.emplace(change.name, Explained{users->value, text("set by you, in {}", users->source), "user"});
    return std::nullopt;
  }
  for (const auto& earlier : history_) {
    if (earlier.plugin == plugin || !contradict(earlier.change, change)) continue;
    return Finding{plugin + ".variable_conflict", Severity::error,
                   text("plugins {} and {} disagree over {}: {} against {}", earlier.plugin, plugin, change.name,
                        describe(earlier.change), describe(change)),
                   text("set {} yourself, or leave one of the two out of `plugins` in the configuration", change.name)};
  }
  history_.push_back({plugin, change});
  const auto before = lookup(current_, change.name);
  if (by_default) {
    current_.emplace(change.name, change.value);
  } else {
    edit_list(change);
  }
  if (const auto after = lookup(current_, change.name); after != before) {
    auto& entry = explained_[change.name];
    entry = {after, entry.why.empty() ? change.why : text("{}; {}", entry.why, change.why), plugin};
  }
  return std::nullopt;
}

void Variables::edit_list(const Change& change) {
  auto entries = split(value_of(current_, change.name), ':');
  std::erase(entries, change.value);
  if (change.action == ChangeAction::prepend) entries.insert(entries.begin(), change.value);
  if (entries.empty() || change.value.empty()) {
    current_.erase(change.name);
  } else {
    current_[change.name] = join(entries, ":");
  }
}

void Variables::assign(const std::string& name, const std::string& value, const std::string& why) {
  current_[name] = value;
  explained_[name] = {value, why, "launcher"};
}

std::optional<UserSetting> user_setting(const std::string& name, const Environment& env, const Inventory& inventory) {
  if (const auto value = lookup(env, name)) return UserSetting{*value, "the environment"};
  // NCCL copies the whole file into its environment, but too late for any other library to see it.
  const auto in_file = name.starts_with("NCCL_") ? inventory.nccl_conf.find(name) : inventory.nccl_conf.end();
  return in_file == inventory.nccl_conf.end() ? std::nullopt : std::optional(in_file->second);
}

std::string visible_devices_variable(const Environment& env) {
  return value_of(env, "HIP_VISIBLE_DEVICES").empty() ? "CUDA_VISIBLE_DEVICES" : "HIP_VISIBLE_DEVICES";
}

}  // namespace gpulaunch
