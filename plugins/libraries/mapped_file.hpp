#pragma once

#include <memory>
#include <string_view>

#include "launcher/base/files.hpp"

namespace gpulaunch::libraries {

// Libraries run to a gigabyte, and a few pages of each are read.
class MappedFile {
 public:
  // Empty for anything but a readable, regular file.
  explicit MappedFile(const fs::path& path);
  [[nodiscard]] std::string_view bytes() const { return {static_cast<const char*>(mapping_.get()), size_}; }

 private:
  std::shared_ptr<void> mapping_;
  std::size_t size_ = 0;
};

}  // namespace gpulaunch::libraries
