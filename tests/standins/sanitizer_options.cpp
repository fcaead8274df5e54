// Linked into a sanitized gpulaunch. Tests discard or never read the stderr of many processes, so reports go to files.

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
// The program exits without running destructors. Guarding globals, nearly all of them UBSan's own tables, would double
// the time of a launch.
const char* __asan_default_options() { return "log_path=" REPORTS "/asan:detect_leaks=0:report_globals=0"; }
const char* __ubsan_default_options() { return "log_path=" REPORTS "/ubsan:print_stacktrace=1"; }
const char* __tsan_default_options() { return "log_path=" REPORTS "/tsan:die_after_fork=0:atexit_sleep_ms=0"; }
}
// NOLINTEND(bugprone-reserved-identifier)
