// The one file that compiles fmt, which keeps libfmt out of the binary's dependencies.
#define FMT_HEADER_ONLY
#include <fmt/format.h>

#include "launcher/base/text.hpp"

namespace gpulaunch {

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

}  // namespace gpulaunch
