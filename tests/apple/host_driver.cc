// Calls the host code without XLA or Python, so that test_host_mistakes.py builds it quickly.
#include "core/registry.h"
#include "metal/metal_gpu.h"
#include "metal/metal_launch.h"

using namespace jaxmps;

namespace {
std::string kernel_text;
std::string failure;
}  // namespace

std::string jaxmps::program_text(const std::string&, const Launch&) { return kernel_text; }

extern "C" {

void use_mock(const char* library) { mtl::substitute_frameworks(library); }

// The plan has one launch and float32 buffers. Returns the failure, or an empty string.
const char* run_plan(const char* plan, const char* text, char** data, uint64_t items) {
  kernel_text = text;
  failure.clear();
  try {
    Call call{parse_plan(plan), {}, items};
    for (const BufferSpec& spec : call.plan.buffers) {
      call.buffers.push_back({*data++, 4 * spec.elements, 4 * spec.elements, 4});
    }
    mtl::run(call);
  } catch (const Failure& error) {
    failure = error.what();
  }
  return failure.c_str();
}
}
