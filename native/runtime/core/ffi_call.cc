#include "core/ffi_call.h"

#include <optional>

namespace jaxmps {
namespace {

std::string_view dtype_name(ffi::DataType type) {
  switch (type) {
    case ffi::DataType::PRED: return "bool";
    case ffi::DataType::S8: return "int8";
    case ffi::DataType::S16: return "int16";
    case ffi::DataType::S32: return "int32";
    case ffi::DataType::S64: return "int64";
    case ffi::DataType::U8: return "uint8";
    case ffi::DataType::U16: return "uint16";
    case ffi::DataType::U32: return "uint32";
    case ffi::DataType::U64: return "uint64";
    case ffi::DataType::F16: return "float16";
    case ffi::DataType::BF16: return "bfloat16";
    case ffi::DataType::F32: return "float32";
    case ffi::DataType::F64: return "float64";
    case ffi::DataType::C64: return "complex64";
    default: return "an unsupported type";
  }
}

ffi::AnyBuffer buffer_at(size_t index, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  if (index < operands.size()) {
    if (auto operand = operands.get<ffi::AnyBuffer>(index); operand.has_value()) return *operand;
  } else if (auto result = results.get<ffi::AnyBuffer>(index - operands.size());
             result.has_value()) {
    return **result;
  }
  throw Failure("argument " + std::to_string(index) + " is not a buffer");
}

[[noreturn]] void mismatch(const BufferSpec& spec, const std::string& found) {
  throw Failure("buffer '" + std::string(spec.name) + "' does not match its plan: expected " +
                std::to_string(spec.elements) + " " + std::string(spec.dtype) +
                " elements per item, got " + found);
}

}  // namespace

Call bind_call(std::string_view plan, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  Call call{parse_plan(plan), {}, 0};
  const std::vector<BufferSpec>& specs = call.plan.buffers;
  if (specs.size() != operands.size() + results.size()) {
    throw Failure("the call does not match its plan: expected " + std::to_string(specs.size()) +
                  " buffers, got " + std::to_string(operands.size() + results.size()));
  }
  std::optional<uint64_t> items;
  for (size_t i = 0; i < specs.size(); ++i) {
    const BufferSpec& spec = specs[i];
    const ffi::AnyBuffer buffer = buffer_at(i, operands, results);
    const uint64_t elements = buffer.element_count();
    if ((spec.role == Role::kInput) != (i < operands.size())) {
      mismatch(spec, i < operands.size() ? "an operand for a result" : "a result for an operand");
    }
    if (const auto dtype = dtype_name(buffer.element_type()); dtype != spec.dtype) {
      mismatch(spec, std::string(dtype));
    }
    if (!items && spec.elements != 0 && !spec.shared) items = elements / spec.elements;
    // A shared buffer may hold extra copies, which were made for other devices.
    const uint64_t copies = spec.elements == 0 ? 0 : elements / spec.elements;
    const bool is_enough = spec.elements == 0 || (spec.shared ? copies != 0 : copies == *items);
    if (copies * spec.elements != elements || !is_enough) {
      mismatch(spec,
               std::to_string(elements) +
                   (spec.shared ? "" : " for " + std::to_string(items.value_or(0)) + " items"));
    }
    const auto element_bytes = static_cast<uint32_t>(ffi::ByteWidth(buffer.element_type()));
    const uint64_t item_bytes = spec.elements * element_bytes;
    call.buffers.push_back({static_cast<char*>(buffer.untyped_data()),
                            spec.shared ? item_bytes : copies * item_bytes,
                            spec.shared ? 0 : item_bytes, element_bytes});
  }
  call.items = items.value_or(0);
  if (call.items > UINT32_MAX) throw Failure("more than 2^32 - 1 items in one call");
  for (const Launch& launch : call.plan.launches) {
    if (launch.grid && call.items != 1) throw Failure("a grid of threads runs on a single item");
  }
  return call;
}

}  // namespace jaxmps
