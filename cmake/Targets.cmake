# Gives a target the project's warnings, and the root for includes of internal headers.
function(tdserve_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  # Prebuilt abseil links only with NDEBUG, whatever the build type.
  target_compile_definitions(${target} PRIVATE NDEBUG TDSERVE_VERSION="${PROJECT_VERSION}")
  # Options are passed as designated initialisers that leave fields out on purpose, and gcc takes
  # the inactive alternatives of a std::variant for uninitialised.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>
                         $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety>)
  set_target_properties(${target} PROPERTIES
    COMPILE_WARNING_AS_ERROR ${TDSERVE_WARNINGS_AS_ERRORS})
endfunction()

# The headers that cost the most to parse, for precompiling.
set(TDSERVE_CORE_HEADERS
  <algorithm> <functional> <ranges> <ATen/core/Tensor.h> <absl/container/flat_hash_map.h>
  <absl/status/statusor.h> <absl/strings/cord.h> <absl/strings/str_format.h>
  <absl/strings/str_join.h> <absl/synchronization/mutex.h>)
set(TDSERVE_RPC_HEADERS
  ${TDSERVE_CORE_HEADERS} <grpcpp/grpcpp.h> <google/protobuf/message.h>
  <google/protobuf/generated_message_bases.h> <google/protobuf/extension_set.h>)
