#include "launcher/base/shared_library.hpp"

#include <dlfcn.h>
#include <link.h>

namespace gpulaunch {

SharedLibrary::SharedLibrary(const std::string& name) : handle_(::dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
  if (handle_ == nullptr) throw LibraryError(::dlerror());
}

std::string SharedLibrary::path() const {
  link_map* map = nullptr;
  return ::dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = ::dlsym(handle_, name);
  if (address == nullptr) throw LibraryError(path() + " has no " + name);
  return address;
}

}  // namespace gpulaunch
