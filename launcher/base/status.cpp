#include "launcher/base/status.hpp"

#include <sys/resource.h>
#include <boost/system/system_error.hpp>
#include <system_error>
#include "launcher/base/text.hpp"

namespace gpulaunch {
namespace {

// "ulimit -n is 64"; empty when there is no limit.
std::string describe_limit(int resource, char letter, rlim_t unit = 1) {
  rlimit limit{};
  ::getrlimit(resource, &limit);
  return limit.rlim_cur == RLIM_INFINITY ? "" : text(" (ulimit -{} is {})", letter, limit.rlim_cur / unit);
}

std::string name_the_limit(int error_number) {
  const auto memory = describe_limit(RLIMIT_AS, 'v', 1024);
  if (error_number == EMFILE) return ". Raise the limit on open files" + describe_limit(RLIMIT_NOFILE, 'n');
  if (error_number == ENOMEM && !memory.empty()) return ". Raise the limit on memory" + memory;
  if (error_number != EAGAIN) return "";
  // A thread's stack is memory too.
  return text(". Raise the limit on processes and threads{} or the container's pids.max{}",
              describe_limit(RLIMIT_NPROC, 'u'), memory.empty() ? "" : ", or the limit on memory" + memory);
}

}  // namespace

LaunchError as_launch_error(const std::exception& error) {
  const auto of_the_system = [](const std::string& what, int error_number) {
    return LaunchError(exit_status::internal_error, what + name_the_limit(error_number));
  };
  if (const auto* known = dynamic_cast<const LaunchError*>(&error)) return *known;
  if (const auto* failed = dynamic_cast<const std::system_error*>(&error))
    return of_the_system(failed->what(), failed->code().value());
  if (const auto* failed = dynamic_cast<const boost::system::system_error*>(&error))
    return of_the_system(failed->what(), failed->code().value());
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return of_the_system("out of memory", ENOMEM);
  return {exit_status::internal_error, text("internal error: {}", error.what())};
}

}  // namespace gpulaunch
