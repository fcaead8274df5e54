// Plugins' data in TOML, built in or a site's own, read strictly. Every fault is a UsageError with its place.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "launcher/base/files.hpp"

namespace gpulaunch {

// A missing key gives an empty value. A key that is never asked for is an error.
class DataTable {
 public:
  using Reader = std::function<void(DataTable&)>;

  DataTable() = default;
  DataTable(const DataTable&) = delete;
  DataTable& operator=(const DataTable&) = delete;
  virtual ~DataTable() = default;

  virtual std::string word(const std::string& key) = 0;
  // A list, or one text.
  virtual Strings words(const std::string& key) = 0;
  virtual bool flag(const std::string& key, bool otherwise) = 0;
  virtual double number(const std::string& key) = 0;
  // A table whose keys are the file's to choose.
  virtual std::map<std::string, Strings> lists(const std::string& key) = 0;
  virtual std::map<std::string, std::string> pairs(const std::string& key) = 0;
  // Once for [key], or for each [[key]].
  virtual void each(const std::string& key, const Reader& read) = 0;
  // Fails at the key, or at the table where the key is missing.
  virtual void require(bool condition, const std::string& key, const std::string& problem) = 0;
};

void read_data(std::string_view source, const fs::path& name, const DataTable::Reader& read);
// Each *.toml of a directory that need not exist, by name.
void read_data_directory(const fs::path& directory, const DataTable::Reader& read);

}  // namespace gpulaunch
