#include "cuda/nvrtc.h"

#include <filesystem>
#include <memory>

#include "core/shared_library.h"

namespace jaxmps {
namespace {

using Program = struct OpaqueProgram*;

struct Nvrtc : SharedLibrary {
  using SharedLibrary::SharedLibrary;

#define JAXMPS_IMPORT(name, ...) \
  int (*const name)(__VA_ARGS__) = function<int(__VA_ARGS__)>("nvrtc" #name)
  JAXMPS_IMPORT(CreateProgram, Program*, const char*, const char*, int, const char* const*,
                const char* const*);
  JAXMPS_IMPORT(DestroyProgram, Program*);
  JAXMPS_IMPORT(CompileProgram, Program, int, const char* const*);
  JAXMPS_IMPORT(GetProgramLogSize, Program, size_t*);
  JAXMPS_IMPORT(GetProgramLog, Program, char*);
  JAXMPS_IMPORT(GetCUBINSize, Program, size_t*);
  JAXMPS_IMPORT(GetCUBIN, Program, char*);
  JAXMPS_IMPORT(GetNumSupportedArchs, int*);
  JAXMPS_IMPORT(GetSupportedArchs, int*);
#undef JAXMPS_IMPORT

  void check(int status) const {
    if (status == 0) return;
    throw Failure(function<const char*(int)>("nvrtcGetErrorString")(status));
  }
};

std::vector<std::string> candidates;

// NVRTC opens its builtins library by name alone, and some of NVIDIA's wheels, such as 13.0, do not
// tell the loader where that is. If the library is already loaded, NVRTC finds it.
void load_builtins_beside(const std::string& nvrtc_path) {
  const std::filesystem::path folder = std::filesystem::path(nvrtc_path).parent_path();
  std::error_code no_such_folder;
  for (const auto& entry : std::filesystem::directory_iterator(folder, no_such_folder)) {
    if (entry.path().filename().string().rfind("libnvrtc-builtins.so.", 0) == 0) {
      const SharedLibrary builtins(entry.path().string());
    }
  }
}

Nvrtc open_first_candidate() {
  std::string reasons;
  for (const std::string& path : candidates) {
    try {
      load_builtins_beside(path);
      return Nvrtc(path);
    } catch (const Failure& failure) {
      reasons.append("\n  ").append(failure.what());
    }
  }
  throw Failure(
      "cannot load NVRTC, which comes with `pip install 'jax[cuda13]'` or 'jax[cuda12]':" +
      reasons);
}

const Nvrtc& nvrtc() {
  static const Nvrtc instance = open_first_candidate();
  return instance;
}

}  // namespace

void set_nvrtc_candidates(std::vector<std::string> paths) { candidates = std::move(paths); }

std::vector<int> nvrtc_architectures() {
  int count = 0;
  nvrtc().check(nvrtc().GetNumSupportedArchs(&count));
  std::vector<int> architectures(count);
  nvrtc().check(nvrtc().GetSupportedArchs(architectures.data()));
  return architectures;
}

std::string compile_cubin(const std::string& text, int architecture, bool fast_math) {
  const Nvrtc& api = nvrtc();
  Program program = nullptr;
  api.check(api.CreateProgram(&program, text.c_str(), "kernel.metal", 0, nullptr, nullptr));
  const std::unique_ptr<Program, int (*)(Program*)> owner(&program, api.DestroyProgram);

  const std::string target = "--gpu-architecture=sm_" + std::to_string(architecture);
  // Contraction is off so that only fma() fuses, as on the host.
  const char* const options[] = {target.c_str(), "--std=c++17",
                                 fast_math ? "--use_fast_math" : "--fmad=false", "--ftz=true",
                                 "--device-as-default-execution-space"};
  size_t size = 0;
  if (api.CompileProgram(program, std::size(options), options) != 0) {
    api.check(api.GetProgramLogSize(program, &size));
    std::string log(size, '\0');
    api.check(api.GetProgramLog(program, log.data()));
    throw Failure(std::string("NVRTC could not compile the kernel:\n") + log.c_str());
  }
  api.check(api.GetCUBINSize(program, &size));
  std::string cubin(size, '\0');
  api.check(api.GetCUBIN(program, cubin.data()));
  return cubin;
}

}  // namespace jaxmps
