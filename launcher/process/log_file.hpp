#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "launcher/base/fd.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {

// A file of worker output. What cannot be written is dropped, with one warning for all files together.
class LogFile {
 public:
  // Throws std::system_error.
  explicit LogFile(std::string path);
  void write(std::string_view bytes);
  // Gives up the descriptor until the next write.
  void close() { file_.reset(); }

 private:
  std::string path_;
  Fd file_;
};

// Copies the lines that hold any of the filters to a file.
class LineFilter {
 public:
  LineFilter(std::shared_ptr<LogFile> file, Strings filters, std::string prefix);
  void feed(std::string_view bytes);
  // Takes a last line that has no newline.
  void finish();

 private:
  std::shared_ptr<LogFile> file_;
  Strings filters_;
  std::string prefix_;
  std::string line_;
};

}  // namespace gpulaunch
