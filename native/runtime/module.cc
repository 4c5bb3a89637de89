// The Python extension, jaxmps._native.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "handlers.h"
#include "nvrtc.h"
#include "registry.h"

namespace nb = nanobind;

namespace jaxmps {
namespace {

nb::dict stages(XLA_FFI_Handler* execute, XLA_FFI_Handler* initialize = nullptr) {
  nb::dict bundle;
  bundle["execute"] = nb::capsule(reinterpret_cast<void*>(execute));
  if (initialize) bundle["initialize"] = nb::capsule(reinterpret_cast<void*>(initialize));
  return bundle;
}

nb::dict handlers() {
  nb::dict by_backend;
  by_backend["cpu"] = stages(jaxmps_cpu_execute);
  by_backend["simulator"] = stages(jaxmps_simulator_execute);
  by_backend["cuda"] = stages(jaxmps_cuda_execute, jaxmps_cuda_initialize);
  return by_backend;
}

std::vector<std::string> program_texts(const std::string& backend, const std::string& plan) {
  std::vector<std::string> texts;
  for (const Launch& launch : parse_plan(plan).launches) {
    texts.push_back(program_text(backend, launch));
  }
  return texts;
}

nb::bytes compile_cubin_to_bytes(const std::string& text, int architecture) {
  std::string cubin;
  {
    const nb::gil_scoped_release release;
    cubin = compile_cubin(text, architecture);
  }
  return nb::bytes(cubin.data(), cubin.size());
}

}  // namespace
}  // namespace jaxmps

NB_MODULE(_native, m) {
  using namespace jaxmps;
  m.attr("jaxlib_version") = JAXMPS_JAXLIB_VERSION;
  m.def("handlers", handlers);
  m.def("instruction_sets", instruction_sets);
  m.def("load_host_kernels", load_host_kernels);
  m.def("register_source", register_source);
  m.def("program_texts", program_texts);
  m.def("set_nvrtc_candidates", set_nvrtc_candidates);
  m.def("nvrtc_architectures", nvrtc_architectures);
  m.def("compile_cubin", compile_cubin_to_bytes);
}
