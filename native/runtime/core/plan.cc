#include "core/plan.h"

#include <algorithm>
#include <charconv>

namespace jaxmps {
namespace {

constexpr std::string_view kVersion = "1";

class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  std::string_view word() {
    if (rest_.empty()) throw Failure("malformed plan: it ends early");
    const size_t end = std::min(rest_.find(' '), rest_.size());
    const std::string_view word = rest_.substr(0, end);
    rest_.remove_prefix(std::min(end + 1, rest_.size()));
    return word;
  }

  bool done() const { return rest_.empty(); }

 private:
  std::string_view rest_;
};

[[noreturn]] void unexpected(std::string_view word) {
  throw Failure("malformed plan: unexpected '" + std::string(word) + "'");
}

template <typename T>
T to_number(std::string_view word) {
  T value{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || end != word.data() + word.size()) unexpected(word);
  return value;
}

void read_params(std::string_view hex, Launch& launch) {
  if (hex.size() % 2 != 0) unexpected(hex);
  const auto digit = [&](char c) {
    if (c >= '0' && c <= '9') return c - '0';
    if (c >= 'a' && c <= 'f') return c - 'a' + 10;
    unexpected(hex);
  };
  launch.params_bytes = hex.size() / 2;
  launch.params.resize(launch.params_bytes / 8 + 1);
  auto* bytes = reinterpret_cast<unsigned char*>(launch.params.data());
  for (size_t i = 0; i < launch.params_bytes; ++i) {
    bytes[i] = static_cast<unsigned char>(digit(hex[2 * i]) * 16 + digit(hex[2 * i + 1]));
  }
}

int to_slot(std::string_view word, size_t buffers) {
  if (word == "-") return kUnusedSlot;
  if (word == "p") return kParamsSlot;
  const auto index = to_number<uint16_t>(word);
  if (index >= buffers) unexpected(word);
  return index;
}

Launch read_launch(Reader& reader, size_t buffers) {
  Launch launch;
  launch.source = reader.word();
  launch.kernel = reader.word();
  launch.variant = reader.word();
  launch.options = reader.word();
  launch.threadgroups = to_number<uint32_t>(reader.word());
  launch.threads = to_number<uint32_t>(reader.word());
  launch.threadgroup_bytes = to_number<uint32_t>(reader.word());
  launch.cost = to_number<uint64_t>(reader.word());
  read_params(reader.word(), launch);
  const auto slots = to_number<uint32_t>(reader.word());
  if (launch.threadgroups == 0 || launch.threads == 0 || slots > kMaxSlots)
    unexpected(launch.kernel);
  for (uint32_t i = 0; i < slots; ++i) launch.slots.push_back(to_slot(reader.word(), buffers));
  return launch;
}

// If `word` starts an optional record of the previous launch, reads it and returns true.
bool read_launch_addition(std::string_view word, Reader& reader, Launch& launch) {
  if (word == "grid") {
    ThreadGrid& grid = launch.grid.emplace();
    for (auto* size : {&grid.threads, &grid.threadgroup}) {
      for (uint32_t& extent : *size) extent = to_number<uint32_t>(reader.word());
      if (std::count(size->begin(), size->end(), 0u) != 0) unexpected(word);
    }
  } else if (word == "definition") {
    launch.definition = reader.word();
  } else if (word == "fast_math") {
    launch.fast_math = true;
  } else if (word == "order_dependent") {
    launch.order_dependent = true;
  } else {
    return false;
  }
  return true;
}

// If `word` starts an optional record of the previous buffer, reads it and returns true.
bool read_buffer_addition(std::string_view word, Reader& reader, std::vector<BufferSpec>& buffers) {
  if (buffers.empty()) return false;
  BufferSpec& buffer = buffers.back();
  if (word == "shared" && buffer.role == Role::kInput) {
    buffer.shared = true;
  } else if (word == "aliases" && buffer.role != Role::kInput) {
    const size_t index = to_number<uint16_t>(reader.word());
    if (index >= buffers.size()) unexpected(word);
    const BufferSpec& input = buffers[index];
    if (input.role != Role::kInput || input.shared || input.dtype != buffer.dtype ||
        input.elements != buffer.elements) {
      unexpected(word);
    }
    buffer.aliases = index;
  } else {
    return false;
  }
  return true;
}

Role to_role(std::string_view word) {
  if (word == "input") return Role::kInput;
  if (word == "output") return Role::kOutput;
  if (word == "scratch") return Role::kScratch;
  unexpected(word);
}

}  // namespace

std::string Launch::key() const {
  return std::string(source).append(" ").append(kernel).append(" ").append(variant);
}

Plan parse_plan(std::string_view text) {
  Reader reader(text);
  if (reader.word() != "plan") throw Failure("the 'plan' attribute does not hold a plan");
  if (const std::string_view version = reader.word(); version != kVersion) {
    throw Failure("unknown plan version " + std::string(version) + "; this build runs version " +
                  std::string(kVersion));
  }
  Plan plan;
  while (!reader.done()) {
    const std::string_view word = reader.word();
    if (word == "launch") {
      plan.launches.push_back(read_launch(reader, plan.buffers.size()));
    } else if (word == "text") {
      const std::string_view source = reader.word(), text = reader.word();
      for (Launch& launch : plan.launches) {
        if (launch.source == source) launch.text = text;
      }
    } else if (!read_buffer_addition(word, reader, plan.buffers) &&
               (plan.launches.empty() ||
                !read_launch_addition(word, reader, plan.launches.back()))) {
      plan.buffers.push_back(
          {to_role(word), reader.word(), reader.word(), to_number<uint64_t>(reader.word())});
    }
  }
  return plan;
}

}  // namespace jaxmps
