#include "launcher/placement/remote.hpp"

#include <fcntl.h>

#include <cstdlib>

#include "launcher/base/files.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/net/seal.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/protocol/handshake.hpp"

namespace gpulaunch::remote {
namespace {

constexpr std::size_t length_digits = 10;
constexpr auto greeting_time = 5s;

// Exactly, since the signals that follow are the keeper's to read.
std::string read_input(std::size_t size) {
  std::string bytes(size, '\0');
  for (std::size_t done = 0; done < size;) {
    const auto got = ::read(STDIN_FILENO, &bytes[done], size - done);
    // The starter gave up on another host, and says so itself.
    if (got <= 0) ::_exit(exit_status::job_broken);
    done += got;
  }
  return bytes;
}

std::string encode_block(const std::string& bytes) { return text("{:0{}}", bytes.size(), length_digits) + bytes; }

std::string read_block() { return read_input(parse_integer(read_input(length_digits)).value_or(0)); }

Async<> answer(Loop& loop, Invitation invitation) {
  const Strings addresses(1, invitation.host);
  const Credentials credentials{invitation.token};
  const auto connection = co_await dial_server(loop, addresses, invitation.port, credentials, greeting_time);
  write_all(STDOUT_FILENO, text("{}{:d}\n", reaches_server, connection.channel != nullptr));
}

void answer_invitation() {
  const auto fields = decode_command(read_block()).argv;
  const Invitation invitation{fields.at(0), static_cast<int>(parse_integer(fields.at(1)).value_or(0)), fields.at(2)};
  if (invitation.port == 0) return;
  Loop loop(1);
  start(loop, answer(loop, invitation));
  loop.run();
}

}  // namespace

// One line with no single quote, backslash or exclamation mark, so that every login shell passes it on as it is.
// An existing copy is never replaced: on a shared home, another host may be running it.
std::string bootstrap_command() {
  return text(
      R"sh(sh -c 'read -r id size; IFS= read -r f; )sh"
      R"sh(use() {{ [ "$("$f" {} 2>/dev/null </dev/null)" = "$id" ] && exec "$f" {}; }}; use; )sh"
      R"sh(d=${{XDG_CACHE_HOME:-$HOME/.cache}}/gpulaunch/$id; f=$d/gpulaunch; use; )sh"
      R"sh(mkdir -p "$d" 2>/dev/null && [ -w "$d" ] || d=$(mktemp -d); f=$d/gpulaunch; t=$(mktemp "$d/XXXXXX") || exit; )sh"
      R"sh(echo; echo {}; head -c "$size" >"$t"; chmod 700 "$t"; [ $(wc -c <"$t") = "$size" ] && mv -n "$t" "$f"; )sh"
      R"sh(rm -f "$t"; use; "$f" --version >&2; exit 126')sh",
      identity_argument, node_argument, wants_program);
}

std::string own_program() { return read_file("/proc/self/exe", SIZE_MAX).value_or(""); }

std::string identity_of(std::string_view program) { return hexadecimal(digest_of(program)); }

std::string encode(const Order& order) {
  Command all{{order.directory, dump_json(order.node)}, order.env};
  append(all.argv, order.words);
  return encode_block(encode_command(all)) + encode_block(order.callers_files);
}

std::string encode(const Invitation& invitation) {
  return encode_block(encode_command({{invitation.host, std::to_string(invitation.port), invitation.token}}));
}

Order accept_order(Fd& control) {
  write_all(STDOUT_FILENO, text("\n{}{}\n", ready, value_of(current_environment(), "SSH_CONNECTION")));
  answer_invitation();
  const auto all = decode_command(read_block());
  auto callers_files = read_block();
  control = Fd(checked(::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3), "dup"));
  ::dup2(Fd(::open("/dev/null", O_RDONLY | O_CLOEXEC)).get(), STDIN_FILENO);
  Order order{all.argv.at(0), parse_json(all.argv.at(1)).get<SshNode>(), {all.argv.begin() + 2, all.argv.end()}};
  order.callers_files = std::move(callers_files);
  for (const auto& [name, value] : all.env) ::setenv(name.c_str(), value.c_str(), 1);
  if (::chdir(order.directory.c_str()) != 0)
    throw LaunchError(exit_status::not_found, text("on {}, cannot enter the working directory {}: {}", host_name(),
                                                   order.directory, error_text(errno)));
  return order;
}

}  // namespace gpulaunch::remote
