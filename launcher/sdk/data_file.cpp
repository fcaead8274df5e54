#include "launcher/sdk/data_file.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/toml.hpp"

namespace gpulaunch {
namespace {

constexpr int data_version = 1;

std::string word_of(const toml::node& node, std::string_view key) {
  if (const auto* integer = node.as_integer()) return std::to_string(integer->get());
  const auto* string = node.as_string();
  if (string == nullptr || string->get().find('\0') != std::string::npos)
    fail_at(node.source(), text("'{}' takes text or a whole number", key));
  return string->get();
}

Strings words_of(const toml::node& node, std::string_view key) {
  const auto* array = node.as_array();
  return array == nullptr ? Strings{word_of(node, key)}
                          : collect(*array, [&](const toml::node& item) { return word_of(item, key); });
}

class TomlTable final : public DataTable {
 public:
  static void read_whole(const toml::node& node, const std::string& name, const Reader& read) {
    TomlTable table(table_of(node, name));
    read(table);
    table.reject_unknown_keys();
    if (!table.missing_.empty()) fail_at(node.source(), table.missing_);
  }

  std::string word(const std::string& key) override {
    const auto* node = take(key);
    return node != nullptr ? word_of(*node, key) : "";
  }

  Strings words(const std::string& key) override {
    const auto* node = take(key);
    return node != nullptr ? words_of(*node, key) : Strings();
  }

  bool flag(const std::string& key, bool otherwise) override {
    const auto* node = take(key);
    require(node == nullptr || node->is_boolean(), key, "takes true or false");
    return node != nullptr ? node->value_or(otherwise) : otherwise;
  }

  double number(const std::string& key) override {
    const auto* node = take(key);
    require(node == nullptr || (node->is_number() && std::isfinite(node->value_or(0.0))), key, "takes a number");
    return node != nullptr ? node->value_or(0.0) : 0;
  }

  std::map<std::string, Strings> lists(const std::string& key) override { return entries(key, words_of); }
  std::map<std::string, std::string> pairs(const std::string& key) override { return entries(key, word_of); }

  void each(const std::string& key, const Reader& read) override {
    const auto* node = take(key);
    if (node == nullptr) return;
    if (const auto* array = node->as_array()) {
      for (const auto& item : *array) read_whole(item, key, read);
    } else {
      read_whole(*node, key, read);
    }
  }

  void require(bool condition, const std::string& key, const std::string& problem) override {
    if (condition) return;
    if (const auto* node = table_.get(key)) fail_at(node->source(), text("'{}' {}", key, problem));
    // Kept for the end, since a misspelling of the key is the better message.
    if (missing_.empty()) missing_ = text("'{}' is missing; it {}", key, problem);
  }

 private:
  explicit TomlTable(const toml::table& table) : table_(table) {}

  static const toml::table& table_of(const toml::node& node, const std::string& name) {
    if (!node.is_table()) fail_at(node.source(), text("'{}' must be a table", name));
    return *node.as_table();
  }

  const toml::node* take(const std::string& key) {
    add_once(known_, key);
    return table_.get(key);
  }

  template <class Value>
  std::map<std::string, Value> entries(const std::string& key, Value (*read)(const toml::node&, std::string_view)) {
    std::map<std::string, Value> found;
    if (const auto* node = take(key)) {
      for (const auto& [name, value] : table_of(*node, key)) found.emplace(name.str(), read(value, name.str()));
    }
    return found;
  }

  void reject_unknown_keys() const {
    for (const auto& [key, value] : table_) {
      if (has(known_, key.str())) continue;
      const auto hint = did_you_mean(key.str(), known_);
      fail_at(key.source(),
              text("unknown key '{}'{}", key.str(), hint.empty() ? "; this table takes " + join(known_, ", ") : hint));
    }
  }

  const toml::table& table_;
  Strings known_;
  std::string missing_;
};

}  // namespace

void read_data(std::string_view source, const fs::path& name, const DataTable::Reader& read) {
  TomlTable::read_whole(parse_toml(source, name), "", [&](DataTable& root) {
    const double version = root.number("version");
    root.require(version == 0 || version == data_version, "version",
                 text("must be {} for this gpulaunch", data_version));
    read(root);
  });
}

void read_data_directory(const fs::path& directory, const DataTable::Reader& read) {
  for (const auto& name : list_directory(directory)) {
    if (name.starts_with('.') || !lower(name).ends_with(".toml")) continue;
    read_data(read_toml_file(directory / name, "the file"), directory / name, read);
  }
}

}  // namespace gpulaunch
