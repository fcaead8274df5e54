#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace gpulaunch {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Duration = Clock::duration;

inline constexpr Instant never = Instant::max();

// Times arrive from peers and plugins, so they are held to a range that cannot overflow an Instant.
inline Duration from_seconds(double seconds) {
  constexpr double ten_years = 10 * 365 * 86400.0;
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(std::clamp(seconds, 0.0, ten_years)));
}

inline double to_seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

inline double seconds_since_epoch() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// The timeout that makes poll(2) return at the deadline.
inline int poll_timeout(Instant deadline) {
  if (deadline == never) return -1;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  return static_cast<int>(std::clamp<std::int64_t>(left, 0, INT32_MAX));
}

}  // namespace gpulaunch
