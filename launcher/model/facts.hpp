#pragma once

#include <any>
#include <map>
#include <memory>
#include <string>

#include <mutex>
#include "launcher/base/json.hpp"

namespace gpulaunch {

// What each plugin has found out about one node. The leader holds thousands, so they stay text until a plugin reads its
// own, and copies share that reading.
class Facts {
 public:
  using Texts = std::map<std::string, std::string>;

  Facts() = default;
  explicit Facts(Texts texts) {
    for (auto& [plugin, source] : texts) set_text(plugin, std::move(source));
  }

  void set(const std::string& plugin, const Json& value) { set_text(plugin, dump_json(value)); }
  void set_text(const std::string& plugin, std::string source) {
    (entries_[plugin] = std::make_shared<Entry>())->source = std::move(source);
  }

  // Null where the plugin did not run, or broke.
  template <class Value>
  [[nodiscard]] const Value* read(const std::string& plugin) const {
    const auto found = entries_.find(plugin);
    if (found == entries_.end() || found->second->source == "null") return nullptr;
    auto& entry = *found->second;
    const std::scoped_lock lock(entry.mutex);
    if (!entry.reading.has_value()) entry.reading = parse_json(entry.source).template get<Value>();
    return std::any_cast<Value>(&entry.reading);
  }

  [[nodiscard]] Texts texts() const {
    Texts all;
    for (const auto& [plugin, entry] : entries_) all[plugin] = entry->source;
    return all;
  }

 private:
  struct Entry {
    std::string source;
    std::any reading;
    std::mutex mutex;  // pure hooks run on threads
  };

  std::map<std::string, std::shared_ptr<Entry>> entries_;
};

inline void to_json(Json& json, const Facts& facts) {
  json = Json::object();
  for (const auto& [plugin, source] : facts.texts()) json[plugin] = parse_json(source);
}

inline void from_json(const Json& json, Facts& facts) {
  for (const auto& [plugin, value] : json.items()) facts.set(plugin, value);
}

}  // namespace gpulaunch
