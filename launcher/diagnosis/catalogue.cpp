#include "launcher/diagnosis/catalogue.hpp"

#include "configs/errors.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/sdk/data_file.hpp"

namespace gpulaunch {
namespace {

KnownError read_known_error(DataTable& table) {
  KnownError error;
  error.id = table.word("id");
  table.require(!error.id.empty(), "id", "names the error");
  error.texts = table.words("text");
  for (const auto& pattern : error.texts)
    table.require(pattern.find_first_not_of("* ") != std::string::npos, "text", "would fit every error");
  error.inside = table.words("inside");
  for (const auto& name : table.words("signal")) {
    const auto number = signal_number(upper(name));
    table.require(number.has_value(), "signal", text("has '{}', which is no signal's name", name));
    error.signals.push_back(number.value_or(0));
  }
  table.require(!error.texts.empty() || !error.signals.empty(), "text", "or 'signal' says which error is meant");
  const auto known = collect(enum_names(Fact{}), [](std::string_view name) { return std::string(name); });
  for (const auto& name : table.words("when")) {
    const auto fact = enum_named<Fact>(lower(name));
    table.require(fact.has_value(), "when", text("has '{}', which is not one of {}", name, join(known, ", ")));
    error.when.push_back(fact.value_or(Fact{}));
  }
  error.quote = table.word("quote");
  error.is_certain = table.flag("certain", false);
  error.cause = table.word("cause");
  table.require(!error.cause.empty(), "cause", "says what went wrong");
  error.cure = table.word("cure");
  return error;
}

DataTable::Reader add_to(Catalogue& catalogue) {
  return [&catalogue](DataTable& root) {
    root.each("error", [&](DataTable& table) { catalogue.push_back(read_known_error(table)); });
  };
}

// In any letter case, anywhere in the line. A * stands for any text.
bool mentions(std::string_view line, std::string_view pattern) {
  const auto folded = lower(line);
  std::size_t place = 0;
  for (const auto& part : split(lower(pattern), '*')) {
    place = folded.find(part, place);
    if (place == std::string::npos) return false;
    place += part.size();
  }
  return true;
}

}  // namespace

const Catalogue& builtin_errors() {
  static const Catalogue builtin = [] {
    Catalogue catalogue;
    for (const auto& [name, source] : embedded::errors()) read_data(source, name, add_to(catalogue));
    return catalogue;
  }();
  return builtin;
}

Catalogue read_site_errors(const fs::path& site_dir) {
  Catalogue catalogue;
  read_data_directory(site_dir / "errors", add_to(catalogue));
  return catalogue;
}

Catalogue find_candidates(const Catalogue& catalogue, const Symptoms& symptoms) {
  const auto is_mentioned = [&](const std::string& pattern) {
    return std::ranges::any_of(symptoms.error_lines, [&](const std::string& line) { return mentions(line, pattern); });
  };
  Catalogue candidates;
  for (const auto& error : catalogue) {
    const bool is_inside = error.inside.empty() || std::ranges::any_of(symptoms.frames, [&](const Frame& frame) {
                             return has(error.inside, frame.function);
                           });
    if (is_inside && (has(error.signals, symptoms.signal) || std::ranges::any_of(error.texts, is_mentioned)))
      candidates.push_back(error);
  }
  return candidates;
}

std::optional<Diagnosis> confirm(const Catalogue& candidates, const HeldFacts& facts, const Strings& stderr_lines) {
  for (const auto& error : candidates) {
    if (!std::ranges::all_of(error.when, [&](Fact fact) { return facts.contains(fact); })) continue;
    Diagnosis diagnosis{error.id, error.is_certain ? Confidence::certain : Confidence::likely, error.cause, error.cure,
                        collect(error.when, [&](Fact fact) { return facts.at(fact); })};
    const auto quoted = std::ranges::find_if(
        stderr_lines, [&](const std::string& line) { return !error.quote.empty() && mentions(line, error.quote); });
    if (quoted != stderr_lines.end()) diagnosis.evidence.emplace_back(trim(*quoted));
    return diagnosis;
  }
  return std::nullopt;
}

}  // namespace gpulaunch
