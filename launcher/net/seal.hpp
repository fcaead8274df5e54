// Encrypts and authenticates one connection's frames under the job's token.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace gpulaunch {

inline constexpr std::size_t nonce_size = 32;

std::string random_bytes(std::size_t count);
// Never 0.
std::uint64_t random_number();
std::string hexadecimal(std::string_view bytes);
// 16 bytes of BLAKE2b.
std::string digest_of(std::string_view bytes);
// Whether it is the token, or the token's SHA-256 in hexadecimal, which cannot join a job. In constant time.
bool stands_for_token(std::string_view offered, std::string_view token);

// Each direction has its own key, which both sides' nonces go into, and counts its frames. So a frame cannot be moved
// to another connection, sent back, repeated or left out.
class Seal {
 public:
  enum class Side { client, server };
  static constexpr std::size_t overhead = 16;

  Seal(std::string_view token, std::string_view nonces, Side side);
  std::string close(std::string_view plain);
  std::optional<std::string> open(std::string_view sealed);

 private:
  struct Direction {
    std::array<unsigned char, 32> key{};
    std::array<unsigned char, 12> count{};
  };
  Direction outgoing_;
  Direction incoming_;
};

}  // namespace gpulaunch
