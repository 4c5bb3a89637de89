// The symbols that the host code loads from Apple's libraries. Each one calls into runtime.py.
#include <stdint.h>

typedef uintptr_t Word;

Word (*jaxmps_mock)(const char* symbol, const Word* arguments);

#define FORWARD(symbol) \
  Word symbol(Word argument) { return jaxmps_mock(#symbol, &argument); }

FORWARD(sel_registerName)
FORWARD(objc_getClass)
FORWARD(objc_release)
FORWARD(objc_autoreleasePoolPush)
FORWARD(objc_autoreleasePoolPop)
FORWARD(NSPageSize)
FORWARD(MTLCopyAllDevices)
FORWARD(MTLCreateSystemDefaultDevice)

// Every possible argument: six registers, followed by the address of those on the stack.
Word objc_msgSend(Word self, Word selector, Word a, Word b, Word c, Word d) {
  const Word* stack = (const Word*)__builtin_frame_address(0) + 2;
  const Word arguments[] = {self, selector, a, b, c, d, (Word)stack};
  return jaxmps_mock("objc_msgSend", arguments);
}
