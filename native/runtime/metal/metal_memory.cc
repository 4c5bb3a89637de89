#include "metal/metal_memory.h"

#include <algorithm>
#include <cstring>

namespace jaxmps::mtl {
namespace {

constexpr uintptr_t kWideLoadBytes = 16;

}  // namespace

CallMemory::CallMemory(const Gpu& gpu, const Call& call)
    : gpu_(gpu), call_(call), bindings_(call.buffers.size(), {gpu.placeholder.get(), 0}) {
  for (size_t i = 0; i < call.buffers.size(); ++i) {
    if (bytes(i) <= gpu.max_buffer_bytes) continue;
    throw Failure("buffer '" + std::string(call.plan.buffers[i].name) + "' has " +
                  std::to_string(bytes(i)) + " bytes, but a Metal buffer on " + gpu.name +
                  " holds at most " + std::to_string(gpu.max_buffer_bytes) +
                  "; use a smaller batch or backend='cpu'");
  }
  for (const Pages& pages : merged_pages()) {
    if (wrap(pages)) continue;
    for (const size_t index : pages.buffers) stage(index);
  }
}

// Metal wraps only whole pages, and does not promise that two wrappers of one page stay coherent.
// So buffers that share a page are wrapped together.
std::vector<CallMemory::Pages> CallMemory::merged_pages() const {
  const uintptr_t page = gpu_.api.page_size();
  std::vector<Pages> each;
  for (size_t i = 0; i < call_.buffers.size(); ++i) {
    if (bytes(i) == 0) continue;
    const auto start = reinterpret_cast<uintptr_t>(call_.buffers[i].data);
    each.push_back({start / page * page, (start + bytes(i) + page - 1) / page * page, {i}});
  }
  std::sort(each.begin(), each.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  std::vector<Pages> merged;
  for (const Pages& next : each) {
    if (merged.empty() || next.begin >= merged.back().end) {
      merged.push_back(next);
    } else {
      merged.back().end = std::max(merged.back().end, next.end);
      merged.back().buffers.push_back(next.buffers[0]);
    }
  }
  return merged;
}

bool CallMemory::wrap(const Pages& pages) {
  const auto offset = [&](size_t index) {
    return reinterpret_cast<uintptr_t>(call_.buffers[index].data) - pages.begin;
  };
  const auto aligned = [&](size_t index) { return offset(index) % kWideLoadBytes == 0; };
  const UInt length = pages.end - pages.begin;
  if (length > gpu_.max_buffer_bytes) return false;
  if (!std::all_of(pages.buffers.begin(), pages.buffers.end(), aligned)) return false;
  // There is no deallocator, so XLA still owns the memory.
  Owned buffer = gpu_.api.wrap(gpu_.device.get(), reinterpret_cast<void*>(pages.begin), length,
                               kShared, nullptr);
  if (!buffer) return false;
  for (const size_t index : pages.buffers) bindings_[index] = {buffer.get(), offset(index)};
  owned_.push_back(std::move(buffer));
  return true;
}

void CallMemory::stage(size_t index) {
  const BufferSpec& spec = call_.plan.buffers[index];
  const std::string purpose = "a copy of '" + std::string(spec.name) + "'";
  const Id buffer = owned_.emplace_back(gpu_.new_buffer(bytes(index), 0, purpose)).get();
  bindings_[index] = {buffer, 0};
  if (spec.role == Role::kInput) {
    std::memcpy(gpu_.api.contents(buffer), call_.buffers[index].data, bytes(index));
  } else if (spec.role == Role::kOutput) {
    staged_.push_back(index);
  }
}

Binding CallMemory::binding(int slot) const {
  return slot == kUnusedSlot ? Binding{gpu_.placeholder.get(), 0} : bindings_[slot];
}

void CallMemory::read_back() const {
  for (const size_t index : staged_) {
    std::memcpy(call_.buffers[index].data, gpu_.api.contents(bindings_[index].buffer),
                bytes(index));
  }
}

}  // namespace jaxmps::mtl
