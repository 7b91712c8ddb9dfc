# Cross-builds for 64-bit Windows with clang from `ziglang`, which carries the headers and runtimes.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)

if(NOT DLOPS_ZIG)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import ziglang; print(*ziglang.__path__, end='/zig')"
                  OUTPUT_VARIABLE zig COMMAND_ERROR_IS_FATAL ANY)
  set(DLOPS_ZIG "${zig}" CACHE FILEPATH "The zig program")
endif()
set(DLOPS_WINDOWS_PYTHON "" CACHE PATH "A Windows Python's folder, for its headers and python3.lib")
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES DLOPS_ZIG)

set(CMAKE_C_COMPILER "${DLOPS_ZIG}" cc -target x86_64-windows-gnu)
set(CMAKE_CXX_COMPILER "${DLOPS_ZIG}" c++ -target x86_64-windows-gnu)
set(CMAKE_ASM_COMPILER ${CMAKE_C_COMPILER})
# zig takes minutes to compile its runtimes for each new choice of these, so CMake's probes of the
# compilers get those of the real build.
set(CMAKE_C_FLAGS_INIT "-O2 -g0 -s")
set(CMAKE_CXX_FLAGS_INIT "${CMAKE_C_FLAGS_INIT}")
set(CMAKE_TRY_COMPILE_CONFIGURATION Release)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
