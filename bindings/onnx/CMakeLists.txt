find_path(onnxruntime_headers onnxruntime_c_api.h PATHS "${DLOPS_ONNXRUNTIME}"
          PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session
          NO_DEFAULT_PATH NO_CACHE)
if(NOT onnxruntime_headers)
  message(FATAL_ERROR "DLOPS_ONNXRUNTIME=${DLOPS_ONNXRUNTIME} holds no onnxruntime_c_api.h. "
                      "Name ONNX Runtime's folder, or leave it empty to build without its ops.")
endif()

add_library(dlops_onnx MODULE library.cpp ops.cpp runtime.cpp)
target_include_directories(dlops_onnx SYSTEM PRIVATE "${onnxruntime_headers}")
target_link_libraries(dlops_onnx PRIVATE dlops)
target_link_options(dlops_onnx PRIVATE "LINKER:--no-undefined")
set_target_properties(dlops_onnx PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
if(DLOPS_IN_PLACE)
  set_target_properties(dlops_onnx PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/dlops/lib")
endif()
