#include <climits>

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/cli/readers.hpp"

namespace gpulaunch {
namespace {

constexpr int default_etcd_port = 2379;
// As the etcd and etcd-v2 backends name them.
constexpr const char* ca_keys = "cacert ca_cert";
constexpr const char* certificate_keys = "cert ssl_cert";
constexpr const char* private_key_keys = "key ssl_cert_key";

void read_node_count(const Lookup& given, RendezvousSettings& settings) {
  const auto* nodes = given.even_if_empty("nodes");
  const auto* nnodes = given.even_if_empty("nnodes");
  if (nodes != nullptr && nnodes != nullptr && nodes->source == nnodes->source &&
      to_node_count(*nodes) != to_node_count(*nnodes)) {
    reject(*nodes, text("'{}' contradicts {} '{}'", nodes->value, nnodes->place, nnodes->value));
  }
  settings.get_nodes = nodes != nullptr && (nnodes == nullptr || nodes->source >= nnodes->source);
  settings.has_count = nodes != nullptr || nnodes != nullptr;
  if (const auto* count = settings.get_nodes ? nodes : nnodes) settings.nodes = to_node_count(*count);
}

// Quotes survive where no shell takes them off, and torchrun never reads the values that they spoil.
std::string unquoted(std::string_view value) {
  value = trim(value);
  const bool is_quoted = value.size() > 1 && value.front() == value.back() && contains("'\"", value.substr(0, 1));
  return std::string(is_quoted ? value.substr(1, value.size() - 2) : value);
}

class RdzvConf {
 public:
  RdzvConf(const Given* conf, Strings& warnings) {
    if (conf == nullptr) return;
    // All that torchrun's own backends read.
    auto known = split(
        "timeout join_timeout last_call_timeout close_timeout heartbeat_timeout read_timeout keep_alive_interval "
        "keep_alive_max_attempt is_host store_type use_libuv rank protocol etcd_prefix",
        ' ');
    for (const auto* keys : {ca_keys, certificate_keys, private_key_keys}) append(known, split(keys, ' '));
    for (const auto& item : split_list(unquoted(conf->value), ',')) {
      const auto equals = item.find('=');
      const std::string key(trim(item.substr(0, equals)));
      const auto value = equals == std::string::npos ? "" : unquoted(item.substr(equals + 1));
      if (key.empty() || value.empty()) reject(*conf, text("'{}' is not KEY=VALUE", item));
      if (!has(known, key))
        warnings.push_back(text("{}: the key '{}' has no effect{}", conf->place, key, did_you_mean(key, known)));
      entries_[key] = {value, text("{} {}", conf->place, key), conf->source};
    }
  }

  // Null when not given.
  const Given* operator()(const std::string& key) const { return entries_.contains(key) ? &entries_.at(key) : nullptr; }

  // Of the first that is given, among keys with spaces between them.
  [[nodiscard]] std::string value(std::string_view keys, const std::string& otherwise = "") const {
    for (const auto& key : split(keys, ' ')) {
      if (entries_.contains(key)) return entries_.at(key).value;
    }
    return otherwise;
  }

 private:
  std::map<std::string, Given> entries_;
};

void apply_rdzv_conf(const RdzvConf& conf, RendezvousSettings& settings) {
  for (const auto* key : {"timeout", "join_timeout"}) {
    if (const auto* timeout = conf(key)) settings.join_seconds = to_duration(*timeout);
  }
  if (const auto* timeout = conf("last_call_timeout")) settings.last_call_seconds = to_duration(*timeout, true);
  if (const auto* is_host = conf("is_host")) settings.is_host = to_switch(*is_host);
}

std::string read_backend_name(const Given* backend) {
  const Strings known{"static", "c10d", "etcd", "etcd-v2"};
  auto name = backend != nullptr ? lower(backend->value) : known.front();
  if (!has(known, name)) {
    reject(*backend, text("gpulaunch cannot load a Python plug-in, and has no '{}' backend. Use --rdzv-backend c10d, "
                          "with one of the nodes as --rdzv-endpoint{}",
                          backend->value, did_you_mean(name, known)));
  }
  return name;
}

// The two backends keep their keys in different places, to which etcd's roles may be held.
BackendSettings read_etcd(const Given* endpoint, const RdzvConf& conf, bool is_v2) {
  BackendSettings backend{.etcd = endpoint != nullptr ? to_host_port(*endpoint) : HostPort{"localhost"}};
  backend.etcd.port = backend.etcd.port.value_or(default_etcd_port);
  backend.key_prefix = is_v2 ? "/torch/elastic/rendezvous" : conf.value("etcd_prefix", "/torchelastic/p2p");
  if (const auto* protocol = conf("protocol")) backend.uses_tls = to_choice(*protocol, {"http", "https"}) == "https";
  backend.ca_file = conf.value(ca_keys);
  backend.certificate_file = conf.value(certificate_keys);
  backend.key_file = conf.value(private_key_keys);
  return backend;
}

void read_backend(const Lookup& given, const RdzvConf& conf, RendezvousSettings& settings) {
  const auto name = read_backend_name(given("rdzv-backend"));
  settings.c10d = name != "static";
  if (settings.standalone) return;
  const auto* endpoint = given("rdzv-endpoint");
  const auto* store = name == "c10d" ? conf("store_type") : nullptr;
  if (name.starts_with("etcd")) {
    settings.backend = read_etcd(endpoint, conf, name == "etcd-v2");
  } else if (endpoint != nullptr && store != nullptr && to_choice(*store, {"tcp", "file"}) == "file") {
    settings.backend = {.file = endpoint->value};
  } else if (endpoint != nullptr) {
    settings.endpoint = to_host_port(*endpoint);
  }
}

// It travels as JSON, in a connection's small first frame.
std::string to_run_id(const Given& id) {
  constexpr std::size_t longest = 8000;
  const auto sent = dump_json(id.value);
  if (parse_json(sent) != id.value) reject(id, "this is not UTF-8 text");
  if (sent.size() > longest) reject(id, text("this is longer than {} bytes", longest));
  return id.value;
}

// Where the job would otherwise meet on loopback, without a word.
void check_empty_addresses(const Lookup& given, const RendezvousSettings& settings, Strings& warnings) {
  if (settings.nodes.max == 1 || settings.standalone || settings.local || settings.has_address()) return;
  constexpr const char* problem = "the value is empty, so a shell variable is probably unset";
  const auto* master = given.even_if_empty("master-addr");
  if (master != nullptr && !settings.get_nodes && !settings.c10d)
    throw UsageError(text("{}: {}. Every node needs the address of node rank 0", master->place, problem));
  if (const auto* empty = master != nullptr ? master : given.even_if_empty("rdzv-endpoint"))
    warnings.push_back(
        text("{}: {}. The job has no address to meet at but this machine's or a scheduler's", empty->place, problem));
}

}  // namespace

RendezvousSettings read_rendezvous(const Lookup& given, Strings& warnings) {
  RendezvousSettings settings{.local = given.on("local"), .standalone = given.on("standalone")};
  read_node_count(given, settings);
  const RdzvConf conf(given("rdzv-conf"), warnings);
  apply_rdzv_conf(conf, settings);
  read_backend(given, conf, settings);
  if (const auto* port = given.even_if_empty("master-port")) settings.master_port = to_integer(*port, 0, UINT16_MAX);
  if (const auto* address = given("master-addr"); address != nullptr && !settings.backend) {
    const auto master = to_host_port(*address);
    if (master.port) reject(*address, text("'{}' holds a port. Give that as --master-port", address->value));
    settings.master_addr = master.host;
  }
  if (const auto* rank = given.even_if_empty("node-rank")) settings.node_rank = to_integer(*rank, 0, INT_MAX);
  if (const auto* id = given.even_if_empty("rdzv-id")) settings.run_id = to_run_id(*id);
  if (const auto* address = given("local-addr")) settings.local_addr = to_host_port(*address).host;
  if (const auto* timeout = given("join-timeout")) settings.join_seconds = to_duration(*timeout);
  if (const auto* restarts = given("max-restarts")) settings.max_restarts = to_integer(*restarts, 0, INT_MAX);
  if (const auto* spares = given("spares")) settings.spares = to_integer(*spares, 0, max_nodes_in_job);
  if (const auto* timeout = given("node-timeout")) {
    settings.node_timeout = to_duration(*timeout);
    if (settings.node_timeout < 1) reject(*timeout, "this is at least 1 second");
  }
  if (const auto* timeout = given("hang-timeout")) settings.hang_seconds = to_duration(*timeout, true);
  if (const auto* allowed = given.even_if_empty("store-allow")) {
    for (const auto& item : split(allowed->value.empty() ? " " : allowed->value, ',')) {
      const auto subnet = Subnet::parse(trim(item));
      if (!subnet) reject(*allowed, text("'{}' is not a network such as 10.0.0.0/8 or fd00::/64", trim(item)));
      settings.store_clients.push_back(*subnet);
    }
  }
  check_empty_addresses(given, settings, warnings);
  return settings;
}

}  // namespace gpulaunch
