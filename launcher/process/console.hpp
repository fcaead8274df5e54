#pragma once

#include <memory>
#include <string_view>

#include "launcher/process/lines.hpp"

namespace gpulaunch {

enum class Stream { out, err };

int descriptor_of(Stream stream);
// Equal for streams, of any process on any machine, that lead to the same pipe, file or terminal.
std::string destination_id(Stream stream);

// Our stdout and stderr. Made before the agents are forked, so that those on one machine take turns at it.
class Console {
 public:
  Console();

  // A writer that no other process or thread has.
  LineWriter make_writer(std::string prefix);
  // Blocks for as long as the reader does. Returns errno for the stream's first failure; later ones are dropped
  // quietly.
  int write(Stream stream, LineWriter& writer, std::string_view content);
  [[nodiscard]] bool has_failed(Stream stream) const;
  // True for the first caller alone, among all the agents.
  bool claim_final_report();

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
  bool one_destination_;
};

}  // namespace gpulaunch
