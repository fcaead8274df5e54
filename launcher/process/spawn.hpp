#pragma once

#include <sys/types.h>

#include <vector>

#include "launcher/base/environment.hpp"

namespace gpulaunch {

struct Command {
  Strings argv;  // the first is looked up on env's PATH
  Environment env;
  // The child's standard descriptors; -1 keeps ours. It inherits no others.
  int input = -1;
  int output = -1;
  int errors = -1;
  std::vector<int> cpus;  // empty keeps our affinity
};

// Its arguments and environment, byte for byte.
std::string encode_command(const Command& command);
Command decode_command(std::string_view bytes);

// Starts a child in a session of its own, which the kernel kills when the calling thread ends. Does not wait for the
// exec, which may hang on a slow file system: a child that cannot exec says why on stderr and exits 126 or 127.
pid_t spawn(const Command& command);
// Replaces this process.
[[noreturn]] void exec(const Command& command);

// Reaches the child's whole process group, even after the child has exited.
void signal_group(pid_t leader, int signal);
// Has the kernel kill this freshly forked process when its parent ends.
void die_with(pid_t parent);

// Lets the server hold a connection for every worker of a large job. Children get the original limit back.
void raise_descriptor_limit();
// Occupies any closed standard descriptor, so that none of ours takes its number.
void reserve_standard_descriptors();

}  // namespace gpulaunch
