#include "launcher/diagnosis/bad_hosts_file.hpp"

#include <sys/stat.h>

#include <thread>

#include "launcher/base/time.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t largest_file = 4U << 20U;
// A holder needs milliseconds. This is timed by whoever waits, since the hosts' clocks may differ.
constexpr auto abandoned_after = 3s;

struct DamagedFile : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// mkdir is atomic on every shared file system, where flock may be refused, or hold for one host alone.
class DirectoryLock {
 public:
  explicit DirectoryLock(fs::path path) : path_(std::move(path)) {
    fs::file_time_type holder;
    for (auto since = Clock::now(); ::mkdir(path_.c_str(), 0700) != 0; std::this_thread::sleep_for(5ms)) {
      if (errno != EEXIST) throw std::system_error(errno, std::generic_category());
      std::error_code ignored;
      if (const auto made = fs::last_write_time(path_, ignored); std::exchange(holder, made) != made)
        since = Clock::now();
      if (Clock::now() - since >= abandoned_after) fs::remove(path_);
    }
  }
  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;
  ~DirectoryLock() { ::rmdir(path_.c_str()); }

 private:
  fs::path path_;
};

}  // namespace

BadHosts read_bad_hosts(const fs::path& path) {
  if (!path_exists(path)) return {};
  if (!fs::is_regular_file(path)) throw std::runtime_error(text("{} is not a file", path.string()));
  const auto content = read_file(path, largest_file);
  if (!content) throw std::runtime_error(text("cannot read {}: {}", path.string(), error_text(errno)));
  if (trim(*content).empty()) return {};
  BadHosts hosts;
  try {
    const auto json = parse_json(*content);
    hosts.version = json.at("version").get<int>();
    if (hosts.version <= BadHosts::current_version) hosts = json.get<BadHosts>();
  } catch (const std::exception& error) {
    throw DamagedFile(text("{} is damaged ({})", path.string(), json_problem(error).substr(0, 200)));
  }
  if (hosts.version > BadHosts::current_version)
    throw std::runtime_error(text("{} has format version {}, from a later gpulaunch", path.string(), hosts.version));
  hosts.expire(seconds_since_epoch());
  return hosts;
}

std::string change_bad_hosts(const fs::path& path, const std::function<void(BadHosts&)>& change) try {
  // Through a link, the file would be written in place and under another lock.
  const auto file = fs::weakly_canonical(fs::absolute(path));
  fs::create_directories(file.parent_path());
  const DirectoryLock lock(file.string() + ".lock");
  BadHosts hosts;
  std::string remark;
  try {
    hosts = read_bad_hosts(file);
  } catch (const DamagedFile& damage) {
    const auto aside = file.string() + ".damaged";
    fs::rename(file, aside);
    remark = text("{}, and is now {}", damage.what(), aside);
  }
  change(hosts);
  hosts.version = BadHosts::current_version;
  replace_file(file, dump_json(hosts, 2) + '\n');
  return remark;
} catch (const std::system_error& error) {
  throw std::runtime_error(text("cannot write {}: {}", path.string(), error.code().message()));
}

}  // namespace gpulaunch
