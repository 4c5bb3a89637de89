// Prints the tables of metal_api.h, with the compiler's own view of each signature as Objective-C
// type codes. A + marks a result that the host code will release.
#include <iostream>

#include "metal/metal_api.h"

using namespace jaxmps::mtl;

template <typename T>
constexpr const char* kCode = "unknown";
#define CODE(type, code) \
  template <>            \
  constexpr const char* kCode<type> = code
CODE(void, "v");
CODE(bool, "B");
CODE(int, "i");
CODE(long, "q");
CODE(unsigned long, "Q");
CODE(Id, "@");
CODE(Owned, "@+");
CODE(Id*, "^@");
CODE(Block, "@?");
CODE(void*, "^v");
CODE(const void*, "^v");
CODE(const char*, "*");
CODE(Size, "{MTLSize=QQQ}");
CODE(SystemVersion, "{NSOperatingSystemVersion=qqq}");
static_assert(sizeof(SystemVersion) == 24);
static_assert(sizeof(Size) == 24 && std::is_same_v<decltype(Size::depth), unsigned long>);

template <typename Result, typename... Parameters>
void print(const char* receiver, const char* name, Result (*)(Parameters...)) {
  std::cout << receiver << ' ' << name << ' ' << kCode<Result>;
  ((std::cout << ' ' << kCode<Parameters>), ...);
  std::cout << '\n';
}

int main() {
#define CONSTANT(name, apple_name, value) std::cout << "constant " #apple_name " " << name << '\n';
#define FUNCTION(name, library, symbol, ...) \
  print("function", #symbol, std::add_pointer_t<__VA_ARGS__>());
#define METHOD(name, receiver, selector, ...) \
  print(#receiver, selector, std::add_pointer_t<__VA_ARGS__>());
  JAXMPS_METAL_CONSTANTS(CONSTANT)
  JAXMPS_METAL_FUNCTIONS(FUNCTION)
  JAXMPS_METAL_METHODS(METHOD)
}
