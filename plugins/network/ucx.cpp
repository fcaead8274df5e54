#include "plugins/network/ucx.hpp"

#include <ucp/api/ucp.h>

#include <random>
#include <thread>

#include "launcher/sdk/probe.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/libs/nccl_symptoms.hpp"
#include "plugins/network/isolated.hpp"

#define GPULAUNCH_UCP(function) GPULAUNCH_SYMBOL(library_, function)

namespace gpulaunch::network {
namespace {

// Large enough for the rendezvous protocol, which is the one that uses RDMA reads.
constexpr std::size_t ucx_words = 64U << 10U;
constexpr std::size_t ucx_bytes = ucx_words * sizeof(std::uint32_t);
// How long a node that has its data stays for its neighbours' sake.
constexpr auto ucx_closing_time = 3s;

struct UcxOffer {
  std::uint32_t seed = 0;
  std::vector<std::uint8_t> address;
};
GPULAUNCH_JSON(UcxOffer, seed, address)

// Nothing is cleaned up: UCX can hang in that, and the process ends as soon as it has answered.
class UcxWorker {
 public:
  UcxWorker() : library_(ucx_soname) {
    unsigned major = 0;
    unsigned minor = 0;
    unsigned release = 0;
    GPULAUNCH_UCP(ucp_get_version)(&major, &minor, &release);
    const ucp_params_t wanted{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context = nullptr;
    check(GPULAUNCH_UCP(ucp_init_version)(major, minor, &wanted, nullptr, &context), "ucp_init");
    const ucp_worker_params_t defaults{};
    check(GPULAUNCH_UCP(ucp_worker_create)(context, &defaults, &worker_), "ucp_worker_create");
  }

  [[nodiscard]] UcxOffer offer() const {
    ucp_address_t* address = nullptr;
    std::size_t size = 0;
    check(GPULAUNCH_UCP(ucp_worker_get_address)(worker_, &address, &size), "ucp_worker_get_address");
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(address);
    return {seed_, {bytes, bytes + size}};
  }

  UcxResult run(const UcxOffer& previous, const UcxOffer& next) {
    // Asking to hear of a peer's failure also rules out shared memory, which would prove nothing of the network.
    const ucp_ep_params_t peer{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                             UCP_EP_PARAM_FIELD_ERR_HANDLER,
                               .address = reinterpret_cast<const ucp_address_t*>(next.address.data()),
                               .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                               .err_handler = {[](void*, ucp_ep_h, ucs_status_t) {}, nullptr}};
    ucp_ep_h endpoint = nullptr;
    check(GPULAUNCH_UCP(ucp_ep_create)(worker_, &peer, &endpoint), "ucp_ep_create");
    auto lanes = lanes_of(endpoint);
    const ucp_request_param_t plain{};
    auto* receiving =
        GPULAUNCH_UCP(ucp_tag_recv_nbx)(worker_, received_.data(), ucx_bytes, previous.seed, UINT64_MAX, &plain);
    auto* sending = GPULAUNCH_UCP(ucp_tag_send_nbx)(endpoint, sent_.data(), ucx_bytes, seed_, &plain);
    check(wait_for(receiving, never), "receiving");
    // The next node judges what we sent, and may have gone before we hear that it arrived.
    const auto closing = Clock::now() + ucx_closing_time;
    wait_for(sending, closing);
    wait_for(GPULAUNCH_UCP(ucp_worker_flush_nbx)(worker_, &plain), closing);
    return {GPULAUNCH_UCP(ucp_get_version_string)(), std::move(lanes),
            received_ == test_pattern(previous.seed, ucx_words)};
  }

 private:
  void check(ucs_status_t status, const char* call) const {
    if (status != UCS_OK) throw std::runtime_error(text("{}: {}", call, GPULAUNCH_UCP(ucs_status_string)(status)));
  }

  ucs_status_t wait_for(ucs_status_ptr_t request, Instant deadline) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    const auto progress = GPULAUNCH_UCP(ucp_worker_progress);
    const auto status_of = GPULAUNCH_UCP(ucp_request_check_status);
    while (status_of(request) == UCS_INPROGRESS && Clock::now() < deadline) {
      if (progress(worker_) == 0) std::this_thread::sleep_for(100us);
    }
    return status_of(request);
  }

  // "#    lane[0]:  2:rc_verbs/mlx5_0:1.0 md[1] -> md[1]/ib am am_bw#0"
  Strings lanes_of(ucp_ep_h endpoint) const {
    std::string report(16U << 10U, '\0');
    const std::unique_ptr<FILE, int (*)(FILE*)> stream(::fmemopen(report.data(), report.size(), "w"), ::fclose);
    GPULAUNCH_UCP(ucp_ep_print_info)(endpoint, stream.get());
    ::fflush(stream.get());
    Strings lanes;
    for (const auto& line : split(report, '\n')) {
      const auto words = split_list(line, ' ');
      if (words.size() < 3 || !words[1].starts_with("lane[") || !contains(words[2], "/")) continue;
      add_once(lanes, words[2].substr(0, words[2].rfind('.')).substr(words[2].find(':') + 1));
    }
    return lanes;
  }

  SharedLibrary library_;
  ucp_worker_h worker_ = nullptr;
  std::uint32_t seed_ = std::random_device()();
  std::vector<std::uint32_t> sent_ = test_pattern(seed_, ucx_words);
  std::vector<std::uint32_t> received_ = std::vector<std::uint32_t>(ucx_words);
};

}  // namespace

std::optional<UcxResult> transfer_over_ucx(const Exchange& exchange) {
  // UCX's own handler prints a long backtrace after the line that matters.
  ::setenv("UCX_HANDLE_ERRORS", "none", 1);
  static UcxWorker worker;
  const auto exchanged = exchange(worker.offer());
  if (!exchanged.complete) return std::nullopt;
  return worker.run(exchanged.previous.get<UcxOffer>(), exchanged.next.get<UcxOffer>());
}

DecideReply assess_ucx(const std::vector<Host>& hosts, const PluginRound& round) {
  DecideReply reply;
  const auto outcomes = isolated_results(round);
  std::vector<UcxResult> results;
  Strings lanes;
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    const auto& [result, problem] = outcomes[host];
    const auto& name = hosts[host].name;
    if (!problem.empty()) {
      reply.findings.push_back(
          {"network.ucx_failed", Severity::warning, "a UCX transfer failed: " + problem,
           "this matters only to a job that uses UCX, which NCCL does not. UCX_LOG_LEVEL=info shows what it chose",
           name});
    }
    if (result.is_null()) continue;
    const auto& transfer = results.emplace_back(result.get<UcxResult>());
    for (const auto& lane : transfer.lanes) add_once(lanes, lane);
    if (transfer.whole) continue;
    reply.findings.push_back(
        proven({"network.wrong_values", Severity::error,
                text("data from {} arrived damaged through UCX", hosts[(host + hosts.size() - 1) % hosts.size()].name),
                damage_cure, name}));
  }
  if (!reply.findings.empty() || results.size() < hosts.size()) return reply;
  reply.summary = text("UCX {} transfer around {} over {}, every byte right", results.front().version,
                       counted(std::ssize(hosts), "node"), abbreviate(lanes, 4));
  reply.details = {{"test", "ucx_transfer"}, {"version", results.front().version}, {"lanes", lanes}};
  return reply;
}

}  // namespace gpulaunch::network
