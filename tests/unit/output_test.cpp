#include <doctest/doctest.h>

#include <csignal>

#include "launcher/base/text.hpp"
#include "launcher/diagnosis/post_mortem.hpp"
#include "launcher/model/finding.hpp"
#include "launcher/process/lines.hpp"

using namespace gpulaunch;

namespace {

std::string traceback(const std::string& exception) {
  return "[rank3]: Traceback (most recent call last):\n[rank3]:   File \"t.py\", line 1\n[rank3]: " + exception + "\n";
}

}  // namespace

TEST_CASE("a line is held until it ends, or grows too long") {
  LineBuffer buffer;
  CHECK(buffer.feed("ab").empty());
  CHECK(buffer.feed("c\nd\re") == "abc\nd\r");
  CHECK(buffer.feed(std::string(LineBuffer::max_line, 'x')).size() == LineBuffer::max_line + 1);
  CHECK(buffer.empty());
}

TEST_CASE("two writers never share a line") {
  Cursor cursor;
  LineWriter a(1, "a:");
  LineWriter b(2, "b:");
  CHECK(a.render("one\r\n\ntw", cursor) == "a:one\r\na:\na:tw");
  CHECK(a.render("o", cursor) == "o");
  CHECK(b.render("x\n", cursor) == "\nb:x\n");
  CHECK(a.render("\nnext\n", cursor) == "a:next\n");
}

TEST_CASE("an exit is a victim's only when its first exception is about communication") {
  const std::string during = "\nDuring handling of the above exception, another exception occurred:\n\n";
  const auto lost = traceback("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer");
  const auto bug = traceback("ValueError: bad shape");
  const auto kind = [](const std::string& errors) { return explain_exit({{.code = 1}, errors}).kind; };
  CHECK(kind(lost) == FailureKind::communication);
  CHECK(kind(lost + during + bug) == FailureKind::communication);
  CHECK(kind(bug + during + lost) == FailureKind::error);
  CHECK(kind(lost + "retrying\n" + bug) == FailureKind::error);
  CHECK(kind(bug + "[W] TCPStore sendBytes failed: Broken pipe\n") == FailureKind::error);
  CHECK(explain_exit({{.code = 1}, "noise\n" + bug}).output ==
        "Traceback (most recent call last):\n  File \"t.py\", line 1\nValueError: bad shape");
}

TEST_CASE("a traceback in rich's box is read by its wrapped exception, and not by the code that it quotes") {
  const std::string box =
      "[rank1]: ╭──── Traceback (most recent call last) ────╮\n[rank1]: │ t.py:3 in <module> │\n[rank1]: │   │\n"
      "[rank1]: │ 2 dist.init_process_group('nccl', timeout=long) │\n[rank1]: ╰────╯\n";
  const auto own = explain_exit({{.code = 1}, box + "KeyError: 'x'\nbye\n"});
  CHECK(own.kind == FailureKind::error);
  CHECK(own.exception == "KeyError: 'x'");
  const auto lost = explain_exit({{.code = 1}, box + "RuntimeError: \r\n[gloo/transport/tcp] \r\nTimed out\r\n"});
  CHECK(lost.kind == FailureKind::communication);
  CHECK(lost.exception == "RuntimeError: [gloo/transport/tcp] Timed out");
}

TEST_CASE("signals") {
  CHECK(explain_exit({{.signal = SIGABRT}, "Watchdog caught collective operation timeout\nframe #0: x\n"}).kind ==
        FailureKind::communication);
  CHECK(explain_exit({{.signal = SIGSEGV}}).kind == FailureKind::error);
  CHECK(explain_exit({{.signal = SIGTERM}}).kind == FailureKind::killed);
  CHECK(contains(explain_exit({.status = {.signal = SIGKILL}, .facts = {{Fact::out_of_memory, ""}}}).detail,
                 "out of memory"));
  CHECK_FALSE(contains(explain_exit({{.signal = SIGKILL}}).detail, "out of memory"));
}

TEST_CASE("a worker that we stopped counts only if it had just raised") {
  CHECK(explain_stopped({{.signal = SIGTERM}, traceback("ValueError: x")}));
  CHECK_FALSE(explain_stopped({{.signal = SIGTERM}, traceback("ValueError: x") + "step 1\nstep 2\nstep 3\nstep 4\n"}));
}

TEST_CASE("findings from a thousand nodes stay few, and the error is kept") {
  Findings findings;
  for (int node = 0; node < 1000; ++node)
    findings.push_back({"p.slow", Severity::warning, "slow", "", std::to_string(node)});
  findings.push_back({"p.dead", Severity::error, "dead"});
  const auto kept = condense(findings);
  CHECK(kept.size() == 17);
  CHECK(kept.front().id == "p.dead");
  CHECK(kept.back().message == "slow (and 984 more like it)");
}
