// The Python extension, jaxmps._native.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/handlers.h"
#include "core/missing_kernels.h"
#include "core/registry.h"
#include "cuda/nvrtc.h"
#include "host/simulator.h"
#include "metal/metal_gpu.h"
#include "metal/metal_launch.h"

namespace nb = nanobind;

namespace jaxmps {
namespace {

nb::dict stages(const char* loading_stage, XLA_FFI_Handler* load, XLA_FFI_Handler* execute) {
  nb::dict bundle;
  bundle[loading_stage] = nb::capsule(reinterpret_cast<void*>(load));
  bundle["execute"] = nb::capsule(reinterpret_cast<void*>(execute));
  return bundle;
}

nb::dict handlers() {
  nb::dict by_backend;
  by_backend["cpu"] = stages("instantiate", jaxmps_cpu_instantiate, jaxmps_cpu_execute);
  by_backend["simulator"] =
      stages("instantiate", jaxmps_simulator_instantiate, jaxmps_simulator_execute);
  by_backend["metal"] = stages("instantiate", jaxmps_metal_instantiate, jaxmps_metal_execute);
  by_backend["cuda"] = stages("initialize", jaxmps_cuda_initialize, jaxmps_cuda_execute);
  return by_backend;
}

// Wraps a Python function so that any thread can call it. The module owns the function, so that
// Python can free it at exit.
auto from_any_thread(nb::handle module, const char* name, nb::callable function) {
  nb::setattr(module, name, function);
  return [borrowed = nb::handle(function)](const auto&... arguments) {
    const nb::gil_scoped_acquire lock;
    try {
      borrowed(arguments...);
    } catch (const nb::python_error& error) {
      throw Failure(nb::str(error.value()).c_str());
    }
  };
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

// Returns the GPU's name and its maximum buffer size in bytes.
std::pair<std::string, uint64_t> open_metal_gpu() {
  const auto gpu = mtl::open_gpu();
  return {gpu->name, gpu->max_buffer_bytes};
}

void prepare_metal(const std::string& plan) { mtl::prepare(parse_plan(plan)); }

// For the tests' mock of Metal: simulates one launch of a plan, with the buffers and sizes that
// were actually dispatched.
void simulate_dispatch(const std::string& plan, size_t index, const std::vector<uintptr_t>& slots,
                       uint32_t groups, uint32_t items, uint32_t threads, uint32_t memory) {
  Launch launch = parse_plan(plan).launches.at(index);
  launch.threadgroups = groups;
  launch.threads = threads;
  launch.threadgroup_bytes = memory;
  std::vector<void*> arguments;
  for (const uintptr_t address : slots) arguments.push_back(reinterpret_cast<void*>(address));
  if (arguments.size() < launch.slots.size()) throw Failure("a buffer slot is not bound");
  simulate_launch(find_host_kernel("simulator", launch), launch, arguments.data(), items,
                  {0xff, false});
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
  m.def("set_source_loader", [module = nb::handle(m)](nb::callable loader) {
    set_source_loader(from_any_thread(module, "_source_loader", loader));
  });
  m.def("set_definition_loader", [module = nb::handle(m)](nb::callable loader) {
    set_definition_loader(from_any_thread(module, "_definition_loader", loader));
  });
  m.def("program_texts", program_texts);
  m.def("set_nvrtc_candidates", set_nvrtc_candidates);
  m.def("nvrtc_architectures", nvrtc_architectures);
  m.def("compile_cubin", compile_cubin_to_bytes);
  const nb::call_guard<nb::gil_scoped_release> without_gil{};
  m.def("precompile_cuda", precompile_cuda, without_gil);
  m.def("open_metal_gpu", open_metal_gpu, without_gil);
  m.def("prepare_metal", prepare_metal, without_gil);
  m.def("substitute_metal_frameworks", mtl::substitute_frameworks, without_gil);
  m.def("simulate_dispatch", simulate_dispatch, without_gil);
}
