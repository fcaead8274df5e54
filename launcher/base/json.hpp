#pragma once

#include <nlohmann/json.hpp>

#include <array>
#include <cmath>
#include <concepts>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace gpulaunch {

using Json = nlohmann::json;

// Throws on bad syntax, and on nesting deep enough to overflow the stack of whatever walks the value.
Json parse_json(std::string_view source, int max_depth = 200);
// Bytes that are not UTF-8 become U+FFFD.
std::string dump_json(const Json& value, int indent = -1);
// An exception's message without the JSON library's own prefix.
std::string json_problem(const std::exception& error);

// A missing or null field keeps its default, so either side of a protocol can gain fields.
template <class J, class Value>
void read_json_field(const J& object, const char* name, Value& field) {
  if (!object.is_object()) throw std::runtime_error(std::string("expected an object, not ") + object.type_name());
  const auto found = object.find(name);
  if (found == object.end() || found->is_null()) return;
  try {
    field = found->template get<Value>();
  } catch (const std::exception& error) {
    throw std::runtime_error(std::string(name) + ": " + json_problem(error));
  }
}

template <class Type>
const Type& defaults_of(const Type& /*example*/) {
  static const Type defaults;
  return defaults;
}

template <class Enum>
std::string_view name_of(Enum value) {
  return enum_names(value).at(static_cast<std::size_t>(value));
}

template <class Enum>
std::optional<Enum> enum_named(std::string_view name) {
  const auto names = enum_names(Enum{});
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  return std::nullopt;
}

template <class Enum>
Enum read_json_enum(const std::string& name) {
  if (const auto value = enum_named<Enum>(name)) return *value;
  std::string known;
  for (const auto option : enum_names(Enum{})) known.append(known.empty() ? "" : ", ").append(option);
  throw std::runtime_error("'" + name + "' is not one of " + known);
}

}  // namespace gpulaunch

template <class Value>
struct nlohmann::adl_serializer<std::optional<Value>> {
  static void to_json(json& out, const std::optional<Value>& value) { out = value ? json(*value) : json(); }
  static void from_json(const json& in, std::optional<Value>& value) {
    value = in.is_null() ? std::nullopt : std::optional(in.get<Value>());
  }
};

// Converting a float to an integer type that cannot hold it is undefined.
template <std::integral Number>
struct nlohmann::adl_serializer<Number> {
  static void to_json(json& out, Number value) { nlohmann::to_json(out, value); }
  static void from_json(const json& in, Number& value) {
    using Limits = std::numeric_limits<Number>;
    const auto* real = in.get_ptr<const json::number_float_t*>();
    if (real != nullptr && !(*real >= static_cast<double>(Limits::min()) && *real < std::ldexp(1.0, Limits::digits)))
      throw std::runtime_error(in.dump() + " is out of range");
    nlohmann::from_json(in, value);
  }
};

// The conversions are templates so that only the files which use them pay to compile them.
#define GPULAUNCH_READ_FIELD(field) ::gpulaunch::read_json_field(json, #field, value.field);
#define GPULAUNCH_CONVERSIONS(Type, write_field, ...)                            \
  template <class J>                                                             \
  void to_json(J& json, const Type& value) {                                     \
    json = J::object();                                                          \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(write_field, __VA_ARGS__))          \
  }                                                                              \
  template <class J>                                                             \
  void from_json(const J& json, Type& value) {                                   \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(GPULAUNCH_READ_FIELD, __VA_ARGS__)) \
  }

#define GPULAUNCH_WRITE_FIELD(field) json[#field] = value.field;
#define GPULAUNCH_JSON(Type, ...) GPULAUNCH_CONVERSIONS(Type, GPULAUNCH_WRITE_FIELD, __VA_ARGS__)

// For what large jobs send in bulk, and only gpulaunch reads: fields that have their default are left out.
#define GPULAUNCH_WRITE_CHANGED(field) \
  if (value.field != ::gpulaunch::defaults_of(value).field) json[#field] = value.field;
#define GPULAUNCH_SPARSE_JSON(Type, ...) GPULAUNCH_CONVERSIONS(Type, GPULAUNCH_WRITE_CHANGED, __VA_ARGS__)

// Takes the enumerators' public names, in the order of their declaration.
#define GPULAUNCH_JSON_ENUM(Type, ...)                                                       \
  constexpr auto enum_names(Type) { return std::to_array<std::string_view>({__VA_ARGS__}); } \
  template <class J>                                                                         \
  void to_json(J& json, const Type& value) {                                                 \
    json = std::string(::gpulaunch::name_of(value));                                         \
  }                                                                                          \
  template <class J>                                                                         \
  void from_json(const J& json, Type& value) {                                               \
    value = ::gpulaunch::read_json_enum<Type>(json.template get<std::string>());             \
  }
