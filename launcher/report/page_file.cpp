#include "launcher/report/page_file.hpp"

#include "launcher/base/files.hpp"
#include "launcher/base/log.hpp"
#include "launcher/base/threads.hpp"
#include "launcher/report/job_page.hpp"

namespace gpulaunch {
namespace {

constexpr auto page_interval = 2s;

// Empty, or what went wrong.
std::string write_page(const std::string& path, const std::string& page, bool is_last) {
  // A pipe or a terminal gets one page.
  if (!is_last && path_exists(path) && !is_plain_file(path)) return "";
  try {
    replace_file(path, page);
  } catch (const std::system_error& error) {
    return error.code().message();
  }
  return "";
}

}  // namespace

// Nodes may share the file, and only node rank 0 hears of every rank.
bool PageFile::is_ours() const {
  const auto& ending = state_.ending;
  if (state_.speaks_for_job || (!state_.place && state_.prints && !state_.was_spare)) return true;
  if (ending && state_.place && state_.place->node_rank == 0) return true;
  return ending && ending->failure && ending->failure->kind == FailureKind::lost_node && !ending->told_by_another;
}

void PageFile::add(const Event& event) {
  if (path_.empty()) return;
  timeline_.add(event, state_, seconds_since_epoch());
  is_stale_ = is_ours();
  has_read_past_ = has_read_past_ && is_stale_;
  if (state_.place) owner_.instance = state_.place->history.instance;
  if (state_.ending) ended_.notify();
  if (is_stale_ && !std::exchange(is_writing_, true)) writing_.start(write_while_stale());
}

Async<> PageFile::take_up_past() {
  if (!std::exchange(has_read_past_, true)) {
    const std::function<std::optional<PagePast>()> read = [path = path_] {
      return is_plain_file(path) ? read_past(read_file(path).value_or("")) : std::nullopt;
    };
    past_ = co_await try_blocking(loop_, read, page_interval);
  }
  if (!past_ || !owner_.follows(past_->owner)) co_return;
  continue_from(std::move(*past_), owner_, timeline_);
  past_.reset();
}

Async<> PageFile::write_while_stale() {
  while (std::exchange(is_stale_, false)) {
    co_await take_up_past();
    const double now = seconds_since_epoch();
    const std::function<std::string()> write =
        [path = path_, page = job_page(state_, timeline_, now) + encode_past(owner_, timeline_, now),
         is_last = state_.ending.has_value()] { return write_page(path, page, is_last); };
    // No deadline, or an old page could land on a newer one.
    const auto problem = co_await try_blocking(loop_, write, from_seconds(HUGE_VAL));
    if (!problem.empty() && !std::exchange(has_warned_, true)) log::warn(text("cannot write {}: {}", path_, problem));
    if (!state_.ending) co_await ended_.wait(Clock::now() + page_interval);
  }
  is_writing_ = false;
}

}  // namespace gpulaunch
