// The sets of variables that the workers could get.
#pragma once

#include "launcher/base/ranges.hpp"
#include "launcher/model/variables.hpp"

namespace gpulaunch {

enum class Setup {
  ours,        // the plugins' variables, but for downgrades
  downgraded,  // with those too
  users,       // as torchrun would run the job
};
GPULAUNCH_JSON_ENUM(Setup, "ours", "downgraded", "users")

// The result of configuring a node.
struct SetupDifferences {
  bool from_users = false;
  Strings downgrades;               // the variables
  OnlyIf only_if = OnlyIf::always;  // of the most pressing one

  void add(const SetupDifferences& other) {
    from_users = from_users || other.from_users;
    for (const auto& name : other.downgrades) add_once(downgrades, name);
    only_if = std::max(only_if, other.only_if);
  }
};
GPULAUNCH_SPARSE_JSON(SetupDifferences, from_users, downgrades, only_if)

class Setups {
 public:
  explicit Setups(const Environment& users) : ours_(users), downgraded_(users), users_(users) {}

  std::optional<Finding> apply(const std::string& plugin, const Change& change, const Inventory& inventory) {
    auto conflict = downgraded_.apply(plugin, change, inventory);
    if (conflict) return conflict;
    if (change.only_if == OnlyIf::always) {
      ours_.apply(plugin, change, inventory);
    } else if (lookup(ours_.env(), change.name) != lookup(downgraded_.env(), change.name)) {
      differences_.add({.downgrades = {change.name}, .only_if = change.only_if});
    }
    return std::nullopt;
  }

  // For the layout of GPUs, which every set has.
  void assign(const std::string& name, const std::string& value, const std::string& why) {
    for (auto* variables : {&ours_, &downgraded_, &users_}) variables->assign(name, value, why);
  }

  [[nodiscard]] const Variables& operator[](Setup setup) const {
    if (setup == Setup::users) return users_;
    return setup == Setup::ours ? ours_ : downgraded_;
  }

  [[nodiscard]] SetupDifferences differences() const {
    auto differences = differences_;
    differences.from_users = ours_.env() != users_.env();
    return differences;
  }

 private:
  Variables ours_;
  Variables downgraded_;
  Variables users_;
  SetupDifferences differences_;
};

}  // namespace gpulaunch
