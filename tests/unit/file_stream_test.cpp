#include "launcher/process/file_stream.hpp"

#include <doctest/doctest.h>

using namespace gpulaunch;

TEST_CASE("files arrive whole however the stream is cut, and only those of the right names") {
  const TemporaryPath from({}, "from-");
  const TemporaryPath to({}, "to-");
  const std::string content("a\nb/3\n\0c", 8);
  replace_file(from.make() / "out.1", content);
  replace_file(from.find() / "out.empty", "");
  replace_file(from.find() / "in.1", "stays");
  FileReceiver receiver(to.make(), "out.");
  stream_files(from.find(), "out.", [&](std::string_view bytes) {
    for (const char& byte : bytes) receiver.take({&byte, 1});
  });
  CHECK(list_directory(to.find()) == Strings{"out.1", "out.empty"});
  CHECK(read_file(to.find() / "out.1") == content);
  CHECK_THROWS(FileReceiver(to.find(), "out.").take("out./../x/1\n1"));
  CHECK_THROWS(FileReceiver(to.find(), "out.").take("in.call/1\n1"));
  from.remove();
  to.remove();
}
