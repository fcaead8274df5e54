#include "launcher/base/toml.hpp"

#include <cerrno>

#include "launcher/base/status.hpp"

namespace gpulaunch {

namespace {

// toml++ limits nested values, but follows a dotted key of any length by recursion.
void reject_deep_keys(std::string_view source, const fs::path& path) {
  constexpr int max_parts = 256;
  for (int number = 1; const auto& line : split(source, '\n')) {
    int parts = 1;
    char quote = 0;
    for (std::size_t at = 0; at < line.size() && (quote != 0 || line[at] != '#'); ++at) {
      const char letter = line[at];
      if (quote == '"' && letter == '\\') {
        ++at;
      } else if (quote != 0 ? letter == quote : letter == '"' || letter == '\'') {
        quote = quote != 0 ? '\0' : letter;
      } else if (quote == 0 && (letter == ',' || letter == '=')) {
        parts = 1;
      } else if (quote == 0 && letter == '.' && ++parts > max_parts) {
        throw UsageError(text("{}:{}: a key has more than {} dotted parts", path.string(), number, max_parts));
      }
    }
    ++number;
  }
}

}  // namespace

std::string read_toml_file(const fs::path& path, std::string_view what) {
  constexpr std::size_t max_size = 1U << 20U;
  auto source = read_file(path, max_size + 1);
  if (!source) {
    const auto reason = error_text(errno);
    throw UsageError(text("cannot read {} {}: {}", what, path.string(), reason));
  }
  if (source->size() > max_size) throw UsageError(text("{} is over the limit of 1 MiB", path.string()));
  return std::move(*source);
}

toml::table parse_toml(std::string_view source, const fs::path& path) {
  if (contains(source, std::string_view("\0", 1))) {
    throw UsageError(text("{} holds NUL bytes, as a UTF-16 file does. Save it as UTF-8", path.string()));
  }
  reject_deep_keys(source, path);
  try {
    return toml::parse(source, path.string());
  } catch (const toml::parse_error& error) {
    fail_at(error.source(), std::string(error.description()));
  }
}

std::string place_of(const toml::source_region& where) {
  return text("{}:{}:{}", where.path ? *where.path : "", where.begin.line, where.begin.column);
}

void fail_at(const toml::source_region& where, const std::string& problem) {
  throw UsageError(text("{}: {}", place_of(where), problem));
}

}  // namespace gpulaunch
