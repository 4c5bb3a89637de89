cmake_minimum_required(VERSION 3.24)
project(jaxmps LANGUAGES CXX)

option(JAXMPS_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(warnings -Wall -Wextra)

if(JAXMPS_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The build needs only jaxlib's headers, so it finds jaxlib without importing it.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.metadata as m; d = m.distribution('jaxlib'); print(d.locate_file('jaxlib/include'), d.version, sep=';')"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(GET jaxlib 0 jaxlib_include)
list(GET jaxlib 1 jaxlib_version)

file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS native/runtime/*.cc)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${runtime_sources})
target_include_directories(_native PRIVATE native/compat native/runtime)
target_include_directories(_native SYSTEM PRIVATE "${jaxlib_include}")
target_compile_definitions(_native PRIVATE JAXMPS_JAXLIB_VERSION="${jaxlib_version}")
target_compile_options(_native PRIVATE ${warnings})
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION jaxmps)

# Every .metal file is translated to C++ at configure time, and again whenever an input changes.
file(GLOB_RECURSE generator_inputs CONFIGURE_DEPENDS native/* jaxmps/_msl/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${generator_inputs})
foreach(variants cpu gpu)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -B -m _msl.generate ${variants}
            "${PROJECT_SOURCE_DIR}/native/kernels" "${PROJECT_BINARY_DIR}/${variants}"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/jaxmps"
    OUTPUT_VARIABLE ${variants}_sources OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endforeach()

# float64 is mostly for checking gradients. These flags still vectorise it, and compile twice as fast.
set(double_sources ${cpu_sources})
list(FILTER double_sources INCLUDE REGEX "kernels_double_[^/]*$")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(${double_sources} PROPERTIES COMPILE_OPTIONS
                              "-O2;-ftree-vectorize;-fvect-cost-model=dynamic;--param=vect-epilogues-nomask=0")
endif()

# A hash of the build's inputs, so that importing jaxmps from a checkout can detect a stale build.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -B -m _msl.fingerprint "${PROJECT_SOURCE_DIR}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/jaxmps"
  OUTPUT_FILE "${PROJECT_BINARY_DIR}/fingerprint" COMMAND_ERROR_IS_FATAL ANY)
install(FILES "${PROJECT_BINARY_DIR}/fingerprint" DESTINATION jaxmps)

# One library per instruction set, so that no wider instruction can leak into shared code.
function(add_kernel_library name variants)
  add_library(${name} MODULE ${${variants}_sources})
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".so")
  target_include_directories(${name} PRIVATE native/compat)
  # None of these flags changes a result. Contraction is off so that only fma() fuses.
  target_compile_options(${name} PRIVATE ${warnings} -ffp-contract=off -fno-math-errno
                         -fno-trapping-math -fno-strict-aliasing ${ARGN})
  # Elements beyond a span's count are deliberately left unset, and GCC cannot prove that they are
  # unused. A real use of one would show in the simulator's results.
  target_compile_options(${name} PRIVATE
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -fno-tree-loop-distribute-patterns>)
  # Each file uses only part of the shared headers, and & on bools is there to avoid a branch.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-unused-function
    -Wno-bitwise-conditional-parentheses -Wno-pass-failed>)
  install(TARGETS ${name} LIBRARY DESTINATION jaxmps/host-kernels)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  add_kernel_library(baseline cpu)
  # Unless loops are aligned, an edit elsewhere in a kernel can move their time by 5%.
  add_kernel_library(avx2 cpu -mavx2 -mfma -mf16c -falign-loops=32)
  add_kernel_library(avx512 cpu -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c
                     -mprefer-vector-width=512 -falign-loops=32)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" OR CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  add_kernel_library(neon cpu)
else()
  add_kernel_library(baseline cpu)
endif()
# This comes last, so that its short compilations fill the cores while the long ones finish.
add_kernel_library(simulator gpu -O1)

# GPUs compile the same text at run time.
install(DIRECTORY native/kernels native/compat DESTINATION jaxmps)
