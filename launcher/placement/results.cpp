#include "launcher/placement/results.hpp"

#include <boost/asio/write.hpp>

#include "launcher/model/function_call.hpp"
#include "launcher/net/seal.hpp"
#include "launcher/process/file_stream.hpp"

namespace gpulaunch {
namespace {

// How much of it is output for certain. Its end may be the start of the mark.
std::size_t length_before(std::string_view bytes, std::string_view mark) {
  if (const auto found = bytes.find(mark); found != std::string_view::npos) return found;
  const auto last = bytes.rfind(mark.front());
  return last != std::string_view::npos && mark.starts_with(bytes.substr(last)) ? last : bytes.size();
}

}  // namespace

std::string make_results_mark() { return '\1' + hexadecimal(random_bytes(16)); }

Async<> receive_results(Loop& loop, Fd from_node, Fd console, std::string mark, fs::path directory) {
  asio::posix::stream_descriptor input(loop, from_node.release());
  asio::posix::stream_descriptor output(loop, console.release());
  std::vector<char> chunk(64U << 10U);
  std::string unread;
  ErrorCode ended;
  ErrorCode ignored;
  while (!ended && !unread.starts_with(mark)) {
    const auto got = co_await input.async_read_some(asio::buffer(chunk), into(ended));
    unread.append(chunk.data(), got);
    const auto length = ended ? unread.size() : length_before(unread, mark);
    co_await asio::async_write(output, asio::buffer(unread, length), into(ignored));
    unread.erase(0, length);
  }
  output.close();
  if (ended) co_return;
  FileReceiver files(directory, function_call::output_prefix);
  files.take(std::string_view(unread).substr(mark.size()));
  while (!ended) {
    const auto got = co_await input.async_read_some(asio::buffer(chunk), into(ended));
    files.take({chunk.data(), got});
  }
}

}  // namespace gpulaunch
