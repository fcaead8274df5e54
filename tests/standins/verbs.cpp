// A libibverbs for fabrics that Soft-RoCE cannot be: InfiniBand, several rails, and links that damage data. Its devices
// are those of /sys/class/infiniband. Two ports reach each other when their `lid` files hold the same number, and not
// 0. Writes travel through files in STANDIN_DIRECTORY.

#include <infiniband/verbs.h>

#include <filesystem>
#include <fstream>
#include <list>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "tests/standins/script.hpp"

#undef ibv_query_port
#undef ibv_reg_mr

namespace {

struct QueuePair : ibv_qp {
  int own_lid = 0;
  int peer_lid = 0;
  std::uint32_t peer = 0;
  std::optional<std::uint64_t> awaited;
  std::optional<ibv_wc> sent;
};

std::list<QueuePair> queue_pairs;

std::string port_attribute(const ibv_context* context, int port, const std::string& name) {
  std::string value;
  std::ifstream("/sys/class/infiniband/" + std::string(context->device->name) + "/ports/" + std::to_string(port) + "/" +
                name) >>
      value;
  return value;
}

std::string mailbox(std::uint32_t queue_pair) {
  return setting("STANDIN_DIRECTORY") + "/qp-" + std::to_string(queue_pair);
}

int post_recv(ibv_qp* queue_pair, ibv_recv_wr* request, ibv_recv_wr** /*refused*/) {
  static_cast<QueuePair*>(queue_pair)->awaited = request->wr_id;
  return 0;
}

// NOLINTBEGIN(performance-no-int-to-ptr)
int post_send(ibv_qp* queue_pair, ibv_send_wr* request, ibv_send_wr** /*refused*/) {
  auto& own = *static_cast<QueuePair*>(queue_pair);
  const bool reaches = own.own_lid != 0 && own.own_lid == own.peer_lid;
  own.sent = ibv_wc{.wr_id = request->wr_id, .status = reaches ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR};
  if (const auto counter = setting("STANDIN_GROWING_COUNTER"); !counter.empty()) std::ofstream(counter) << 8;
  if (!reaches) return 0;
  std::string data(reinterpret_cast<const char*>(request->sg_list->addr), request->sg_list->length);
  if (setting("STANDIN_DAMAGING_DEVICE") == own.context->device->name) data.back() ^= 1;
  std::ofstream(mailbox(own.peer) + ".partial") << request->wr.rdma.remote_addr << '\n' << data;
  std::filesystem::rename(mailbox(own.peer) + ".partial", mailbox(own.peer));
  return 0;
}

int poll_cq(ibv_cq* queue, int /*most*/, ibv_wc* done) {
  for (auto& own : queue_pairs) {
    if (own.send_cq != queue) continue;
    if (own.sent) {
      *done = *std::exchange(own.sent, std::nullopt);
      return 1;
    }
    std::ifstream write(mailbox(own.qp_num));
    std::uint64_t address = 0;
    if (!own.awaited || !(write >> address).ignore()) continue;
    std::copy(std::istreambuf_iterator<char>(write), {}, reinterpret_cast<char*>(address));
    *done = {.wr_id = *std::exchange(own.awaited, std::nullopt)};
    return 1;
  }
  return 0;
}
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ibv_device** ibv_get_device_list(int* /*count*/) {
  static std::vector<ibv_device*> devices;
  for (const auto& entry : std::filesystem::directory_iterator("/sys/class/infiniband"))
    entry.path().filename().string().copy(devices.emplace_back(new ibv_device{})->name, IBV_SYSFS_NAME_MAX - 1);
  devices.push_back(nullptr);
  return devices.data();
}

const char* ibv_get_device_name(ibv_device* device) { return device->name; }
const char* ibv_wc_status_str(ibv_wc_status /*status*/) { return "transport retry counter exceeded"; }
ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{.context = context}; }
int ibv_dereg_mr(ibv_mr* /*region*/) { return 0; }
int ibv_query_gid(ibv_context* /*context*/, uint8_t /*port*/, int /*index*/, ibv_gid* /*gid*/) { return 0; }

ibv_context* ibv_open_device(ibv_device* device) {
  auto* context = new ibv_context{.device = device};
  context->ops.post_send = post_send;
  context->ops.post_recv = post_recv;
  context->ops.poll_cq = poll_cq;
  return context;
}

ibv_mr* ibv_reg_mr(ibv_pd* /*domain*/, void* /*start*/, size_t /*size*/, int /*access*/) {
  errno = number("STANDIN_REGISTRATION_ERROR", 0);
  return errno != 0 ? nullptr : new ibv_mr{};
}

ibv_cq* ibv_create_cq(ibv_context* context, int /*depth*/, void* /*tag*/, ibv_comp_channel* /*channel*/,
                      int /*vector*/) {
  if (number("STANDIN_VERBS_ABORTS", 0) != 0) std::abort();
  return new ibv_cq{.context = context};
}

int ibv_query_port(ibv_context* context, uint8_t port, _compat_ibv_port_attr* attributes) {
  auto& out = *reinterpret_cast<ibv_port_attr*>(attributes);
  out.lid = std::stoi(port_attribute(context, port, "lid"));
  out.active_mtu = IBV_MTU_4096;
  out.link_layer =
      port_attribute(context, port, "link_layer") == "Ethernet" ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  return 0;
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* shape) {
  auto& made = queue_pairs.emplace_back();
  made.context = domain->context;
  made.send_cq = shape->send_cq;
  made.qp_num = std::random_device()();
  return &made;
}

int ibv_modify_qp(ibv_qp* queue_pair, ibv_qp_attr* state, int /*fields*/) {
  if (state->qp_state != IBV_QPS_RTR) return 0;
  auto& own = *static_cast<QueuePair*>(queue_pair);
  own.own_lid = std::stoi(port_attribute(own.context, state->ah_attr.port_num, "lid"));
  own.peer_lid = state->ah_attr.dlid;
  own.peer = state->dest_qp_num;
  return 0;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
