#include "host/threadgroup.h"

#include <algorithm>
#include <cstring>

#include "host/fiber.h"

namespace jaxmps {
namespace {

constexpr uint32_t kMaxThreads = 1024;
constexpr uint32_t kMaxThreadgroupBytes = 32 << 10;

thread_local std::deque<Fiber> fibers;  // kept between launches, so that stacks are allocated once
thread_local ThreadgroupRunner* runner;

}  // namespace

const ThreadgroupServices ThreadgroupRunner::kServices{
    [](const char* file, int line) { wait({State::kAtBarrier, 0, file, line, nullptr, 0}); },
    [](const void* value, size_t bytes, const char* file, int line) -> const SimdValues* {
      wait({State::kAtExchange, 0, file, line, value, bytes});
      SimdValues& values = runner->exchanged_[runner->running_ / kSimdWidth];
      values.lane = runner->running_ % kSimdWidth;
      return &values;
    },
    [](uint32_t position) { wait({State::kAtJoin, position, nullptr, 0, nullptr, 0}); },
    [](const char* name, size_t bytes) -> void* {
      try {
        return runner->variable(name, bytes);
      } catch (const std::exception& error) {
        runner->failure_ = error.what();
      }
      wait({});
      return nullptr;
    },
    [] { runner->threads_[runner->running_].state = State::kAbsent; },
    [](const char* what, const char* file, int line) {
      runner->failure_ = std::string(runner->launch_.kernel) + " " + what;
      if (file) runner->failure_ += " (line " + std::to_string(line) + " of the " + file + ")";
      wait({});
    }};

ThreadgroupRunner::Variable::Variable(const char* id, size_t bytes)
    : id(id),
      memory(id ? "threadgroup variable " + std::string(id) : "its threadgroup memory", bytes) {}

ThreadgroupRunner::ThreadgroupRunner(const HostKernel& kernel, const Launch& launch,
                                     void* const* arguments, uint32_t items,
                                     std::vector<uint32_t> order,
                                     std::optional<unsigned char> poison, bool is_strict)
    : kernel_(kernel),
      launch_(launch),
      arguments_(arguments),
      order_(std::move(order)),
      poison_(poison),
      is_strict_(is_strict) {
  if (launch.threads > kMaxThreads) {
    throw Failure(std::string(launch.kernel) + " asks for more than 1024 threads per threadgroup");
  }
  order_by_simd_group_ = order_;
  std::stable_sort(order_by_simd_group_.begin(), order_by_simd_group_.end(),
                   [](uint32_t a, uint32_t b) { return a / kSimdWidth < b / kSimdWidth; });
  threads_.resize(launch.threads);
  exchanged_.resize((launch.threads + kSimdWidth - 1) / kSimdWidth);
  group_ = {{},
            {launch.threadgroups, items, 1},
            {},
            {launch.threads, 1, 1},
            launch.grid ? nullptr : variable(nullptr, launch.threadgroup_bytes),
            [](int line) { kServices.barrier(nullptr, line); },
            &kServices};
}

void ThreadgroupRunner::run(const FaultHandlers& handlers, uint64_t index) {
  group_.threadgroup_position_in_grid[0] = static_cast<uint32_t>(index % launch_.threadgroups);
  group_.threadgroup_position_in_grid[1] = static_cast<uint32_t>(index / launch_.threadgroups);
  std::fill(threads_.begin(), threads_.end(), Thread{});
  if (poison_) {
    for (Variable& variable : variables_) variable.memory.fill(*poison_);
  }
  while (fibers.size() < threads_.size()) fibers.emplace_back(thread_main);
  runner = this;
  // After a failure the fibers are stopped in the middle of the kernel, so they are discarded.
  try {
    trap_faults(handlers, launch_.kernel, [&] { schedule(); });
  } catch (const Fault& fault) {
    fibers.clear();
    for (const Variable& v : variables_) v.memory.claim_fault(launch_.kernel, fault.address);
    throw;
  } catch (...) {
    fibers.clear();
    throw;
  }
  if (poison_) {
    for (const Variable& variable : variables_) variable.memory.check_gaps(launch_.kernel);
  }
}

void ThreadgroupRunner::thread_main() {
  ThreadgroupRunner& self = *runner;
  const uint32_t index = self.running_;
  HostThread thread = self.group_;
  thread.thread_position_in_threadgroup[0] = index;
  self.kernel_.run(self.arguments_, &thread);
  if (self.threads_[index].state == State::kReady) self.threads_[index].state = State::kFinished;
}

void ThreadgroupRunner::wait(const Thread& how) {
  runner->threads_[runner->running_] = how;
  fibers[runner->running_].pause();
}

// A SIMD group continues as soon as all its lanes are waiting, without waiting for other groups.
// Otherwise a SIMD call would act as a barrier, and hide a missing one.
void ThreadgroupRunner::schedule() {
  do {
    std::array<uint32_t, kMaxThreads / kSimdWidth> visited{};
    for (const uint32_t index : order_) {
      resume(index);
      const uint32_t first = index / kSimdWidth * kSimdWidth;
      const uint32_t lanes = std::min(kSimdWidth, launch_.threads - first);
      if (++visited[index / kSimdWidth] != lanes) continue;
      while (release_lanes(first, first + lanes)) {
        for (uint32_t i = first; i < first + lanes; ++i) resume(order_by_simd_group_[i]);
      }
    }
  } while (release_barrier());
}

void ThreadgroupRunner::resume(uint32_t thread) {
  if (threads_[thread].state != State::kReady) return;
  running_ = thread;
  fibers[thread].resume();
  if (!failure_.empty()) throw Failure(failure_);
}

// Lanes at an exchange are released first, and then those at the earliest join. compat/user/cuda.h
// uses the same rule.
bool ThreadgroupRunner::release_lanes(uint32_t begin, uint32_t end) {
  SimdValues& values = exchanged_[begin / kSimdWidth];
  std::optional<uint32_t> leader, earliest;
  for (uint32_t i = begin; i < end; ++i) {
    Thread& thread = threads_[i];
    if (thread.state == State::kAtJoin) {
      earliest = std::min(earliest.value_or(UINT32_MAX), thread.position);
    }
    if (thread.state != State::kAtExchange) continue;
    if (!leader) {
      leader = i;
      values.active = 0;
      std::memset(values.lanes, is_strict_ ? *poison_ : 0, sizeof(values.lanes));
    } else if (!thread.is_with(threads_[*leader])) {
      throw Failure("the lanes of a SIMD group are in different SIMD calls: " + describe(*leader) +
                    " while " + describe(i));
    }
    values.active |= 1u << (i - begin);
    std::memcpy(values.lanes[i - begin], thread.value, thread.value_bytes);
    thread.state = State::kReady;
  }
  if (leader || !earliest) return leader.has_value();
  for (uint32_t i = begin; i < end; ++i) {
    if (threads_[i].state == State::kAtJoin && threads_[i].position == *earliest) {
      threads_[i].state = State::kReady;
    }
  }
  return true;
}

bool ThreadgroupRunner::release_barrier() {
  const auto leader = std::find_if(threads_.begin(), threads_.end(), [](const Thread& thread) {
    return thread.state == State::kAtBarrier;
  });
  if (leader == threads_.end()) return false;
  for (size_t i = 0; i < threads_.size(); ++i) {
    Thread& thread = threads_[i];
    if (thread.state == State::kAbsent || (thread.state == State::kFinished && !is_strict_))
      continue;
    if (thread.state == State::kFinished || !thread.is_with(*leader)) {
      throw Failure("only some threads reach a barrier: " + describe(leader - threads_.begin()) +
                    " while " + describe(i));
    }
    thread.state = State::kReady;
  }
  return true;
}

void* ThreadgroupRunner::variable(const char* name, size_t bytes) {
  for (const Variable& variable : variables_) {
    if (variable.id == name) return variable.memory.data();
  }
  variable_bytes_ += bytes;
  // A built-in kernel's memory has no name, and its plan has already been checked against the
  // device's limit.
  if (name && variable_bytes_ > kMaxThreadgroupBytes) {
    throw Failure(std::string(launch_.kernel) + " asks for " + std::to_string(variable_bytes_) +
                  " bytes of threadgroup memory, and the limit is 32 KiB");
  }
  GuardedMemory& memory = variables_.emplace_back(name, bytes).memory;
  if (poison_) memory.fill(*poison_);
  return memory.data();
}

std::string ThreadgroupRunner::describe(size_t index) const {
  const Thread& thread = threads_[index];
  const std::string who = "thread " + std::to_string(index);
  if (thread.state == State::kFinished) return who + " has finished";
  return who + " waits at line " + std::to_string(thread.line) +
         (thread.file ? " of the " + std::string(thread.file) : "");
}

}  // namespace jaxmps
