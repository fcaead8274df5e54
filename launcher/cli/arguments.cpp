#include "launcher/cli/arguments.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

// torchrun takes a prefix of exactly one spelling. We also take one that fits both spellings of a flag, unless it
// could be a slip for a flag of ours, as --node is for --nodes.
const Option& expand_prefix(const std::string& typed, std::size_t position) {
  const auto prefix = replace_all(typed, "_", "-");
  std::vector<const Option*> torchruns;
  Strings possible;
  for (const auto& option : all_options()) {
    if (!option.name.starts_with(prefix)) continue;
    possible.push_back(option.flag());
    if (option.is_torchrun() || option.name == "help") torchruns.push_back(&option);
  }
  if (torchruns.size() == 1) {
    const bool one_spelling = contains(prefix, "-") || !contains(torchruns.front()->name, "-");
    if (one_spelling || possible.size() == 1) return *torchruns.front();
  }
  if (possible.size() > 1 && !torchruns.empty()) {
    throw UsageError(text("argument {}: '--{}' is ambiguous; it could be {}", position, typed, abbreviate(possible)));
  }
  const auto suggestion =
      did_you_mean("--" + prefix, possible.empty() ? collect(all_options(), &Option::flag) : possible);
  throw UsageError(text("argument {}: unknown flag '--{}'{}", position, typed,
                        suggestion.empty() ? "; see gpulaunch --help" : suggestion));
}

class Parser {
 public:
  explicit Parser(const Strings& words) : words_(words) {}

  Arguments parse() {
    if (more() && has(subcommands, peek())) result_.subcommand = take();
    // As in `gpulaunch status 1234 --stacks`.
    if (more() && result_.subcommand == "status" && parse_integer(peek())) result_.entrypoint.push_back(take());
    while (more() && peek().size() > 1 && peek().starts_with('-') && peek() != "--") {
      const auto& word = take();
      if (word.starts_with("--")) {
        read_long(word.substr(2));
      } else {
        read_letters(word);
      }
    }
    result_.own_words.assign(words_.begin(), words_.begin() + static_cast<std::ptrdiff_t>(taken_));
    // One "--" is dropped, before the script or straight after it.
    const bool separated = skip_separator();
    if (more()) result_.entrypoint.push_back(take());
    if (!separated) skip_separator();
    while (more()) result_.entrypoint.push_back(take());
    return std::move(result_);
  }

 private:
  [[nodiscard]] bool more() const { return taken_ < words_.size(); }
  [[nodiscard]] const std::string& peek() const { return words_[taken_]; }
  const std::string& take() { return words_[taken_++]; }

  bool skip_separator() {
    const bool found = more() && peek() == "--";
    if (found) take();
    return found;
  }

  void read_long(const std::string& word) {
    const auto equals = word.find('=');
    const auto name = word.substr(0, equals);
    const auto* exact = find_option(name);
    const auto& option = exact != nullptr ? *exact : expand_prefix(name, taken_);
    if (equals != std::string::npos && option.is_switch()) {
      throw UsageError(text("argument {}: {} takes no value", taken_, option.flag()));
    }
    record(option, equals == std::string::npos ? std::nullopt : std::optional(word.substr(equals + 1)));
  }

  // -m, -t3, -t=3, -mt 3
  void read_letters(const std::string& word) {
    if (word.size() > 3 && find_option(word.substr(1, word.find('=') - 1)) != nullptr) {
      throw UsageError(text("argument {}: unknown flag '{}'; did you mean '-{}'?", taken_, word, word));
    }
    for (std::size_t i = 1; i < word.size(); ++i) {
      const auto known = all_options();
      const auto* option = find_by(known, &Option::letter, word[i]);
      if (option == nullptr)
        throw UsageError(text("argument {}: unknown flag '{}'; see gpulaunch --help", taken_, word));
      if (!option->is_switch() && i + 1 < word.size()) {
        record(*option, word.substr(i + (word[i + 1] == '=' ? 2 : 1)));
        return;
      }
      record(*option, std::nullopt);
    }
  }

  void record(const Option& option, std::optional<std::string> value) {
    if (option.is_switch() || (option.name == "watch" && result_.subcommand == "status" && !value)) value = "1";
    if (!value && (!more() || peek().starts_with("--"))) {
      throw UsageError(text("argument {}: {} needs a value ({}). If a shell variable stands there, it is unset", taken_,
                            option.flag(), option.value_name));
    }
    give(result_.options, option, {value ? *value : take(), option.flag(), Source::flag});
  }

  const Strings& words_;
  std::size_t taken_ = 0;
  Arguments result_;
};

}  // namespace

Arguments parse_arguments(const Strings& words) { return Parser(words).parse(); }

void add_variables(GivenOptions& options, const Environment& env) {
  const auto add = [&](const Option& option, std::string_view prefix, Source source) {
    const auto name = option.variable(prefix);
    if (auto value = value_of(env, name); !value.empty()) give(options, option, {std::move(value), name, source});
  };
  for (const auto& option : all_options()) {
    if (option.kind == Option::Kind::torchrun) add(option, "PET_", Source::pet_variable);
    if (option.kind != Option::Kind::command_line_only) add(option, "GPULAUNCH_", Source::variable);
  }
}

}  // namespace gpulaunch
