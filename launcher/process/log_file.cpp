#include "launcher/process/log_file.hpp"

#include <fcntl.h>

#include <algorithm>
#include <atomic>

#include "launcher/process/lines.hpp"
#include "launcher/report/log.hpp"

namespace gpulaunch {

LogFile::LogFile(std::string path)
    : path_(std::move(path)),
      file_(checked(::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666), path_)) {}

void LogFile::write(std::string_view bytes) {
  static std::atomic<bool> warned = false;
  if (const int error = write_all(file_.get(), bytes); error != 0 && !warned.exchange(true)) {
    log::warn(text("cannot write {}: {}. Output that does not fit is dropped, and the job goes on", path_,
                   error_text(error)));
  }
}

LineFilter::LineFilter(std::shared_ptr<LogFile> file, Strings filters, std::string prefix)
    : file_(std::move(file)), filters_(std::move(filters)), prefix_(std::move(prefix)) {}

void LineFilter::feed(std::string_view bytes) {
  while (!bytes.empty()) {
    const auto piece = bytes.substr(0, bytes.find('\n'));
    line_ += piece;
    if (piece.size() < bytes.size() || line_.size() >= LineBuffer::max_line) finish();
    bytes.remove_prefix(std::min(piece.size() + 1, bytes.size()));
  }
}

void LineFilter::finish() {
  if (!line_.empty() && std::ranges::any_of(filters_, [&](const auto& filter) { return contains(line_, filter); })) {
    file_->write(prefix_ + line_ + '\n');
  }
  line_.clear();
}

}  // namespace gpulaunch
