// The parts of make_settings that have files of their own. Every error is a UsageError.
#pragma once

#include "launcher/cli/read_settings.hpp"

namespace gpulaunch {

class Lookup {
 public:
  explicit Lookup(const GivenOptions& options) : options_(options) {}

  // Null when not given. Scripts pass `--flag=$UNSET` to torchrun, so an empty value is none.
  const Given* operator()(std::string_view name) const {
    const auto* given = even_if_empty(name);
    return given != nullptr && !given->value.empty() ? given : nullptr;
  }

  [[nodiscard]] const Given* even_if_empty(std::string_view name) const {
    if (find_option(name) == nullptr) throw std::logic_error(text("no option is named {}", name));
    const auto found = options_.find(name);
    return found == options_.end() ? nullptr : &found->second;
  }

  [[nodiscard]] bool on(std::string_view name) const { return (*this)(name) != nullptr && to_switch(*(*this)(name)); }

 private:
  const GivenOptions& options_;
};

inline bool is_off(const Given& given) { return lower(trim(given.value)) == "off"; }

RendezvousSettings read_rendezvous(const Lookup& given, Strings& warnings);
void read_topology(const Lookup& given, Settings& settings);
void read_time_limit(const Lookup& given, const Environment& env, Settings& settings);

}  // namespace gpulaunch
