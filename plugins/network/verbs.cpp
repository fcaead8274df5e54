#include "plugins/network/verbs.hpp"

#include <infiniband/verbs.h>

#include <cmath>
#include <list>
#include <random>
#include <thread>

#include "launcher/sdk/probe.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/libs/nccl_symptoms.hpp"
#include "plugins/network/isolated.hpp"

// No verbs object is destroyed here. The process ends as soon as it has answered, and the kernel is quicker at it.
#define GPULAUNCH_VERBS(function) GPULAUNCH_SYMBOL(verbs_library(), function)

namespace gpulaunch::network {
namespace {

// Four packets at the largest MTU, so that a link that drops big ones shows.
constexpr std::size_t lane_words = 4096;
constexpr std::size_t lane_bytes = lane_words * sizeof(std::uint32_t);
// Seven would mean for ever on some devices.
constexpr int verbs_retries = 6;
constexpr int lane_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

const SharedLibrary& verbs_library() {
  static const SharedLibrary library(verbs_soname);
  return library;
}

template <class Object>
Object* made(Object* object, const char* call) {
  if (object == nullptr) throw std::system_error(errno, std::generic_category(), call);
  return object;
}

void succeed(int error, const char* call) {
  if (error != 0) throw std::system_error(error < 0 ? errno : error, std::generic_category(), call);
}

// Null for a device that no provider library claims.
ibv_device* listed_device(const std::string& name) {
  static auto* const list = GPULAUNCH_VERBS(ibv_get_device_list)(nullptr);
  for (auto* entry = list; entry != nullptr && *entry != nullptr; ++entry) {
    if (name == GPULAUNCH_VERBS(ibv_get_device_name)(*entry)) return *entry;
  }
  errno = ENODEV;
  return nullptr;
}

struct OpenDevice {
  explicit OpenDevice(const std::string& name)
      : context(made(GPULAUNCH_VERBS(ibv_open_device)(made(listed_device(name), name.c_str())), "ibv_open_device")),
        domain(made(GPULAUNCH_VERBS(ibv_alloc_pd)(context), "ibv_alloc_pd")) {}

  [[nodiscard]] ibv_mr* pin(std::vector<std::uint32_t>& words) const {
    return made(GPULAUNCH_VERBS(ibv_reg_mr)(domain, words.data(), lane_bytes, lane_access), "ibv_reg_mr");
  }

  ibv_context* context;
  ibv_pd* domain;
  ibv_cq* completions = nullptr;
};

// All that the other end needs to know of a lane.
struct LaneAddress {
  int lid = 0;
  std::uint64_t gid_prefix = 0;
  std::uint64_t gid_interface = 0;
  int mtu = 0;
  bool global = false;
  std::uint32_t queue_pair = 0;
  std::uint64_t buffer = 0;
  std::uint32_t key = 0;
};
GPULAUNCH_JSON(LaneAddress, lid, gid_prefix, gid_interface, mtu, global, queue_pair, buffer, key)

struct VerbsOffer {
  std::uint32_t seed = 0;
  std::vector<LaneAddress> outgoing;
  std::vector<LaneAddress> incoming;
};
GPULAUNCH_JSON(VerbsOffer, seed, outgoing, incoming)

// One end of one pair's connection.
class Lane {
 public:
  Lane(const VerbsTask& task, const VerbsEndpoint& endpoint, const OpenDevice& device, std::vector<std::uint32_t> words)
      : task_(task), endpoint_(endpoint), words_(std::move(words)), region_(device.pin(words_)) {
    ibv_port_attr port{};
    ibv_gid gid{};
    succeed(
        GPULAUNCH_VERBS(ibv_query_port)(device.context, endpoint.port, reinterpret_cast<_compat_ibv_port_attr*>(&port)),
        "ibv_query_port");
    succeed(GPULAUNCH_VERBS(ibv_query_gid)(device.context, endpoint.port, endpoint.gid_index, &gid), "ibv_query_gid");
    is_roce_ = port.link_layer == IBV_LINK_LAYER_ETHERNET;

    ibv_qp_init_attr shape{
        .send_cq = device.completions, .recv_cq = device.completions, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
    queue_pair_ = made(GPULAUNCH_VERBS(ibv_create_qp)(device.domain, &shape), "ibv_create_qp");
    ibv_qp_attr initial{.qp_state = IBV_QPS_INIT, .qp_access_flags = lane_access};
    initial.pkey_index = task.pkey_index;
    initial.port_num = endpoint.port;
    move_to(initial, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    own_ = {port.lid,
            gid.global.subnet_prefix,
            gid.global.interface_id,
            port.active_mtu,
            is_roce_ || (port.flags & IBV_QPF_GRH_REQUIRED) != 0,
            queue_pair_->qp_num,
            reinterpret_cast<std::uintptr_t>(words_.data()),
            region_->rkey};
  }

  [[nodiscard]] const LaneAddress& address() const { return own_; }
  [[nodiscard]] const std::vector<std::uint32_t>& words() const { return words_; }
  [[nodiscard]] bool is_pending() const { return !outcome_.has_value(); }
  // Empty when all went well.
  [[nodiscard]] std::string problem() const { return outcome_.value_or("no answer"); }
  void finish(std::string problem) { outcome_ = std::move(problem); }

  [[nodiscard]] bool crosses_a_router_to(const LaneAddress& peer) const {
    return !is_roce_ && peer.gid_prefix != own_.gid_prefix;
  }

  void await_write() {
    ibv_recv_wr request{.wr_id = reinterpret_cast<std::uintptr_t>(this)};
    ibv_recv_wr* refused = nullptr;
    succeed(ibv_post_recv(queue_pair_, &request, &refused), "ibv_post_recv");
  }

  // On RoCE the kernel looks the peer up here, and fails after a second when it finds none.
  void connect(const LaneAddress& peer) {
    ibv_qp_attr receiving{.qp_state = IBV_QPS_RTR, .path_mtu = static_cast<ibv_mtu>(std::min(own_.mtu, peer.mtu))};
    receiving.dest_qp_num = peer.queue_pair;
    receiving.max_dest_rd_atomic = 1;
    receiving.min_rnr_timer = 12;
    auto& path = receiving.ah_attr;
    path.dlid = peer.lid;
    path.sl = task_.service_level;
    path.port_num = endpoint_.port;
    path.is_global = own_.global || peer.global ? 1 : 0;
    path.grh.dgid.global = {peer.gid_prefix, peer.gid_interface};
    path.grh.sgid_index = endpoint_.gid_index;
    path.grh.hop_limit = UINT8_MAX;
    path.grh.traffic_class = task_.traffic_class;
    move_to(receiving, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                           IBV_QP_MIN_RNR_TIMER);

    ibv_qp_attr sending{.qp_state = IBV_QPS_RTS};
    // Each try lasts 4.096 microseconds times two to this power.
    sending.timeout = std::clamp(std::ilogb(task_.seconds / (verbs_retries + 1) / 4.096e-6), 12, 22);
    sending.retry_cnt = verbs_retries;
    sending.rnr_retry = verbs_retries;
    sending.max_rd_atomic = 1;
    move_to(sending, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
  }

  void write_to(const LaneAddress& peer) {
    ibv_sge source{own_.buffer, lane_bytes, region_->lkey};
    ibv_send_wr request{.wr_id = reinterpret_cast<std::uintptr_t>(this),
                        .sg_list = &source,
                        .num_sge = 1,
                        .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                        .send_flags = IBV_SEND_SIGNALED};
    request.wr.rdma = {peer.buffer, peer.key};
    ibv_send_wr* refused = nullptr;
    succeed(ibv_post_send(queue_pair_, &request, &refused), "ibv_post_send");
  }

 private:
  void move_to(ibv_qp_attr& state, int fields) {
    succeed(GPULAUNCH_VERBS(ibv_modify_qp)(queue_pair_, &state, IBV_QP_STATE | fields), "ibv_modify_qp");
  }

  const VerbsTask& task_;
  const VerbsEndpoint& endpoint_;
  std::vector<std::uint32_t> words_;
  ibv_mr* region_;
  ibv_qp* queue_pair_ = nullptr;
  bool is_roce_ = false;
  LaneAddress own_;
  std::optional<std::string> outcome_;
};

class VerbsRing {
 public:
  explicit VerbsRing(const VerbsTask& task) : task_(task), seed_(std::random_device()()) {
    for (const auto& [own, theirs] : task.outgoing)
      open_lane(outgoing_, own, test_pattern(seed_ + outgoing_.size(), lane_words));
    for (const auto& [theirs, own] : task.incoming)
      open_lane(incoming_, own, std::vector<std::uint32_t>(lane_words)).await_write();
  }

  [[nodiscard]] VerbsOffer offer() const {
    return {seed_, collect(outgoing_, &Lane::address), collect(incoming_, &Lane::address)};
  }

  VerbsResult run(const VerbsOffer& previous, const VerbsOffer& next) {
    // Receivers first: a write that finds its peer unready waits out a whole retry.
    connect(incoming_, previous.outgoing, false);
    connect(outgoing_, next.incoming, true);
    const auto deadline = Clock::now() + from_seconds(task_.seconds);
    while (Clock::now() < deadline &&
           (std::ranges::any_of(incoming_, &Lane::is_pending) || std::ranges::any_of(outgoing_, &Lane::is_pending))) {
      std::this_thread::sleep_for(200us);
      collect_completions();
    }
    VerbsResult result{.outgoing = collect(outgoing_, &Lane::problem)};
    for (const auto& lane : incoming_) {
      const bool whole = lane.words() == test_pattern(previous.seed + result.incoming.size(), lane_words);
      const auto arrival = whole ? Arrival::whole : Arrival::damaged;
      result.incoming.push_back(lane.problem().empty() ? arrival : Arrival::none);
    }
    return result;
  }

 private:
  Lane& open_lane(std::list<Lane>& lanes, int place, std::vector<std::uint32_t> words) {
    const auto& endpoint = task_.endpoints.at(place);
    auto& device = devices_.try_emplace(endpoint.device, endpoint.device).first->second;
    const auto depth = static_cast<int>(task_.outgoing.size() + task_.incoming.size());
    if (device.completions == nullptr)
      device.completions =
          made(GPULAUNCH_VERBS(ibv_create_cq)(device.context, depth, nullptr, nullptr, 0), "ibv_create_cq");
    return lanes.emplace_back(task_, endpoint, device, std::move(words));
  }

  // All at once, so that unreachable peers cost one wait between them.
  static void connect(std::list<Lane>& lanes, const std::vector<LaneAddress>& peers, bool and_write) {
    std::vector<std::jthread> threads;
    for (auto& lane : lanes) {
      const auto& peer = peers.at(threads.size());
      if (lane.crosses_a_router_to(peer)) throw std::runtime_error("the test does not cross InfiniBand routers");
      threads.emplace_back([&lane, &peer, and_write] {
        try {
          lane.connect(peer);
          if (and_write) lane.write_to(peer);
        } catch (const std::system_error& error) {
          lane.finish(error.what());
        }
      });
    }
  }

  void collect_completions() {
    for (const auto& [name, device] : devices_) {
      for (ibv_wc done{}; ibv_poll_cq(device.completions, 1, &done) > 0;) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): verbs hands back the integer that it was given
        reinterpret_cast<Lane*>(done.wr_id)
            ->finish(done.status == IBV_WC_SUCCESS ? ""
                                                   : text("completion error {}, {}", static_cast<int>(done.status),
                                                          GPULAUNCH_VERBS(ibv_wc_status_str)(done.status)));
      }
    }
  }

  const VerbsTask& task_;
  std::uint32_t seed_;
  std::map<std::string, OpenDevice> devices_;
  std::list<Lane> outgoing_;
  std::list<Lane> incoming_;
};

}  // namespace

Hindrance missing_verbs_library(const std::string& detail) {
  return {text("{} does not load ({})", verbs_soname, detail),
          "install libibverbs1 and ibverbs-providers in the image; on RHEL, libibverbs"};
}

VerbsSurvey survey_verbs(const Strings& devices, const Limits& limits) {
  VerbsSurvey survey;
  try {
    verbs_library();
  } catch (const LibraryError& error) {
    survey.library = missing_verbs_library(error.what());
    return survey;
  }
  std::vector<std::uint32_t> words(lane_words);
  for (const auto& name : devices) {
    std::optional<OpenDevice> device;
    try {
      GPULAUNCH_VERBS(ibv_dereg_mr)(device.emplace(name).pin(words));
    } catch (const std::system_error& error) {
      const bool over_limit = limits.memlock_bytes && (error.code().value() == ENOMEM || error.code().value() == EPERM);
      if (listed_device(name) == nullptr) {
        survey.unopened[name] = {"libibverbs has no provider library for it",
                                 "install ibverbs-providers, or the vendor's user-space driver, in the image"};
      } else if (over_limit) {
        (device ? survey.unregistered : survey.unopened)[name] = {
            text("{}, under a memlock limit of {} KiB", error.what(), *limits.memlock_bytes >> 10U), memlock_cure};
      } else {
        (device ? survey.unregistered : survey.unopened)[name] = {
            error.what(), "check the kernel log, and that the image's provider library fits the host's driver"};
      }
    }
  }
  return survey;
}

std::optional<VerbsResult> transfer_over_verbs(const VerbsTask& task, const Exchange& exchange) {
  // Never freed: the device may still write to the buffers, and must go on acknowledging until the process ends.
  static VerbsRing ring(task);
  const auto exchanged = exchange(ring.offer());
  if (!exchanged.complete) return std::nullopt;
  return ring.run(exchanged.previous.get<VerbsOffer>(), exchanged.next.get<VerbsOffer>());
}

}  // namespace gpulaunch::network
