#include "launcher/process/log_file.hpp"

#include <fcntl.h>

#include <algorithm>
#include <atomic>

#include "launcher/base/log.hpp"
#include "launcher/process/lines.hpp"

namespace gpulaunch {

namespace {

int open_to_append(const std::string& path) {
  return ::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
}

}  // namespace

LogFile::LogFile(std::string path) : path_(std::move(path)), file_(checked(open_to_append(path_), path_)) {}

void LogFile::write(std::string_view bytes) {
  static std::atomic<bool> warned = false;
  if (!file_) file_.reset(open_to_append(path_));
  if (const int error = file_ ? write_all(file_.get(), bytes) : errno; error != 0 && !warned.exchange(true)) {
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
