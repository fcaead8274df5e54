// A frame is a 32-bit big-endian length and that many bytes.
#pragma once

#include <arpa/inet.h>
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>

namespace gpulaunch::frame {

inline constexpr std::size_t header_size = 4;
inline constexpr std::size_t opening_limit = 8U << 10U;

inline std::string header(std::size_t length) {
  const std::uint32_t swapped = htonl(length);
  return {reinterpret_cast<const char*>(&swapped), sizeof swapped};
}

inline std::uint32_t read_length(std::string_view header) {
  std::uint32_t swapped = 0;
  std::memcpy(&swapped, header.data(), std::min(header.size(), sizeof swapped));
  return ntohl(swapped);
}

}  // namespace gpulaunch::frame
