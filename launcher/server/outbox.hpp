#pragma once

#include <utility>
#include <variant>
#include "launcher/protocol/messages.hpp"

namespace gpulaunch {

namespace action {
struct Send {
  MemberId to = 0;
  message::ToAgent message;
};
// The job has all the members that it wants.
struct JobIsFull {};
// Empty the workers' store and cut its clients.
struct ResetStore {};
// Stop listening, so that rank 0 can.
struct ReleasePort {};
// Tell the job which keys the store's clients wait for.
struct LookAtStore {};
}  // namespace action

using Action =
    std::variant<action::Send, action::JobIsFull, action::ResetStore, action::ReleasePort, action::LookAtStore>;
using Actions = std::vector<Action>;

// What the parts of a Job have asked for since it last returned.
class Outbox {
 public:
  template <class Step>
  void add(Step step) {
    actions_.emplace_back(std::move(step));
  }
  void send(MemberId to, message::ToAgent outgoing) { add(action::Send{to, std::move(outgoing)}); }
  Actions take() { return std::exchange(actions_, {}); }

 private:
  Actions actions_;
};

}  // namespace gpulaunch
