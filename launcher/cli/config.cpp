#include "launcher/cli/config.hpp"

#include <cmath>
#include <sstream>

#include "configs/default_toml.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/base/toml.hpp"

namespace gpulaunch {
namespace {

constexpr std::int64_t config_version = 1;
constexpr std::string_view program_prefix = "gpulaunch-";

Json to_json_value(const toml::node& node) {
  std::ostringstream out;
  out << toml::json_formatter(node);
  return parse_json(out.str());
}

bool is_plugin_name(std::string_view name) {
  return !name.empty() && name != "launcher" &&
         std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; });
}

class ConfigReader {
 public:
  ConfigReader(fs::path path, const Environment& env) : path_(std::move(path)), env_(env) {}

  Configuration read(std::string_view source) {
    const auto root = parse_toml(source, path_);
    Configuration configuration = default_configuration();
    known_ = configuration.plugins;
    for (const auto& [key, node] : root) {
      if (key != "plugins" && key != "plugin") read_setting(key, node, configuration.options);
    }
    if (const auto* tables = root.get("plugin")) read_plugin_tables(*tables);
    const auto* list = root.get("plugins");
    configuration.plugins = list != nullptr ? read_plugin_list(*list) : known_;
    return configuration;
  }

 private:
  [[nodiscard]] std::string scalar_text(const toml::node& node, std::string_view key) const {
    if (const auto* string = node.as_string()) return string->get();
    if (const auto* boolean = node.as_boolean()) return boolean->get() ? "true" : "false";
    if (const auto* integer = node.as_integer()) return std::to_string(integer->get());
    if (const auto* number = node.as_floating_point()) return text("{}", number->get());
    fail_at(node.source(), text("'{}' takes text, a number, true or false", key));
  }

  void read_setting(const toml::key& key, const toml::node& node, GivenOptions& options) const {
    if (key == "version") {
      if (node.value<std::int64_t>() != config_version) {
        fail_at(node.source(), text("this gpulaunch reads version {0} of the configuration, written as version = {0}",
                                    config_version));
      }
      return;
    }
    const auto settable = [](const Option& option) {
      return option.kind != Option::Kind::command_line_only && option.name != "config" &&
             option.name != "print-completion";
    };
    const auto* option = find_option(key.str());
    if (option == nullptr || !settable(*option)) {
      Strings keys{"version", "plugins", "plugin"};
      for (const auto& candidate : all_options()) {
        if (settable(candidate)) keys.emplace_back(candidate.name);
      }
      const auto suggestion = did_you_mean(replace_all(key.str(), "_", "-"), keys);
      fail_at(key.source(),
              text("unknown key '{}'{}", key.str(), suggestion.empty() ? "; keys are the flags' names" : suggestion));
    }
    if (options.contains(option->name)) fail_at(key.source(), text("'{}' is set twice", option->name));
    Strings items;
    if (const auto* array = node.as_array()) {
      for (const auto& item : *array) items.push_back(replace_all(scalar_text(item, key.str()), ",", ",,"));
    } else {
      items.push_back(scalar_text(node, key.str()));
    }
    give(options, *option, {join(items, ","), text("{}: {}", place_of(node.source()), key.str()), Source::file});
  }

  [[nodiscard]] const toml::table& as_table(const toml::node& node, std::string_view name) const {
    if (!node.is_table()) fail_at(node.source(), text("'{}' must be a table, as in [plugin.health]", name));
    return *node.as_table();
  }

  void read_plugin_tables(const toml::node& node) {
    // toml++ sorts keys, and plugins run in the file's order.
    std::map<toml::source_position, std::pair<const toml::key*, const toml::node*>> in_file_order;
    for (const auto& [key, table] : as_table(node, "plugin")) in_file_order[key.source().begin] = {&key, &table};
    for (const auto& [position, entry] : in_file_order)
      read_plugin_table(*entry.first, as_table(*entry.second, entry.first->str()));
  }

  void read_plugin_table(const toml::key& name, const toml::table& table) {
    auto* spec = find_by(known_, &PluginSpec::name, name.str());
    const bool builtin = spec != nullptr && !table.contains("command");
    if (!builtin) {
      auto external = external_plugin(std::string(name.str()), table.get("command"), name.source());
      spec = spec != nullptr ? &(*spec = std::move(external)) : &known_.emplace_back(std::move(external));
    }
    for (const auto& [key, value] : table) {
      if (key == "timeout") {
        spec->timeout = value.value<double>();
        if (!(spec->timeout > 0.0)) fail_at(value.source(), "'timeout' takes a number of seconds above 0");
      } else if (key == "required") {
        if (!value.is_boolean()) fail_at(value.source(), "'required' takes true or false");
        spec->required = value.value_or(false);
      } else if (builtin && spec->settings.contains(key.str())) {
        read_builtin_setting(spec->settings[std::string(key.str())], key, value);
      } else if (!builtin && key == "settings") {
        spec->settings = read_free_settings(as_table(value, "settings"));
      } else if (key != "command") {
        reject_plugin_key(*spec, key);
      }
    }
  }

  [[nodiscard]] Json read_free_settings(const toml::table& table) const {
    try {
      return to_json_value(table);
    } catch (const std::exception& error) {
      fail_at(table.source(), "these settings have no JSON form: " + json_problem(error));
    }
  }

  // Every setting of a built-in plugin is a number, or a list of them. One that is off by default may be 0.
  static void read_builtin_setting(Json& setting, const toml::key& key, const toml::node& value) {
    if (setting.is_array()) {
      const auto* list = value.as_array();
      if (list == nullptr || !std::ranges::all_of(*list, &toml::node::is_integer))
        fail_at(value.source(), text("'{}' takes a list of whole numbers", key.str()));
      setting = to_json_value(value);
      return;
    }
    const bool may_be_zero = setting == 0;
    const double most = may_be_zero || key == "stray_megabytes" ? 1e6 : 4096;
    const double number = value.value_or(-1.0);
    if (std::isnan(number) || number < 0 || (number == 0 && !may_be_zero) || number > most)
      fail_at(value.source(),
              text("'{}' takes a number {} 0, up to {:.0f}", key.str(), may_be_zero ? "from" : "above", most));
    setting = number;
  }

  [[noreturn]] void reject_plugin_key(const PluginSpec& spec, const toml::key& key) const {
    const bool builtin = spec.command.empty();
    Strings keys = builtin ? Strings{"timeout", "required"} : Strings{"timeout", "required", "command", "settings"};
    if (builtin) {
      for (const auto& setting : spec.settings.items()) keys.push_back(setting.key());
    }
    auto hint = did_you_mean(key.str(), keys);
    if (hint.empty() && (find_option(key.str()) != nullptr || key == "plugins"))
      hint = "; move it above the first [table]";
    if (hint.empty()) hint = "; it takes " + join(keys, ", ");
    fail_at(key.source(), text("unknown key '{}' in [plugin.{}]{}", key.str(), spec.name, hint));
  }

  [[nodiscard]] PluginSpec external_plugin(const std::string& name, const toml::node* command,
                                           const toml::source_region& where) const {
    if (!is_plugin_name(name)) fail_at(where, text("'{}' cannot name a plugin; use letters, digits, _ and -", name));
    if (command != nullptr) return {name, read_command(*command)};
    const auto program = text("{}{}", program_prefix, name);
    if (const auto beside = directory() / program; is_executable(beside)) return {name, {beside}};
    if (const auto on_path = find_on_path(program, env_)) return {name, {*on_path}};
    const auto names = collect(known_, &PluginSpec::name);
    const auto suggestion = did_you_mean(name, names);
    fail_at(where,
            text("unknown plugin '{}' (it has no `command`, and no {} is in {} or on the PATH){}", name, program,
                 directory().string(), suggestion.empty() ? "; known plugins: " + join(names, ", ") : suggestion));
  }

  [[nodiscard]] Strings read_command(const toml::node& node) const {
    Strings command;
    if (const auto* array = node.as_array()) {
      for (const auto& word : *array) command.push_back(scalar_text(word, "command"));
    } else if (node.is_string()) {
      command.push_back(scalar_text(node, "command"));
    }
    if (command.empty()) fail_at(node.source(), "'command' takes a program, or a list of a program and its arguments");
    auto& program = command.front();
    const auto beside = (directory() / program).lexically_normal();
    if (is_executable(beside)) {
      program = beside;
    } else if (contains(program, "/") || !find_on_path(program, env_)) {
      fail_at(node.source(), text("{} is {}", beside.string(),
                                  path_exists(beside) ? "not executable" : "not there, and not on the PATH"));
    }
    return command;
  }

  std::vector<PluginSpec> read_plugin_list(const toml::node& node) {
    const auto* names = node.as_array();
    if (names == nullptr)
      fail_at(node.source(), "'plugins' is a list of names; for a plugin's table, write [plugin.NAME]");
    std::vector<PluginSpec> plugins;
    for (const auto& entry : *names) {
      const auto name = scalar_text(entry, "plugins");
      if (find_by(plugins, &PluginSpec::name, name) != nullptr)
        fail_at(entry.source(), text("plugin '{}' is listed twice", name));
      const auto* spec = find_by(known_, &PluginSpec::name, name);
      plugins.push_back(spec != nullptr ? *spec : external_plugin(name, nullptr, entry.source()));
    }
    return plugins;
  }

  [[nodiscard]] fs::path directory() const { return fs::absolute(path_).parent_path(); }

  fs::path path_;
  const Environment& env_;
  std::vector<PluginSpec> known_;
};

}  // namespace

Configuration default_configuration() {
  const auto defaults = to_json_value(toml::parse(embedded::default_toml()));
  Configuration configuration;
  for (const auto& name : defaults.at("plugins").get<Strings>()) {
    configuration.plugins.push_back({.name = name, .settings = defaults.at("plugin").at(name)});
  }
  return configuration;
}

Configuration parse_configuration(std::string_view source, const fs::path& path, const Environment& env) {
  return ConfigReader(path, env).read(source);
}

Configuration load_configuration(const fs::path& path, const Environment& env) {
  return parse_configuration(read_toml_file(path, "the configuration"), path, env);
}

}  // namespace gpulaunch
