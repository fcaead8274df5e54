#include "launcher/process/file_stream.hpp"

namespace gpulaunch {

void stream_files(const fs::path& directory, std::string_view prefix,
                  const std::function<void(std::string_view)>& send) {
  for (const auto& name : list_directory(directory)) {
    if (!name.starts_with(prefix)) continue;
    const auto content = read_file(directory / name, SIZE_MAX);
    if (!content) throw std::system_error(errno, std::generic_category(), directory / name);
    send(text("{}/{}\n", name, content->size()));
    send(*content);
  }
}

void FileReceiver::take(std::string_view bytes) {
  unread_ += bytes;
  for (auto end = unread_.find('\n'); end != std::string::npos; end = unread_.find('\n')) {
    const auto header = split(unread_.substr(0, end), '/');
    const auto size = header.size() == 2 ? parse_integer(header.back()).value_or(-1) : -1;
    if (size < 0 || !header.front().starts_with(prefix_))
      throw std::system_error(EBADMSG, std::generic_category(), "cannot receive a file");
    if (std::cmp_less(unread_.size() - end - 1, size)) return;
    replace_file(directory_ / header.front(), std::string_view(unread_).substr(end + 1, size));
    unread_ = unread_.substr(end + 1 + size);
  }
}

}  // namespace gpulaunch
