// The simulator backend. It runs a plan twice, with different poison in unwritten memory and with
// opposite thread orders. Any difference between the results is a bug in a kernel, and is reported.
#include "host/simulator.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>

#include "core/ffi_call.h"
#include "core/handlers.h"
#include "core/registry.h"
#include "host/conditions.h"
#include "host/float_mode.h"
#include "host/threadgroup.h"

namespace jaxmps {
namespace {

// The memory of each buffer. A result that aliases an input shares that input's memory.
using Memory = std::vector<std::shared_ptr<GuardedMemory>>;

// Runs the plan on private copies of its buffers.
Memory run_trial(const Call& call, unsigned char device_poison, Conditions conditions) {
  const std::vector<BufferSpec>& specs = call.plan.buffers;
  const bool reversed = conditions.reversed;
  Call copy = call;
  Memory memory;
  for (size_t i = 0; i < specs.size(); ++i) {
    const Buffer& buffer = call.buffers[i];
    if (specs[i].aliases) {
      memory.push_back(memory[*specs[i].aliases]);
    } else {
      const std::string name = "'" + std::string(specs[i].name) + "'";
      memory.push_back(std::make_shared<GuardedMemory>(name, buffer.bytes, buffer.element_bytes));
      memory[i]->fill(device_poison);
    }
    copy.buffers[i].data = memory[i]->data();
    if (specs[i].role == Role::kInput) std::copy_n(buffer.data, buffer.bytes, memory[i]->data());
  }
  for (const Launch& launch : call.plan.launches) {
    conditions.reversed = reversed && !launch.order_dependent;
    try {
      simulate_launch(find_host_kernel("simulator", launch), launch,
                      copy.arguments(launch, 0).data(), static_cast<uint32_t>(call.items),
                      conditions);
    } catch (const Fault& fault) {
      for (const auto& own : memory) own->claim_fault(launch.kernel, fault.address);
      throw;
    }
    for (const auto& own : memory) own->check_gaps(launch.kernel);
  }
  return memory;
}

struct Difference {
  std::string where;
  bool unwritten;
};

std::optional<Difference> compare_outputs(const Call& call, Memory& first, Memory& second) {
  for (size_t i = 0; i < first.size(); ++i) {
    if (call.plan.buffers[i].role != Role::kOutput) continue;
    const char* a = first[i]->data();
    const char* b = second[i]->data();
    const size_t byte = std::mismatch(a, a + first[i]->size(), b).first - a;
    if (byte == first[i]->size()) continue;
    const size_t element_bytes = call.buffers[i].element_bytes;
    const size_t element = byte / element_bytes;
    const auto holds = [&](const char* data, unsigned char poison) {
      data += element * element_bytes;
      return std::count(data, data + element_bytes, static_cast<char>(poison)) ==
             ptrdiff_t(element_bytes);
    };
    return Difference{"element " + std::to_string(element) + " of output '" +
                          std::string(call.plan.buffers[i].name) + "'",
                      holds(a, kPoison) && holds(b, kOtherPoison)};
  }
  return std::nullopt;
}

// Changes one condition at a time to find which of them the outputs depend on.
[[noreturn]] void diagnose(const Call& call, Memory& first, const std::string& where) {
  Memory trial = run_trial(call, kPoison, {kPoison, true});
  if (const auto difference = compare_outputs(call, first, trial)) {
    throw Failure(difference->where +
                  " depends on the order in which threads run: a barrier is missing, or "
                  "threadgroups race");
  }
  trial = run_trial(call, kOtherPoison, {kPoison, false});
  if (const auto difference = compare_outputs(call, first, trial)) {
    throw Failure(difference->where +
                  (difference->unwritten
                       ? " is never written"
                       : " depends on a read of unwritten scratch, or of "
                         "memory outside a buffer, or of an output that has no value yet"));
  }
  throw Failure(where +
                " depends on a read of unwritten threadgroup memory (a barrier or a write is "
                "missing), or on a shuffle from an inactive lane");
}

void run(const Call& call) {
  Memory first = run_trial(call, kPoison, {kPoison, false});
  Memory second = run_trial(call, kOtherPoison, {kOtherPoison, true});
  if (const auto difference = compare_outputs(call, first, second)) {
    diagnose(call, first, difference->where);
  }
  for (size_t i = 0; i < first.size(); ++i) {
    if (call.plan.buffers[i].role == Role::kInput) continue;
    std::copy_n(first[i]->data(), first[i]->size(), call.buffers[i].data);
  }
}

ffi::Error execute(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view plan) {
  return report_failures([&] { run(bind_call(plan, operands, results)); });
}

}  // namespace

void simulate_launch(const HostKernel& kernel, const Launch& launch, void* const* arguments,
                     uint32_t items, Conditions conditions) {
  const FlushSubnormals flush;
  const FaultHandlers handlers;
  ThreadgroupRunner runner(kernel, launch, arguments, items,
                           thread_order(launch.threads, conditions.reversed),
                           conditions.threadgroup_poison, true);
  for (const uint64_t index :
       shuffled(uint64_t{launch.threadgroups} * items, conditions.reversed)) {
    runner.run(handlers, index);
  }
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxmps_simulator_execute, execute,
    ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("plan"));

}  // namespace jaxmps
