#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/base/environment.hpp"
#include "launcher/inventory/inventory.hpp"
#include "launcher/plugin/finding.hpp"

namespace gpulaunch {

enum class ChangeAction {
  by_default,  // sets the variable, unless the user has
  prepend,     // puts an entry first in a colon-separated list
  remove,      // takes an entry out of such a list; with no value, unsets the variable
};
GPULAUNCH_JSON_ENUM(ChangeAction, "default", "prepend", "remove")

struct Change {
  ChangeAction action = ChangeAction::by_default;
  std::string name;
  std::string value;
  std::string why;
};
GPULAUNCH_JSON(Change, action, name, value, why)

struct Explained {
  std::optional<std::string> value;  // nothing: unset
  std::string why;
  std::string by;  // the plugin, "launcher", or "user" for a value that was kept
};
GPULAUNCH_JSON(Explained, value, why, by)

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
