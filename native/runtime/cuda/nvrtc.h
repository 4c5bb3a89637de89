// NVIDIA's run-time compiler. It needs no GPU.
#pragma once

#include <string>
#include <vector>

namespace jaxmps {

// Sets the libraries to try, in order, when NVRTC is first needed.
void set_nvrtc_candidates(std::vector<std::string> paths);

// Returns the compute capabilities that NVRTC supports, such as 90. Throws if no candidate loads.
std::vector<int> nvrtc_architectures();

// Compiles to machine code instead of PTX, because a driver older than NVRTC would refuse its PTX.
std::string compile_cubin(const std::string& text, int architecture, bool fast_math = false);

}  // namespace jaxmps
