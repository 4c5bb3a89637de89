// Runs plans with an arm64 build of the cpu kernels, for neon.py, which starts it under qemu.
// A request is a plan and then each of its buffers; the reply is each buffer that is not an input.
#include <dlfcn.h>

#include <iostream>
#include <map>

#include "core/call.h"
#include "host/float_mode.h"
#include "host_abi.h"

using namespace jaxmps;

namespace {

std::string receive() {
  uint64_t size = 0;
  std::cin.read(reinterpret_cast<char*>(&size), sizeof(size));
  std::string bytes(size, '\0');
  std::cin.read(bytes.data(), size);
  return bytes;
}

void run(const HostKernel& kernel, const Launch& launch, const Arguments& arguments) {
  const FlushSubnormals flush;
  std::vector<uint64_t> memory(launch.threadgroup_bytes / 8 + 1);
  HostThread thread{{}, {launch.threadgroups, 1, 1}, {}, {1, 1, 1}, memory.data(), [](int) {}};
  for (uint32_t group = 0; group < launch.threadgroups; ++group) {
    thread.threadgroup_position_in_grid[0] = group;
    kernel.run(arguments.data(), &thread);
  }
}

}  // namespace

int main(int, char** argv) {
  std::map<std::string, const HostKernel*> kernels;
  void* tables = dlsym(dlopen(argv[1], RTLD_NOW), "jaxmps_kernel_tables");
  for (auto table = static_cast<HostKernelTables>(tables); *table; ++table) {
    for (const HostKernel* kernel = *table; kernel->key; ++kernel) kernels[kernel->key] = kernel;
  }
  for (std::string plan; !(plan = receive()).empty();) {
    Call call{parse_plan(plan), {}, 1};
    std::vector<std::string> memory(call.plan.buffers.size());
    for (std::string& bytes : memory) {
      bytes = receive();
      call.buffers.push_back({bytes.data(), bytes.size(), bytes.size(), 1});
    }
    for (const Launch& launch : call.plan.launches) {
      run(*kernels.at(launch.key()), launch, call.arguments(launch, 0));
    }
    for (size_t i = 0; i < memory.size(); ++i) {
      if (call.plan.buffers[i].role != Role::kInput) std::cout << memory[i];
    }
    std::cout.flush();
  }
}
