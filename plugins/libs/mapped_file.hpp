#pragma once

#include <sys/types.h>

#include <memory>
#include <string_view>

#include "launcher/sdk/values.hpp"

namespace gpulaunch::libraries {

// Libraries run to a gigabyte, and a few pages of each are read.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);

  // As a readable, regular file.
  [[nodiscard]] bool exists() const { return identity_.second != 0; }
  [[nodiscard]] std::pair<dev_t, ino_t> identity() const { return identity_; }
  [[nodiscard]] std::string_view bytes() const { return {static_cast<const char*>(mapping_.get()), size_}; }

 private:
  std::shared_ptr<void> mapping_;
  std::size_t size_ = 0;
  std::pair<dev_t, ino_t> identity_;
};

}  // namespace gpulaunch::libraries
