#include "launcher/net/seal.hpp"

#include <sodium.h>

#include <stdexcept>

namespace gpulaunch {
namespace {

const unsigned char* bytes_of(std::string_view value) { return reinterpret_cast<const unsigned char*>(value.data()); }
unsigned char* room_in(std::string& value) { return reinterpret_cast<unsigned char*>(value.data()); }

void start_sodium() {
  if (sodium_init() < 0) throw std::runtime_error("libsodium did not start");
}

}  // namespace

std::string random_bytes(std::size_t count) {
  start_sodium();
  std::string bytes(count, '\0');
  randombytes_buf(bytes.data(), count);
  return bytes;
}

std::uint64_t random_number() {
  start_sodium();
  return (std::uint64_t{randombytes_random()} << 32U) | randombytes_random() | 1U;
}

std::string hexadecimal(std::string_view bytes) {
  std::string digits(2 * bytes.size() + 1, '\0');
  return sodium_bin2hex(digits.data(), digits.size(), bytes_of(bytes), bytes.size());
}

std::string digest_of(std::string_view bytes) {
  start_sodium();
  std::string digest(crypto_generichash_BYTES_MIN, '\0');
  crypto_generichash(room_in(digest), digest.size(), bytes_of(bytes), bytes.size(), nullptr, 0);
  return digest;
}

bool stands_for_token(std::string_view offered, std::string_view token) {
  std::string hash(crypto_hash_sha256_BYTES, '\0');
  crypto_hash_sha256(room_in(hash), bytes_of(token), token.size());
  // Comparing digests says nothing of where the texts differ.
  const auto digest = digest_of(offered);
  return digest == digest_of(token) || digest == digest_of(hexadecimal(hash));
}

Seal::Seal(std::string_view token, std::string_view nonces, Side side) {
  start_sodium();
  std::array<unsigned char, crypto_generichash_KEYBYTES> secret{};
  crypto_generichash(secret.data(), secret.size(), bytes_of(token), token.size(), nullptr, 0);
  const auto derive = [&](Direction& direction, bool from_client) {
    const auto purpose = std::string(from_client ? "gpulaunch client" : "gpulaunch server").append(nonces);
    crypto_generichash(direction.key.data(), direction.key.size(), bytes_of(purpose), purpose.size(), secret.data(),
                       secret.size());
  };
  derive(outgoing_, side == Side::client);
  derive(incoming_, side != Side::client);
}

std::string Seal::close(std::string_view plain) {
  std::string sealed(plain.size() + overhead, '\0');
  sodium_increment(outgoing_.count.data(), outgoing_.count.size());
  crypto_aead_chacha20poly1305_ietf_encrypt(room_in(sealed), nullptr, bytes_of(plain), plain.size(), nullptr, 0,
                                            nullptr, outgoing_.count.data(), outgoing_.key.data());
  return sealed;
}

std::optional<std::string> Seal::open(std::string_view sealed) {
  if (sealed.size() < overhead) return std::nullopt;
  std::string plain(sealed.size() - overhead, '\0');
  sodium_increment(incoming_.count.data(), incoming_.count.size());
  const int result =
      crypto_aead_chacha20poly1305_ietf_decrypt(room_in(plain), nullptr, nullptr, bytes_of(sealed), sealed.size(),
                                                nullptr, 0, incoming_.count.data(), incoming_.key.data());
  return result == 0 ? std::optional(std::move(plain)) : std::nullopt;
}

}  // namespace gpulaunch
