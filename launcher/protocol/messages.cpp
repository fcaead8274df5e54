#include "launcher/protocol/messages.hpp"

#include "launcher/base/status.hpp"

namespace gpulaunch::message {

End ending_after(const Signalled& cause, const std::string& host) {
  const auto signal = signal_name(cause.signal);
  if (!cause.planned) return {exit_status::from_signal(cause.signal), text("stopped: {} received {}", host, signal)};
  return {.status = exit_status::unfinished,
          .reason = text("the job is unfinished: it was stopped {}", cause.planned->reason),
          .stop = StopReport{signal, cause.planned->script}};
}

}  // namespace gpulaunch::message
