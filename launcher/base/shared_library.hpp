#pragma once

#include <stdexcept>
#include <string>

namespace gpulaunch {

class LibraryError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A vendor library opened at run time. Only probes may make one: these libraries can hang or crash their process.
// It is never closed, because they start threads that outlive any handle.
class SharedLibrary {
 public:
  // Throws LibraryError, as does a missing symbol.
  explicit SharedLibrary(const std::string& name);
  // The file that the loader picked.
  [[nodiscard]] std::string path() const;
  [[nodiscard]] void* symbol(const char* name) const;
  // Gives back the pages of its static data that hold only zeros. They read the same afterwards, unless another thread
  // writes meanwhile.
  void release_zero_pages() const;

 private:
  void* handle_;
};

}  // namespace gpulaunch

#define GPULAUNCH_SPELL(name) #name
// The function with the type, and under the versioned name, that the vendor's header gives it.
#define GPULAUNCH_SYMBOL(library, name) reinterpret_cast<decltype(&(name))>((library).symbol(GPULAUNCH_SPELL(name)))
