cmake_minimum_required(VERSION 3.26)
project(dlops VERSION 0.2.0 LANGUAGES C CXX ASM)

set(DLOPS_TARGETS "all" CACHE STRING "GPU targets, families or vendors to embed; all, native or none")
set(DLOPS_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")
option(DLOPS_PYTHON "Build the Python module" ON)
option(DLOPS_IN_PLACE "Write the libraries into the checkout's dlops/ package" OFF)
option(DLOPS_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${DLOPS_WERROR}>:-Werror>)
if(DLOPS_SANITIZE)
  # -O1 takes over twice as long to compile.
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1 -D_GLIBCXX_ASSERTIONS")
  add_compile_options(-fsanitize=${DLOPS_SANITIZE} -fno-sanitize-recover=all)
  # A shared libubsan would displace the handlers of the tests' host model.
  add_link_options(-fsanitize=${DLOPS_SANITIZE} $<$<CXX_COMPILER_ID:GNU>:-static-libubsan>)
endif()

find_package(Threads REQUIRED)
if(DLOPS_PYTHON AND NOT WIN32)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
endif()

# Finds a folder inside an installed Python package, without importing the package.
function(dlops_package_folder variable package folder distribution)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT root OR NOT EXISTS "${root}/${folder}")
    message(FATAL_ERROR "The build needs headers from ${distribution}: pip install ${distribution}")
  endif()
  set(${variable} "${root}/${folder}" PARENT_SCOPE)
endfunction()

dlops_package_folder(DLPACK_INCLUDE_DIR tvm_ffi 3rdparty/dlpack/include apache-tvm-ffi)
dlops_package_folder(JSON_INCLUDE_DIR nlohmann_json include nlohmann-json)

# The script has its own cache, and rewrites its outputs only if they change.
set(DLOPS_KERNEL_DIR "${CMAKE_CURRENT_BINARY_DIR}/kernels")
set(kernel_outputs "${DLOPS_KERNEL_DIR}/images.bin" "${DLOPS_KERNEL_DIR}/manifest.txt"
                   "${DLOPS_KERNEL_DIR}/digest.h")
file(GLOB_RECURSE kernel_inputs CONFIGURE_DEPENDS src_hip/*.h dlops/kernelsets/*.py dlops/codegen/*.py)
add_custom_command(
  OUTPUT ${kernel_outputs}
  COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/build_kernels.py"
          --targets "${DLOPS_TARGETS}" --output "${DLOPS_KERNEL_DIR}"
  DEPENDS ${kernel_inputs}
  COMMENT "Compiling GPU kernels for: ${DLOPS_TARGETS}"
  VERBATIM)
configure_file(cmake/embed_kernels.S.in embed_kernels.S)
set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/embed_kernels.S"
                            PROPERTIES OBJECT_DEPENDS "${kernel_outputs}")

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS bindings/api/*.cpp engine/*.cpp)
list(FILTER library_sources EXCLUDE REGEX "/platform/[^/]*$")
string(TOLOWER "engine/platform/${CMAKE_SYSTEM_NAME}.cpp" platform_source)
add_library(dlops SHARED ${platform_source} ${library_sources} "${CMAKE_CURRENT_BINARY_DIR}/embed_kernels.S")
target_include_directories(dlops PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/bindings/include>"
                                 PRIVATE bindings engine src_hip)
target_include_directories(dlops SYSTEM PUBLIC "$<BUILD_INTERFACE:${DLPACK_INCLUDE_DIR}>")
set_source_files_properties(engine/programs/file.cpp PROPERTIES COMPILE_OPTIONS "-isystem;${JSON_INCLUDE_DIR}")
target_compile_definitions(dlops PRIVATE DLOPS_VERSION="${PROJECT_VERSION}")
target_link_libraries(dlops PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(WIN32)
  set_target_properties(dlops PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
else()
  # nodelete, because the CPU back end's threads outlive a dlclose.
  target_link_options(dlops PRIVATE "LINKER:--no-undefined" "LINKER:-z,nodelete"
                      "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
endif()
# The strict build for Linux goes without, so that it notices a missing #include.
if(NOT DLOPS_WERROR OR WIN32)
  target_precompile_headers(
    dlops PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${PROJECT_SOURCE_DIR}/cmake/precompiled.h>")
endif()
add_library(dlops::dlops ALIAS dlops)
if(DLOPS_IN_PLACE)
  set_target_properties(dlops PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/dlops/lib")
endif()

add_subdirectory(src_cpu)
if(DLOPS_PYTHON)
  add_subdirectory(bindings/python)
endif()
if(NOT DLOPS_SANITIZE)
  add_subdirectory(bindings/onnx)
endif()
if(NOT WIN32)
  include(cmake/soname.cmake)
endif()
include(cmake/install.cmake)
