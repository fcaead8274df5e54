// Files in a stream of bytes. Each is a line with its name and size, and then its content.
#pragma once

#include <functional>

#include "launcher/base/files.hpp"

namespace gpulaunch {

// Those whose names start so, one at a time. Throws std::system_error.
void stream_files(const fs::path& directory, std::string_view prefix,
                  const std::function<void(std::string_view)>& send);

// Writes those whose names start so. A file gets its name once it is whole.
class FileReceiver {
 public:
  FileReceiver(fs::path directory, std::string_view prefix) : directory_(std::move(directory)), prefix_(prefix) {}
  // Throws std::system_error.
  void take(std::string_view bytes);

 private:
  fs::path directory_;
  std::string prefix_;
  std::string unread_;
};

}  // namespace gpulaunch
