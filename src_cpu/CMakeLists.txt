file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER cpu_sources EXCLUDE REGEX "/simd/[^/]*$")
target_sources(dlops PRIVATE ${cpu_sources})
target_include_directories(dlops PRIVATE "${PROJECT_SOURCE_DIR}")

if(NOT DLOPS_SANITIZE)
  set(optimization -O2)
  # On small images, the norms' loops over channels count, and GCC vectorises them only at -O3.
  file(GLOB norm_sources norm/*.cpp)
  set_source_files_properties(${norm_sources} TARGET_DIRECTORY dlops
                              PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno")
  if(CMAKE_CXX_COMPILER_ID MATCHES Clang)  # it refuses a header that was precompiled without these
    set_source_files_properties(${norm_sources} TARGET_DIRECTORY dlops
                                PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
  endif()
endif()

# Compiles the inner loops for one instruction set. Without contraction, a value is rounded in the
# same way wherever it lies in a tile.
function(dlops_cpu_isa name table)
  add_library(dlops_${name} OBJECT simd/kernels.cpp)
  target_include_directories(dlops_${name} PRIVATE "${PROJECT_SOURCE_DIR}" ../src_hip)
  target_compile_definitions(dlops_${name} PRIVATE DLOPS_ISA="${name}" DLOPS_ISA_TABLE=${table})
  target_compile_options(dlops_${name} PRIVATE ${optimization} -ffp-contract=off ${ARGN})
  target_sources(dlops PRIVATE $<TARGET_OBJECTS:dlops_${name}>)
endfunction()

dlops_cpu_isa(portable kPortableKernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # zig, which builds for Windows, would take -mtune for leave to use all of that processor.
  set(tuned "$<NOT:$<PLATFORM_ID:Windows>>")
  dlops_cpu_isa(avx2 kAvx2Kernels -mavx2 -mfma -mf16c "$<${tuned}:-mtune=haswell>")
  dlops_cpu_isa(avx512 kAvx512Kernels -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c
                "$<${tuned}:-mtune=icelake-server>")
endif()
