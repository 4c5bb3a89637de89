// A library that is opened at run time, so that building or importing jaxmps needs none of NVIDIA's
// or Apple's.
#pragma once

#include <dlfcn.h>

#include "core/plan.h"

namespace jaxmps {

// It is never closed, because what it has compiled or loaded lives as long as the process.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& path)
      : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw Failure(dlerror());
  }

  template <typename Signature>
  Signature* function(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (!symbol) throw Failure(dlerror());
    return reinterpret_cast<Signature*>(symbol);
  }

 private:
  void* handle_;
};

}  // namespace jaxmps
