// The file has the format of PyTorch's FileStore, so that a torchrun may use it too: under flock, each change appends a
// key and a value, each after its length in 32 bits.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cstring>

#include "launcher/backends/backend.hpp"
#include "launcher/base/fd.hpp"
#include "launcher/base/threads.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t largest_store_file = 256U << 20U;

std::string store_field(const std::string& content) {
  const auto size = static_cast<std::uint32_t>(content.size());
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + content;
}

std::string_view take_store_field(std::string_view& rest) {
  std::uint32_t size = 0;
  if (rest.size() >= sizeof size) std::memcpy(&size, rest.data(), sizeof size);
  if (rest.size() < sizeof size + size)
    throw BackendError(BackendError::Kind::refused, "it holds something else than a store, and is left as it is");
  return std::exchange(rest, rest.substr(sizeof size + size)).substr(sizeof size, size);
}

// Blocks.
class LockedStore {
 public:
  explicit LockedStore(const std::string& path)
      : file_(::open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0644)) {
    if (!file_) fail("cannot open it", errno);
    if (TEMP_FAILURE_RETRY(::flock(file_.get(), LOCK_EX)) != 0) fail("cannot lock it", errno);
  }
  LockedStore(const LockedStore&) = delete;
  LockedStore& operator=(const LockedStore&) = delete;
  // A child that is being forked shares the descriptor, so closing it may not be enough.
  ~LockedStore() { ::flock(file_.get(), LOCK_UN); }

  [[nodiscard]] std::string get(const std::string& key) const {
    struct stat status{};
    if (::fstat(file_.get(), &status) != 0) fail("cannot read it", errno);
    if (!S_ISREG(status.st_mode) || std::cmp_greater(status.st_size, largest_store_file))
      throw BackendError(BackendError::Kind::refused,
                         text("it is no plain file of up to {} MiB", largest_store_file >> 20U));
    std::string content(status.st_size, '\0');
    if (::pread(file_.get(), content.data(), content.size(), 0) != status.st_size) fail("cannot read it", EIO);
    std::string_view value;
    for (std::string_view rest = content; !rest.empty();) {
      const bool is_ours = take_store_field(rest) == key;
      if (const auto next = take_store_field(rest); is_ours) value = next;
    }
    return std::string(value);
  }

  void set(const std::string& key, const std::string& value) const {
    const auto size = ::lseek(file_.get(), 0, SEEK_END);
    const int error = write_all(file_.get(), store_field(key) + store_field(value));
    if (error == 0) return;
    // Half an entry would spoil the file for everyone.
    std::ignore = ::ftruncate(file_.get(), size);
    fail("cannot write it", error);
  }

 private:
  [[noreturn]] static void fail(const char* what, int error) {
    using enum BackendError::Kind;
    throw BackendError(error == EIO || error == ESTALE ? unreachable : refused,
                       text("{}: {}", what, error_text(error)));
  }

  Fd file_;
};

class FileStore : public Backend {
 public:
  FileStore(Loop& loop, std::string path, const std::string& run_id)
      : loop_(loop), path_(std::move(path)), key_("/gpulaunch." + run_id) {}

  [[nodiscard]] std::string name() const override { return "the file " + path_; }

  Async<std::string> get(Instant deadline) override {
    return run([path = path_, key = key_] { return LockedStore(path).get(key); }, deadline);
  }

  Async<> compare_set(std::string expected, std::string desired, Instant deadline) override {
    const std::function<std::string()> swap = [path = path_, key = key_, expected, desired] {
      const LockedStore store(path);
      auto value = store.get(key);
      if (value == expected) store.set(key, desired);
      return value;
    };
    co_await run(swap, deadline);
  }

 private:
  // A file system that hangs keeps one thread, and no other starts.
  Async<std::string> run(std::function<std::string()> work, Instant deadline) {
    std::optional<std::string> value;
    if (!is_busy_->exchange(true)) {
      const auto work_alone = [work, is_busy = is_busy_] {
        const OnExit done([&] { *is_busy = false; });
        return work();
      };
      value = co_await call_blocking(loop_, work_alone, deadline);
    }
    if (!value) throw BackendError(BackendError::Kind::unreachable, "it is locked, or its file system does not answer");
    co_return *value;
  }

  Loop& loop_;
  std::string path_;
  std::string key_;
  std::shared_ptr<std::atomic<bool>> is_busy_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace

std::unique_ptr<Backend> make_file_backend(Loop& loop, const std::string& path, const std::string& run_id) {
  return std::make_unique<FileStore>(loop, path, run_id);
}

}  // namespace gpulaunch
