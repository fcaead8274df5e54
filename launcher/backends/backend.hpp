// One value in the user's etcd or file, which every node of a job can reach.
#pragma once

#include "launcher/base/async.hpp"
#include "launcher/model/settings.hpp"
#include "launcher/process/reaper.hpp"

namespace gpulaunch {

class BackendError : public std::runtime_error {
 public:
  enum class Kind { unreachable, refused };
  BackendError(Kind kind, const std::string& problem) : std::runtime_error(problem), kind_(kind) {}
  // Trying again is no use.
  [[nodiscard]] bool is_refusal() const { return kind_ == Kind::refused; }

 private:
  Kind kind_;
};

// An empty value stands for none. Both calls throw BackendError.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // As in "etcd at host:2379".
  [[nodiscard]] virtual std::string name() const = 0;
  virtual Async<std::string> get(Instant deadline) = 0;
  // Does nothing where the value is another than expected.
  virtual Async<> compare_set(std::string expected, std::string desired, Instant deadline) = 0;
};

std::unique_ptr<Backend> make_etcd_backend(Loop& loop, Reaper& reaper, const BackendSettings& settings,
                                           const std::string& run_id, const Environment& env);
std::unique_ptr<Backend> make_file_backend(Loop& loop, const std::string& path, const std::string& run_id);

}  // namespace gpulaunch
