// Every function, method and constant of Apple's that jaxmps uses. `make check-apple` compares
// these tables with pyobjc's metadata and with metal-cpp.
#pragma once

#include "metal/objc.h"

namespace jaxmps::mtl {

using objc::Block;
using objc::Id;
using objc::Owned;
using UInt = unsigned long;  // NSUInteger, and each of the enums

struct Size {
  UInt width, height, depth;
};

struct SystemVersion {
  long major_version, minor_version, patch_version;
};

// clang-format off
#define JAXMPS_METAL_CONSTANTS(CONSTANT)                                            \
  CONSTANT(kUtf8, NSUTF8StringEncoding, 4)                                          \
  CONSTANT(kLanguage3_1, MTLLanguageVersion3_1, 196609)                             \
  CONSTANT(kLanguage3_2, MTLLanguageVersion3_2, 196610)                             \
  CONSTANT(kLanguage4_0, MTLLanguageVersion4_0, 262144)                             \
  CONSTANT(kLanguage4_1, MTLLanguageVersion4_1, 262145)                             \
  CONSTANT(kShared, MTLResourceStorageModeShared, 0)                                \
  CONSTANT(kUntracked, MTLResourceHazardTrackingModeUntracked, 256)                 \
  CONSTANT(kCompleted, MTLCommandBufferStatusCompleted, 4)

#define JAXMPS_METAL_FUNCTIONS(FUNCTION)                                            \
  FUNCTION(page_size, foundation, NSPageSize, UInt())                               \
  FUNCTION(copy_all_devices, metal, MTLCopyAllDevices, Id())                        \
  FUNCTION(create_default_device, metal, MTLCreateSystemDefaultDevice, Id())

#define JAXMPS_METAL_METHODS(METHOD)                                                \
  METHOD(alloc, NSObject, "alloc", Id())                                            \
  METHOD(init, NSObject, "init", Owned())                                           \
  METHOD(retain, NSObject, "retain", Owned())                                       \
  METHOD(string, NSString, "stringWithCString:encoding:", Id(const char*, UInt))    \
  METHOD(utf8, NSString, "UTF8String", const char*())                               \
  METHOD(count, NSArray, "count", UInt())                                           \
  METHOD(object_at, NSArray, "objectAtIndex:", Id(UInt))                            \
  METHOD(description, NSError, "localizedDescription", Id())                        \
  METHOD(process_info, NSProcessInfo, "processInfo", Id())                          \
  METHOD(is_at_least, NSProcessInfo, "isOperatingSystemAtLeastVersion:",            \
         bool(SystemVersion))                                                       \
  METHOD(set_fast_math, MTLCompileOptions, "setFastMathEnabled:", void(bool))       \
  METHOD(set_language, MTLCompileOptions, "setLanguageVersion:", void(UInt))        \
  METHOD(name, MTLDevice, "name", Id())                                             \
  METHOD(max_buffer_length, MTLDevice, "maxBufferLength", UInt())                   \
  METHOD(max_threadgroup_memory, MTLDevice, "maxThreadgroupMemoryLength", UInt())   \
  METHOD(new_queue, MTLDevice, "newCommandQueue", Owned())                          \
  METHOD(new_buffer, MTLDevice, "newBufferWithLength:options:", Owned(UInt, UInt))  \
  METHOD(wrap, MTLDevice, "newBufferWithBytesNoCopy:length:options:deallocator:",   \
         Owned(void*, UInt, UInt, Block))                                           \
  METHOD(new_library, MTLDevice, "newLibraryWithSource:options:error:",             \
         Owned(Id, Id, Id*))                                                        \
  METHOD(new_pipeline, MTLDevice, "newComputePipelineStateWithFunction:error:",     \
         Owned(Id, Id*))                                                            \
  METHOD(new_function, MTLLibrary, "newFunctionWithName:", Owned(Id))               \
  METHOD(max_threads, MTLComputePipelineState, "maxTotalThreadsPerThreadgroup",     \
         UInt())                                                                    \
  METHOD(static_memory, MTLComputePipelineState, "staticThreadgroupMemoryLength",   \
         UInt())                                                                    \
  METHOD(contents, MTLBuffer, "contents", void*())                                  \
  METHOD(command_buffer, MTLCommandQueue, "commandBuffer", Id())                    \
  METHOD(encoder, MTLCommandBuffer, "computeCommandEncoder", Id())                  \
  METHOD(commit, MTLCommandBuffer, "commit", void())                                \
  METHOD(wait, MTLCommandBuffer, "waitUntilCompleted", void())                      \
  METHOD(status, MTLCommandBuffer, "status", UInt())                                \
  METHOD(error, MTLCommandBuffer, "error", Id())                                    \
  METHOD(set_pipeline, MTLComputeCommandEncoder, "setComputePipelineState:",        \
         void(Id))                                                                  \
  METHOD(set_buffer, MTLComputeCommandEncoder, "setBuffer:offset:atIndex:",         \
         void(Id, UInt, UInt))                                                      \
  METHOD(set_bytes, MTLComputeCommandEncoder, "setBytes:length:atIndex:",           \
         void(const void*, UInt, UInt))                                             \
  METHOD(set_threadgroup_memory, MTLComputeCommandEncoder,                          \
         "setThreadgroupMemoryLength:atIndex:", void(UInt, UInt))                   \
  METHOD(dispatch_groups, MTLComputeCommandEncoder,                                 \
         "dispatchThreadgroups:threadsPerThreadgroup:", void(Size, Size))           \
  METHOD(dispatch_threads, MTLComputeCommandEncoder,                                \
         "dispatchThreads:threadsPerThreadgroup:", void(Size, Size))                \
  METHOD(end_encoding, MTLCommandEncoder, "endEncoding", void())
// clang-format on

#define JAXMPS_CONSTANT(name, apple_name, value) constexpr UInt name = value;
JAXMPS_METAL_CONSTANTS(JAXMPS_CONSTANT)
#undef JAXMPS_CONSTANT

struct Api {
  // For tests, the library named by `substitute` replaces all of Apple's.
  explicit Api(const std::string& substitute)
      : runtime(substitute.empty() ? "/usr/lib/libobjc.A.dylib" : substitute),
        foundation(substitute.empty() ? framework("Foundation") : substitute),
        core_graphics(substitute.empty() ? framework("CoreGraphics") : substitute),
        metal(substitute.empty() ? framework("Metal") : substitute) {}
  Api(const Api&) = delete;

  static std::string framework(const std::string& name) {
    return "/System/Library/Frameworks/" + name + ".framework/" + name;
  }

  // An NSString that lives until the pool drains.
  Id to_string(const std::string& text) const {
    const Id made = string(runtime.find_class("NSString"), text.c_str(), kUtf8);
    if (!made) throw Failure("a kernel's text is not valid UTF-8");
    return made;
  }

  std::string from_string(Id text) const {
    const char* characters = text ? utf8(text) : nullptr;
    return characters ? characters : "";
  }

  std::string reason(Id failure) const {
    return failure ? from_string(description(failure)) : "Metal gave no reason";
  }

  const objc::Runtime runtime;
  const SharedLibrary foundation;
  const SharedLibrary core_graphics;  // without it there is no default device
  const SharedLibrary metal;

#define JAXMPS_FUNCTION(name, library, symbol, ...) \
  const std::add_pointer_t<__VA_ARGS__> name = library.function<__VA_ARGS__>(#symbol);
  JAXMPS_METAL_FUNCTIONS(JAXMPS_FUNCTION)
#undef JAXMPS_FUNCTION

#define JAXMPS_METHOD(name, receiver, selector, ...) \
  const objc::Method<__VA_ARGS__> name{runtime, selector};
  JAXMPS_METAL_METHODS(JAXMPS_METHOD)
#undef JAXMPS_METHOD
};

}  // namespace jaxmps::mtl
