// torchrun speaks etcd's v2 API, to which a site's roles may be held, so that comes first. An etcd without it is asked
// through the JSON form of v3.
#include <sodium.h>

#include "launcher/backends/http.hpp"

namespace gpulaunch {
namespace {

constexpr int http_not_found = 404;
constexpr int http_precondition_failed = 412;
constexpr int http_too_many_requests = 429;

std::string to_base64(std::string_view bytes) {
  std::string digits(sodium_base64_encoded_len(bytes.size(), sodium_base64_VARIANT_ORIGINAL), '\0');
  sodium_bin2base64(digits.data(), digits.size(), reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
                    sodium_base64_VARIANT_ORIGINAL);
  digits.pop_back();
  return digits;
}

std::string from_base64(std::string_view digits) {
  std::string bytes(digits.size(), '\0');
  std::size_t size = 0;
  sodium_base642bin(reinterpret_cast<unsigned char*>(bytes.data()), bytes.size(), digits.data(), digits.size(), nullptr,
                    &size, nullptr, sodium_base64_VARIANT_ORIGINAL);
  return bytes.substr(0, size);
}

// Null where the reply has no such field, whatever it is.
Json field_in_reply(const HttpReply& reply, const char* path) {
  try {
    return parse_json(reply.body).at(Json::json_pointer(path));
  } catch (const std::exception&) {
    return {};
  }
}

std::string string_in_reply(const HttpReply& reply, const char* path) {
  const auto field = field_in_reply(reply, path);
  return field.is_string() ? field.get<std::string>() : "";
}

// `proof` is a field that only etcd's own answer has.
void expect_success(const HttpReply& reply, const char* proof) {
  using enum BackendError::Kind;
  const int family = reply.status / 100;
  if (family == 2 && !field_in_reply(reply, proof).is_null()) return;
  if (family == 2 || reply.status == http_not_found)
    throw BackendError(refused, text("what answers there is not etcd (HTTP {})", reply.status));
  const auto message = string_in_reply(reply, "/message");
  throw BackendError(family == 5 || reply.status == http_too_many_requests ? unreachable : refused,
                     text("HTTP {}: {}", reply.status, trim(message.empty() ? reply.body : message).substr(0, 200)));
}

class Etcd : public Backend {
 public:
  Etcd(HttpClient http, const std::string& prefix, const std::string& run_id) : http_(std::move(http)) {
    auto parts = split_list(prefix, '/');
    parts.push_back("gpulaunch_" + percent_encoded(run_id));
    for (const auto& part : parts) {
      key_ += '/' + part;
      v2_path_ += '/' + percent_encoded(part);
    }
  }

  [[nodiscard]] std::string name() const override { return "etcd at " + http_.endpoint(); }

  Async<std::string> get(Instant deadline) override {
    if (has_v2_) {
      const HttpRequest read{"GET", v2_path_ + "?quorum=true"};
      const auto reply = co_await http_.send(read, deadline);
      if (reply.status != http_not_found) {
        expect_success(reply, "/node");
        co_return string_in_reply(reply, "/node/value");
      }
      has_v2_ = !field_in_reply(reply, "/errorCode").is_null();
      if (has_v2_) co_return "";
    }
    const auto range = v3_request("range", {{"key", to_base64(key_)}});
    const auto reply = co_await http_.send(range, deadline);
    expect_success(reply, "/header");
    co_return from_base64(string_in_reply(reply, "/kvs/0/value"));
  }

  // Only after a get, which finds the version.
  Async<> compare_set(std::string expected, std::string desired, Instant deadline) override {
    const auto request = has_v2_ ? v2_swap(expected, desired) : v3_swap(expected, desired);
    const auto reply = co_await http_.send(request, deadline);
    const bool was_another = has_v2_ && (reply.status == http_not_found || reply.status == http_precondition_failed);
    if (!was_another) expect_success(reply, has_v2_ ? "/node" : "/header");
  }

 private:
  [[nodiscard]] HttpRequest v2_swap(const std::string& expected, const std::string& desired) const {
    const auto target = v2_path_ + (expected.empty() ? "?prevExist=false" : "?prevValue=" + percent_encoded(expected));
    if (desired.empty()) return {"DELETE", target};
    return {"PUT", target, "application/x-www-form-urlencoded", "value=" + percent_encoded(desired)};
  }

  static HttpRequest v3_request(const std::string& call, const Json& body) {
    return {"POST", "/v3/kv/" + call, "application/json", dump_json(body)};
  }

  [[nodiscard]] HttpRequest v3_swap(const std::string& expected, const std::string& desired) const {
    const auto key = to_base64(key_);
    const auto condition = expected.empty() ? Json{{"key", key}, {"target", "CREATE"}, {"create_revision", "0"}}
                                            : Json{{"key", key}, {"target", "VALUE"}, {"value", to_base64(expected)}};
    Json change;
    if (desired.empty()) {
      change["request_delete_range"]["key"] = key;
    } else {
      change["request_put"] = {{"key", key}, {"value", to_base64(desired)}};
    }
    return v3_request("txn", {{"compare", Json::array({condition})}, {"success", Json::array({change})}});
  }

  HttpClient http_;
  std::string key_;
  std::string v2_path_ = "/v2/keys";
  bool has_v2_ = true;
};

}  // namespace

std::unique_ptr<Backend> make_etcd_backend(Loop& loop, Reaper& reaper, const BackendSettings& settings,
                                           const std::string& run_id, const Environment& env) {
  return std::make_unique<Etcd>(HttpClient(loop, reaper, settings, env), settings.key_prefix, run_id);
}

}  // namespace gpulaunch
