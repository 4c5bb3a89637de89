// A plan is the list of launches that one custom call runs. jaxmps/_runtime/encoding.py writes it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace jaxmps {

// Any error that stops a call. The handlers turn it into an FFI error.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class Role { kInput, kOutput, kScratch };

// The size is that of one item of the leading batch axes, because XLA may give each device only
// some of the items.
struct BufferSpec {
  Role role;
  std::string_view name;
  std::string_view dtype;
  uint64_t elements;
  bool shared = false;  // an input with one copy for all items
  // For a result: the input whose memory XLA may reuse for it.
  std::optional<size_t> aliases = std::nullopt;
};

constexpr int kUnusedSlot = -1;
constexpr int kParamsSlot = -2;
constexpr size_t kMaxSlots = 31;

// A grid counted in threads, whose last threadgroups may be partial. Metal dispatches it directly.
// Other backends launch `threadgroups` x `threads`, and the entry point works out each thread's
// position.
struct ThreadGrid {
  std::array<uint32_t, 3> threads;
  std::array<uint32_t, 3> threadgroup;
};

struct Launch {
  std::string_view source;   // a .metal file's name and the hash of its text
  std::string_view kernel;   // a kernel in that file
  std::string_view variant;  // macro definitions, as "A=1;B=2"
  std::string_view options;  // a copy of the options as text, for backends that compile them in
  uint32_t threadgroups;     // threadgroups per item; the grid's y axis counts items
  uint32_t threads;          // per threadgroup
  uint32_t threadgroup_bytes;
  uint64_t cost;                 // roughly the elements touched per item
  std::vector<uint64_t> params;  // in words, so that the struct is aligned
  size_t params_bytes;
  std::vector<int> slots;  // for each [[buffer(n)]], an index into the buffers or a k...Slot
  // The encoded source text. Only an exported plan has it, so that releases with other kernels can
  // run it.
  std::string_view text;

  // The remaining fields are only for users' kernels.
  std::optional<ThreadGrid> grid;  // a call with such a launch has a single item
  std::string_view definition;     // encoded; Python rebuilds the source from it in any process
  bool fast_math = false;
  bool order_dependent = false;  // results depend on thread order by design, through atomics

  // Identifies the source, kernel and variant, but not the options.
  std::string key() const;
  // The launch bound for CUDA. A needlessly high bound would leave each thread fewer registers.
  uint32_t threads_bound() const { return threads <= 256 ? 256 : 1024; }
};

// A plan's string views point into the text that it was parsed from.
struct Plan {
  std::vector<BufferSpec> buffers;
  std::vector<Launch> launches;
};

Plan parse_plan(std::string_view text);

}  // namespace jaxmps
