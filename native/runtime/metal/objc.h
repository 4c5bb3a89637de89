// Objective-C from plain C++, so that no Apple SDK is needed to build and Linux can run the code.
#pragma once

#include <memory>
#include <type_traits>

#include "core/shared_library.h"

namespace jaxmps::objc {

// An object that we do not own. It lives until the autorelease pool drains.
using Id = struct Object*;

// An object that we own: the result of a method whose name starts with new, copy or init.
using Owned = std::unique_ptr<Object, void (*)(Id)>;

using Selector = struct OpaqueSelector*;
using Block = struct OpaqueBlock*;

struct Runtime : SharedLibrary {
  using SharedLibrary::SharedLibrary;

  void (*const send)() = function<void()>("objc_msgSend");
  Selector (*const selector)(const char*) = function<Selector(const char*)>("sel_registerName");
  Id (*const get_class)(const char*) = function<Id(const char*)>("objc_getClass");
  void (*const release)(Id) = function<void(Id)>("objc_release");
  void* (*const push_pool)() = function<void*()>("objc_autoreleasePoolPush");
  void (*const pop_pool)(void*) = function<void(void*)>("objc_autoreleasePoolPop");

  Owned own(Id object) const { return Owned(object, release); }

  Id find_class(const char* name) const {
    const Id found = get_class(name);
    if (!found) throw Failure(std::string("this system has no class ") + name);
    return found;
  }
};

// XLA's threads have no autorelease pool of their own.
class AutoreleasePool {
 public:
  explicit AutoreleasePool(const Runtime& runtime)
      : runtime_(runtime), token_(runtime.push_pool()) {}
  ~AutoreleasePool() { runtime_.pop_pool(token_); }
  AutoreleasePool(const AutoreleasePool&) = delete;
  AutoreleasePool& operator=(const AutoreleasePool&) = delete;

 private:
  const Runtime& runtime_;
  void* token_;
};

template <typename Signature>
class Method;

template <typename Result, typename... Parameters>
class Method<Result(Parameters...)> {
 public:
  Method(const Runtime& runtime, const char* name)
      : runtime_(runtime), selector_(runtime.selector(name)) {}

  Result operator()(Id receiver, Parameters... arguments) const {
    if constexpr (std::is_same_v<Result, Owned>) {
      return runtime_.own(send<Id>(receiver, arguments...));
    } else {
      return send<Result>(receiver, arguments...);
    }
  }

 private:
  // objc_msgSend jumps to the method, so it must be called with the method's exact type.
  template <typename Returned>
  Returned send(Id receiver, Parameters... arguments) const {
    const auto typed = reinterpret_cast<Returned (*)(Id, Selector, Parameters...)>(runtime_.send);
    return typed(receiver, selector_, arguments...);
  }

  const Runtime& runtime_;
  Selector selector_;
};

}  // namespace jaxmps::objc
