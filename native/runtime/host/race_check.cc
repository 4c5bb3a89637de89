#include "host/race_check.h"

#include <mutex>
#include <set>

#include "host/conditions.h"
#include "host/float_mode.h"
#include "host/threadgroup.h"

namespace jaxmps {
namespace {

// A copy of each buffer of the call. The copies of inputs are empty.
using Results = std::vector<std::vector<char>>;

// Runs the first, the middle and the last threadgroup, which may be partial, on copies of the
// results.
Results run_sample(const Call& call, const Launch& launch, const HostKernel& kernel,
                   Conditions conditions) {
  Call copy = call;
  Results results(call.buffers.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (call.plan.buffers[i].role == Role::kInput) continue;
    results[i].assign(call.buffers[i].data, call.buffers[i].data + call.buffers[i].bytes);
    copy.buffers[i].data = results[i].data();
  }
  const FlushSubnormals flush;
  const FaultHandlers handlers;
  const Arguments arguments = copy.arguments(launch, 0);
  ThreadgroupRunner runner(kernel, launch, arguments.data(), 1,
                           thread_order(launch.threads, conditions.reversed),
                           conditions.threadgroup_poison);
  for (const uint32_t group : std::set{0u, launch.threadgroups / 2, launch.threadgroups - 1}) {
    runner.run(handlers, group);
  }
  return results;
}

struct PassedKernels {
  std::mutex mutex;
  std::set<std::string> keys;
};

}  // namespace

void check_for_races(const Call& call, const Launch& launch, const HostKernel& kernel) {
  if (!kernel.needs_services || launch.threadgroups == 0) return;
  static auto* passed = new PassedKernels;  // XLA's threads can outlive static destructors
  const std::string key = launch.key().append(" ").append(launch.options);
  if (const std::lock_guard lock(passed->mutex); passed->keys.count(key) != 0) return;

  // The poison exposes a race even if all inputs are equal, as they often are in a first launch.
  const Results first = run_sample(call, launch, kernel, {kPoison, false});
  const Results second = run_sample(call, launch, kernel, {kOtherPoison, !launch.order_dependent});
  for (size_t i = 0; i < first.size(); ++i) {
    if (first[i] == second[i]) continue;
    throw Failure("output '" + std::string(call.plan.buffers[i].name) + "' of " +
                  std::string(launch.kernel) +
                  " depends on the order in which threads run, or on unwritten threadgroup "
                  "memory: a barrier is missing, or a write. Run the kernel with "
                  "backend=\"simulator\" to learn which element");
  }
  const std::lock_guard lock(passed->mutex);
  passed->keys.insert(key);
}

}  // namespace jaxmps
