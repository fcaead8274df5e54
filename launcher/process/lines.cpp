#include "launcher/process/lines.hpp"

#include <utility>

namespace gpulaunch {

std::string LineBuffer::feed(std::string_view bytes) {
  const auto end = bytes.find_last_of("\r\n");
  if (end == std::string_view::npos) {
    held_ += bytes;
    return held_.size() >= max_line ? flush() : std::string();
  }
  return std::exchange(held_, bytes.substr(end + 1)).append(bytes.substr(0, end + 1));
}

std::string LineBuffer::flush() { return std::exchange(held_, {}); }

std::string LineWriter::render(std::string_view content, Cursor& cursor) {
  if (last_ != '\n' && cursor.open_line_of != id_) {
    // Another writer has ended our line for us.
    last_ = '\n';
    if (content.starts_with('\n')) content.remove_prefix(1);
  }
  if (content.empty()) return {};
  std::string out = cursor.open_line_of != 0 && cursor.open_line_of != id_ ? "\n" : "";
  cursor.open_line_of = content.back() == '\n' ? 0 : id_;
  if (prefix_.empty()) {
    last_ = content.back();
    return out.append(content);
  }
  out.reserve(content.size() + content.size() / 4);
  while (!content.empty()) {
    auto piece = content.substr(0, std::min(content.find('\n'), content.size() - 1) + 1);
    piece = piece.substr(0, std::min(piece.find('\r'), piece.size() - 1) + 1);
    // A progress bar redraws from the left margin, so the prefix is drawn again too; CRLF is one line end.
    if (last_ == '\n' || (last_ == '\r' && piece != "\n")) out += prefix_;
    out += piece;
    last_ = piece.back();
    content.remove_prefix(piece.size());
  }
  return out;
}

}  // namespace gpulaunch
