#include "launcher/base/json.hpp"

#include <algorithm>
#include "launcher/base/text.hpp"

namespace gpulaunch {
namespace {

bool nests_too_deep(std::string_view source, int max_depth) {
  if (std::ranges::count(source, '{') + std::ranges::count(source, '[') <= max_depth) return false;
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < source.size(); ++i) {
    const char c = source[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '[' || c == '{') {
      if (++depth > max_depth) return true;
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return false;
}

}  // namespace

Json parse_json(std::string_view source, int max_depth) {
  if (nests_too_deep(source, max_depth)) throw std::runtime_error(text("JSON nested more than {} deep", max_depth));
  return Json::parse(source);
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string json_problem(const std::exception& error) {
  std::string_view message = error.what();
  if (message.starts_with("[json.")) message.remove_prefix(message.find(' ') + 1);
  return std::string(message);
}

}  // namespace gpulaunch
