// The cpu backend. It runs threadgroups on XLA's thread pool.
#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <numeric>
#include <thread>

#include "core/ffi_call.h"
#include "core/handlers.h"
#include "core/registry.h"
#include "host/float_mode.h"
#include "host/race_check.h"
#include "host/threadgroup.h"

namespace jaxmps {
namespace {

// Waking a pool thread costs about as much as touching this many elements.
constexpr uint64_t kCostPerThread = 1 << 16;

using RangeBody = std::function<void(uint64_t begin, uint64_t end)>;

// Hands out ever shorter ranges. The long ones keep memory access sequential, and the short ones
// make the threads finish together.
struct RangeQueue {
  RangeQueue(uint64_t count, uint64_t threads, const RangeBody& body)
      : count(count), threads(threads), body(body) {}

  void drain() {
    const FlushSubnormals flush;
    for (uint64_t begin = next; begin < count;) {
      const uint64_t end = begin + std::max<uint64_t>(1, (count - begin) / (2 * threads));
      if (!next.compare_exchange_weak(begin, end)) continue;
      try {
        if (!failed) body(begin, end);
      } catch (...) {
        if (!failed.exchange(true)) failure = std::current_exception();
      }
#if defined(__x86_64__)
      _mm_sfence();  // Streaming stores are not ordered by the atomic below.
#endif
      finished += end - begin;
      begin = next;
    }
  }

  const uint64_t count;
  const uint64_t threads;
  const RangeBody& body;  // dangles once every range is finished, and is then not called
  std::atomic<uint64_t> next{0};
  std::atomic<uint64_t> finished{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
};

// The caller works too and waits only for ranges already running, so a busy pool cannot deadlock.
void parallel_for(ffi::ThreadPool& pool, uint64_t threads, uint64_t count, const RangeBody& body) {
  threads = std::min(threads, count);
  const auto queue = std::make_shared<RangeQueue>(count, threads, body);
  for (uint64_t i = 1; i < threads; ++i) pool.Schedule([queue] { queue->drain(); });
  queue->drain();
  while (queue->finished < count) std::this_thread::yield();
  if (queue->failure) std::rethrow_exception(queue->failure);
}

template <typename Body>
void explain_stray_access(Body users_kernel) {
  try {
    users_kernel();
  } catch (const Fault& fault) {
    if (!fault.is_access) throw;
    throw Failure(std::string(fault.what()) +
                  ". A read outside an array can fail here even if its value is discarded, which "
                  "a GPU may forgive. Run the kernel with backend=\"simulator\" to learn which "
                  "array and element");
  }
}

struct BoundLaunch {
  const Launch& launch;
  const HostKernel& kernel;
  Arguments arguments;

  // Runs the threadgroups [begin, end), which are numbered across all items.
  void run(uint64_t begin, uint64_t end, uint32_t items) const {
    if (!launch.grid) return run_in_loop(begin, end, items);
    explain_stray_access([&] { run_users_kernel(begin, end, items); });
  }

  void run_users_kernel(uint64_t begin, uint64_t end, uint32_t items) const {
    const FaultHandlers handlers;
    if (!kernel.needs_services) {
      return trap_faults(handlers, launch.kernel, [&] { run_in_loop(begin, end, items); });
    }
    std::vector<uint32_t> order(launch.threads);
    std::iota(order.begin(), order.end(), 0);
    ThreadgroupRunner runner(kernel, launch, arguments.data(), items, std::move(order));
    for (uint64_t group = begin; group < end; ++group) runner.run(handlers, group);
  }

  // A built-in kernel's threadgroup has one thread, and a user's kernel loops over its threads
  // itself.
  void run_in_loop(uint64_t begin, uint64_t end, uint32_t items) const {
    std::vector<uint64_t> memory((launch.threadgroup_bytes + 7) / 8);
    HostThread thread{{},        {launch.threadgroups, items, 1}, {}, {1, 1, 1}, memory.data(),
                      [](int) {}};
    for (uint64_t group = begin; group < end; ++group) {
      thread.threadgroup_position_in_grid[0] = static_cast<uint32_t>(group % launch.threadgroups);
      thread.threadgroup_position_in_grid[1] = static_cast<uint32_t>(group / launch.threadgroups);
      kernel.run(arguments.data(), &thread);
    }
  }
};

void run(const Call& call, ffi::ThreadPool& pool) {
  std::vector<BoundLaunch> launches;
  uint64_t cost = 0;
  for (const Launch& launch : call.plan.launches) {
    if (launch.threads != 1 && !launch.grid) {
      throw Failure("the cpu backend runs built-in kernels only in one-thread groups");
    }
    launches.push_back({launch, find_host_kernel("cpu", launch), call.arguments(launch, 0)});
    cost += launch.cost;
  }
  if (call.items == 0) return;
  const auto items = static_cast<uint32_t>(call.items);
  const auto threads_for = [&](uint64_t item_cost) {
    const uint64_t wanted = item_cost * items / kCostPerThread;
    return wanted < 2 ? 1 : std::clamp<uint64_t>(pool.num_threads(), 1, wanted);
  };

  // With enough items, each thread runs all the launches of one item, which then stays in its
  // cache.
  const uint64_t threads = threads_for(cost);
  if (items > 1 && (items % threads == 0 || items >= 8 * threads)) {
    parallel_for(pool, threads, items, [&](uint64_t begin, uint64_t end) {
      for (uint64_t item = begin; item < end; ++item) {
        for (const BoundLaunch& bound : launches) {
          bound.run(item * bound.launch.threadgroups, (item + 1) * bound.launch.threadgroups,
                    items);
        }
      }
    });
    return;
  }
  for (const BoundLaunch& bound : launches) {
    // A call with a user's kernel has one item, so it always takes this path.
    if (bound.launch.grid) {
      explain_stray_access([&] { check_for_races(call, bound.launch, bound.kernel); });
    }
    parallel_for(pool, threads_for(bound.launch.cost), call.items * bound.launch.threadgroups,
                 [&](uint64_t begin, uint64_t end) { bound.run(begin, end, items); });
  }
}

ffi::Error execute(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view plan) {
  return report_failures([&] { run(bind_call(plan, operands, results), pool); });
}

}  // namespace

std::vector<std::string> instruction_sets() {
#if defined(__aarch64__)
  return {"neon"};
#else
  std::vector<std::string> sets;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    sets.push_back("avx512");
  }
  if (avx2) sets.push_back("avx2");
#endif
  sets.push_back("baseline");
  return sets;
#endif
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxmps_cpu_execute, execute,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<std::string_view>(
        "plan"));

}  // namespace jaxmps
