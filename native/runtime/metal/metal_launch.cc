#include "metal/metal_launch.h"

#include <algorithm>

#include "metal/metal_memory.h"

namespace jaxmps::mtl {
namespace {

constexpr UInt kMaxInlineBytes = 4096;
constexpr UInt kMemoryGranule = 16;

// An argument in threadgroup memory needs a length even if the launch never touches it.
UInt dynamic_memory(const Launch& launch, const Pipeline& pipeline) {
  if (!pipeline.takes_memory) return 0;
  const UInt bytes = std::max<UInt>(launch.threadgroup_bytes, 1);
  return (bytes + kMemoryGranule - 1) / kMemoryGranule * kMemoryGranule;
}

// If a launch exceeds a limit, Metal aborts or silently skips it, so each limit is checked first.
void check_limits(const Gpu& gpu, const Launch& launch, const Pipeline& pipeline) {
  const auto at_most = [&](UInt wanted, UInt limit, const char* what) {
    if (wanted <= limit) return;
    throw Failure(std::string(launch.kernel) + " needs " + std::to_string(wanted) + " " + what +
                  ", but " + gpu.name + " allows it " + std::to_string(limit));
  };
  at_most(launch.threads, pipeline.max_threads, "threads per threadgroup");
  at_most(pipeline.static_memory + dynamic_memory(launch, pipeline), gpu.max_threadgroup_bytes,
          "bytes of threadgroup memory");
  if (!launch.grid)
    at_most(UInt{launch.threadgroups} * launch.threads, UINT32_MAX, "threads in a row");
  at_most(launch.params_bytes, kMaxInlineBytes - 1, "bytes of parameters");
}

std::vector<const Pipeline*> pipelines_for(Gpu& gpu, const Plan& plan) {
  std::vector<const Pipeline*> pipelines;
  for (const Launch& launch : plan.launches) {
    pipelines.push_back(&gpu.pipeline(launch));
    check_limits(gpu, launch, *pipelines.back());
  }
  return pipelines;
}

Size to_size(const std::array<uint32_t, 3>& extents) {
  return {extents[0], extents[1], extents[2]};
}

// Metal aborts if an encoder is left open, so nothing here may throw.
void encode(const Api& api, Id encoder, const Launch& launch, const Pipeline& pipeline,
            const CallMemory& memory, UInt items) noexcept {
  api.set_pipeline(encoder, pipeline.state.get());
  for (size_t i = 0; i < launch.slots.size(); ++i) {
    if (launch.slots[i] == kParamsSlot) {
      api.set_bytes(encoder, launch.params.data(), launch.params_bytes, i);
    } else {
      const Binding binding = memory.binding(launch.slots[i]);
      api.set_buffer(encoder, binding.buffer, binding.offset, i);
    }
  }
  if (pipeline.takes_memory) {
    api.set_threadgroup_memory(encoder, dynamic_memory(launch, pipeline), 0);
  }
  if (launch.grid) {
    api.dispatch_threads(encoder, to_size(launch.grid->threads), to_size(launch.grid->threadgroup));
  } else {
    api.dispatch_groups(encoder, {launch.threadgroups, items, 1}, {launch.threads, 1, 1});
  }
}

}  // namespace

void prepare(const Plan& plan) {
  const std::shared_ptr<Gpu> gpu = open_gpu();
  const objc::AutoreleasePool pool(gpu->api.runtime);
  pipelines_for(*gpu, plan);
}

void run(const Call& call) {
  if (call.items == 0 || call.plan.launches.empty()) return;
  const std::shared_ptr<Gpu> gpu = open_gpu();
  const Api& api = gpu->api;
  const objc::AutoreleasePool pool(api.runtime);
  const std::vector<const Pipeline*> pipelines = pipelines_for(*gpu, call.plan);
  const CallMemory memory(*gpu, call);

  const Id commands = api.command_buffer(gpu->queue.get());
  if (!commands) throw Failure("Metal cannot make a command buffer");
  // This kind of encoder is serial: each launch sees what those before it wrote.
  const Id encoder = api.encoder(commands);
  if (!encoder) throw Failure("Metal cannot make a command encoder");
  for (size_t i = 0; i < pipelines.size(); ++i) {
    encode(api, encoder, call.plan.launches[i], *pipelines[i], memory, call.items);
  }
  api.end_encoding(encoder);
  api.commit(commands);
  api.wait(commands);
  if (api.status(commands) != kCompleted) {
    throw Failure("the GPU failed in a call that starts with " +
                  std::string(call.plan.launches[0].kernel) + ": " +
                  api.reason(api.error(commands)));
  }
  memory.read_back();
}

}  // namespace jaxmps::mtl
