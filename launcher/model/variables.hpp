#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/base/environment.hpp"
#include "launcher/model/finding.hpp"
#include "launcher/model/inventory.hpp"

namespace gpulaunch {

enum class ChangeAction {
  by_default,  // sets the variable, unless the user has
  prepend,     // puts an entry first in a colon-separated list
  remove,      // takes an entry out of such a list; with no value, unsets the variable
};
GPULAUNCH_JSON_ENUM(ChangeAction, "default", "prepend", "remove")

// A downgrade takes from NCCL a network that it would use, so NCCL has to show the need for it.
enum class OnlyIf {
  always,   // no downgrade
  failing,  // tried once the job's stack has failed without it
  better,   // tried at once, and kept if the job's stack fails or is clearly slower without it
};
GPULAUNCH_JSON_ENUM(OnlyIf, "always", "failing", "better")

struct Change {
  ChangeAction action = ChangeAction::by_default;
  std::string name;
  std::string value;
  std::string why;
  OnlyIf only_if = OnlyIf::always;
};
GPULAUNCH_JSON(Change, action, name, value, why, only_if)

struct Explained {
  std::optional<std::string> value;  // nothing: unset
  std::string why;
  std::string by;  // the plugin, "launcher", or "user" for a value that was kept
};
GPULAUNCH_JSON(Explained, value, why, by)

// The user's value for a variable: the environment first, then nccl.conf.
std::optional<UserSetting> user_setting(const std::string& name, const Environment& env, const Inventory& inventory);

// The one that picks the workers' GPUs. ROCm reads its own first.
std::string visible_devices_variable(const Environment& env);

// The workers' environment, with a reason for every difference from the user's.
class Variables {
 public:
  explicit Variables(Environment users) : users_(users), current_(std::move(users)) {}

  // Returns an error when the change contradicts an earlier plugin's, which then stands.
  std::optional<Finding> apply(const std::string& plugin, const Change& change, const Inventory& inventory);
  // The launcher's own word, which nothing overrides.
  void assign(const std::string& name, const std::string& value, const std::string& why);

  [[nodiscard]] const Environment& env() const { return current_; }
  [[nodiscard]] const std::map<std::string, Explained>& explained() const { return explained_; }

 private:
  struct Applied {
    std::string plugin;
    Change change;
  };

  void edit_list(const Change& change);

  Environment users_;
  Environment current_;
  std::map<std::string, Explained> explained_;
  std::vector<Applied> history_;
};

}  // namespace gpulaunch
