#include "host/guarded_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace jaxmps {
namespace {

// A 32-bit index into 4-byte elements cannot reach past a fence this wide. It costs only address
// space.
constexpr size_t kWidestFence = size_t{32} << 30;
constexpr size_t kAlignment = 16;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

GuardedMemory::GuardedMemory(std::string name, size_t bytes, size_t element_bytes)
    : name_(std::move(name)), bytes_(bytes), element_bytes_(element_bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t accessible = round_up(bytes, page);
  for (fence_bytes_ = kWidestFence; fence_bytes_ >= page; fence_bytes_ /= 32) {
    const size_t total = accessible + 2 * fence_bytes_;
    void* range = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) continue;
    begin_ = static_cast<char*>(range) + fence_bytes_;
    end_ = begin_ + accessible;
    data_ = end_ - round_up(bytes, kAlignment);
    if (accessible == 0 || mprotect(begin_, accessible, PROT_READ | PROT_WRITE) == 0) return;
    munmap(range, total);
  }
  throw Failure("out of memory for the " + std::to_string(bytes) + " bytes of " + name_);
}

GuardedMemory::~GuardedMemory() { munmap(begin_ - fence_bytes_, end_ - begin_ + 2 * fence_bytes_); }

void GuardedMemory::fill(unsigned char poison) {
  // Adding to a NaN or to a huge number changes no bits, so a stray += would go unnoticed. The gaps
  // therefore hold zeros in the second trial.
  gap_poison_ = static_cast<char>(poison == 0xff ? poison : 0);
  std::memset(begin_, gap_poison_, data_ - begin_);
  std::memset(data_, poison, bytes_);
  std::memset(data_ + bytes_, gap_poison_, end_ - data_ - bytes_);
}

void GuardedMemory::check_gaps(std::string_view kernel) const {
  for (const auto& [from, to] : {std::pair{data_ + bytes_, end_}, std::pair{begin_, data_}}) {
    if (from == to || (*from == gap_poison_ && std::equal(from + 1, to, from))) continue;
    report(kernel, "writes", std::find_if(from, to, [&](char c) { return c != gap_poison_; }));
  }
}

void GuardedMemory::claim_fault(std::string_view kernel, const void* address) const {
  const auto* byte = static_cast<const char*>(address);
  if (byte >= begin_ - fence_bytes_ && byte < end_ + fence_bytes_) {
    report(kernel, "reads or writes", byte);
  }
}

void GuardedMemory::report(std::string_view kernel, const char* verb, const char* address) const {
  const auto element_bytes = static_cast<ptrdiff_t>(element_bytes_);
  const ptrdiff_t offset = address - data_;
  const ptrdiff_t index = (offset < 0 ? offset - element_bytes + 1 : offset) / element_bytes;
  throw Failure(std::string(kernel) + " " + verb +
                (offset < 0 ? " before the start of " : " past the end of ") + name_ + ", at " +
                (element_bytes == 1 ? "byte " : "element ") + std::to_string(index) + " of " +
                std::to_string(bytes_ / element_bytes_));
}

}  // namespace jaxmps
