#include "launcher/inventory/machine.hpp"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "launcher/base/environment.hpp"

namespace gpulaunch {
namespace {

// The kernel honours the capability only in the first user namespace, which maps every id.
bool may_lock_any_amount() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> capabilities{};
  return ::syscall(SYS_capget, &header, capabilities.data()) == 0 &&
         (capabilities[0].effective & (1U << CAP_IPC_LOCK)) != 0 &&
         read_file("/proc/self/uid_map").value_or("4294967295").find("4294967295") != std::string::npos;
}

// Only x86 has a flag for it. Elsewhere the firmware's names must do.
bool is_virtual(const Tree& tree, const std::map<std::string, std::string>& dmi) {
  // The first processor's flags are enough, and the kernel is slow to describe them all.
  const auto processor = tree.read("/proc/cpuinfo", 4096).value_or("");
  if (!contains(processor, "CPU implementer")) return contains(processor, " hypervisor");
  const auto model = text("{} {}", value_of(dmi, "sys_vendor"), value_of(dmi, "product_name"));
  return !contains(model, "metal") && matches_any({"QEMU *", "*KVM*", "*Virtual*", "VMware*", "*OpenStack*",
                                                   "Amazon EC2 *", "*Google Compute Engine", "Cloud Hypervisor *"},
                                                  model);
}

}  // namespace

Machine read_machine(const Tree& tree) {
  Machine machine;
  for (const auto* field : dmi_fields) {
    if (auto value = tree.attribute(fs::path("/sys/class/dmi/id") / field); !value.empty())
      machine.dmi[field] = std::move(value);
  }
  machine.is_virtual = is_virtual(tree, machine.dmi);
  return machine;
}

Limits read_limits() {
  Limits limits;
  if (rlimit memlock{};
      ::getrlimit(RLIMIT_MEMLOCK, &memlock) == 0 && memlock.rlim_cur != RLIM_INFINITY && !may_lock_any_amount()) {
    limits.memlock_bytes = memlock.rlim_cur;
  }
  if (struct statvfs shm{}; ::statvfs("/dev/shm", &shm) == 0 && shm.f_blocks > 0)
    limits.free_shm_bytes = shm.f_bavail * shm.f_frsize;
  return limits;
}

void raise_memlock_limit() {
  rlimit memlock{};
  ::getrlimit(RLIMIT_MEMLOCK, &memlock);
  memlock.rlim_cur = memlock.rlim_max;
  ::setrlimit(RLIMIT_MEMLOCK, &memlock);
}

}  // namespace gpulaunch
