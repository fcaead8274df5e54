#include "launcher/report/event_log.hpp"

#include <fcntl.h>

#include "launcher/base/fd.hpp"
#include "launcher/base/log.hpp"
#include "launcher/base/text.hpp"
#include "launcher/base/threads.hpp"

namespace gpulaunch {

Json notice_json(const message::Notice& notice) {
  Json line{{"event", notice.is_warning ? "warning" : "note"}, {"message", notice.words}};
  if (notice.id.empty()) return line;
  line.update({{"id", notice.id}, {"ranks", notice.ranks}, {"host", notice.host}, {"seconds", notice.seconds}});
  if (!notice.late_on.empty()) line["late_on"] = notice.late_on;
  return line;
}

Json event_json(const Event& event) {
  return std::visit(
      Overloaded{
          [](const event::Formed& formed) {
            const auto& place = formed.place;
            return Json{{"event", "formed"},
                        {"node_rank", place.node_rank},
                        {"nodes", place.nodes},
                        {"world_size", place.world_size}};
          },
          [](const event::Spare&) { return Json{{"event", "spare"}}; },
          [](const event::Checked& checked) {
            return Json{{"event", checked.report.earlier_checks_stand ? "diagnosed" : "checked"},
                        {"findings", checked.report.findings}};
          },
          [](const event::Started& started) {
            return Json{{"event", "started"},
                        {"attempt", started.attempt},
                        {"first_rank", started.first_rank},
                        {"workers", started.workers}};
          },
          [](const event::Notice& heard) { return notice_json(heard.notice); },
          [](const event::Monitored& seen) { return Json{{"event", "monitored"}, {"findings", seen.findings}}; },
          [](const event::Stopping& stopping) {
            return Json{{"event", "stopping"}, {"attempt", stopping.order.attempt}, {"message", stopping.order.reason}};
          },
          [](const event::Regrouping& regrouping) {
            const auto& regroup = regrouping.regroup;
            if (regroup.reason.empty()) return Json();
            return Json{{"event", "restarting"},
                        {"message", regroup.reason},
                        {"restarts", regroup.history.restarts},
                        {"failure", regroup.after}};
          },
          [](const event::Ended& ended) {
            const auto& ending = ended.ending;
            return Json{{"event", "ended"},          {"status", ending.status}, {"message", ending.reason},
                        {"failure", ending.failure}, {"stop", ending.stop},     {"seconds_spent", ending.spent}};
          },
          [](const event::Requeuing& requeuing) {
            return Json{{"event", "requeuing"}, {"message", requeuing.words}, {"excluded", requeuing.excluded}};
          },
          [](const auto&) { return Json(); },
      },
      event);
}

void EventLog::add(Json event) {
  constexpr std::size_t most_queued = 16U << 20U;
  if (path_.empty() || queued_.size() > most_queued) return;
  event["time"] = seconds_since_epoch();
  queued_ += dump_json(event) + '\n';
  if (std::exchange(idle_, false)) writing_.start(write_queued());
}

Async<> EventLog::write_queued() {
  while (!queued_.empty()) {
    const std::function<void()> write = [path = path_, lines = std::exchange(queued_, {})] {
      const Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
      if (const int error = file ? write_all(file.get(), lines) : errno; error != 0)
        log::warn(text("cannot write {}: {}", path, error_text(error)));
    };
    co_await run_blocking(loop_, write, never);
  }
  idle_ = true;
}

}  // namespace gpulaunch
