// NVIDIA's run-time compiler. It needs no GPU.
#pragma once

#include <string>
#include <vector>

namespace jaxmps {

// The libraries to try, in order, when NVRTC is first needed.
void set_nvrtc_candidates(std::vector<std::string> paths);

// Compute capabilities that it compiles for, such as 90. Throws if no candidate loads.
std::vector<int> nvrtc_architectures();

// Machine code rather than PTX, which a driver older than NVRTC would refuse.
std::string compile_cubin(const std::string& text, int architecture, bool fast_math = false);

}  // namespace jaxmps
