find_package(GTest CONFIG REQUIRED)

# Shared, so that LD_PRELOAD can put it into an unchanged tdserve.
add_library(tdserve_sim SHARED
  sim/backend.cc sim/caching_allocator.cc sim/kernels.cc sim/machine.cc)
tdserve_configure(tdserve_sim)
target_link_libraries(tdserve_sim PUBLIC tdserve::torch)
set_target_properties(tdserve_sim PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_library(tdserve_power_cuts SHARED support/power_cuts.cc)
tdserve_configure(tdserve_power_cuts)
# Only for its headers, which the asan preset has every file include.
target_link_libraries(tdserve_power_cuts PRIVATE absl::config)
set_target_properties(tdserve_power_cuts PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_library(tdserve_testing
  support/cutting_proxy.cc support/random_tree.cc support/subject.cc support/testing.cc)
tdserve_configure(tdserve_testing)
target_compile_definitions(tdserve_testing PUBLIC TDSERVE_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
# Optimising test bodies would double the time that they take to build.
target_compile_options(tdserve_testing PUBLIC -O0)
target_link_libraries(tdserve_testing PUBLIC
  tdserve::client tdserve::server tdserve_proto tdserve_sim GTest::gmock nlohmann_json::nlohmann_json)
target_precompile_headers(tdserve_testing PRIVATE ${TDSERVE_RPC_HEADERS} <gmock/gmock.h>)

add_executable(tdserve_tests
  main.cc
  client/async_test.cc
  client/client_test.cc
  client/pipeline_test.cc
  client/queue_test.cc
  client/replay_test.cc
  client/rows_test.cc
  client/views_test.cc
  client/stress_test.cc
  conformance/cases.cc
  conformance/conformance_test.cc
  core/base/base_test.cc
  core/device/gather_test.cc
  core/model/entries_test.cc
  core/ops/group_by_test.cc
  core/ops/operations_test.cc
  core/ops/padding_test.cc
  core/ops/property_test.cc
  core/ops/reshape_test.cc
  core/queue/model_test.cc
  core/replay/replay_test.cc
  core/table/reconcile_test.cc
  core/table/table_test.cc
  core/model/tensor_dict_test.cc
  proto/files/safetensors_test.cc
  proto/codec/value_stream_test.cc
  server/durability/checkpoint_test.cc
  server/durability/held_appends_test.cc
  server/durability/kept_replies_test.cc
  server/durability/write_log_test.cc
  server/device_faults_test.cc
  server/device_traffic_test.cc
  server/queue_traffic_test.cc
  server/rpc/limits_test.cc
  server/rpc/queueing_test.cc
  server/rpc/service_test.cc
  server/store/store_test.cc
  sim/sim_device_test.cc)
tdserve_configure(tdserve_tests)
target_link_libraries(tdserve_tests PRIVATE tdserve_testing)
target_precompile_headers(tdserve_tests PRIVATE ${TDSERVE_RPC_HEADERS} <gmock/gmock.h>)

add_executable(tdserve_interop client/interop.cc)
tdserve_configure(tdserve_interop)
target_link_libraries(tdserve_interop PRIVATE tdserve_testing)

# Each release's C++ examples, unchanged, against today's headers.
foreach(release 0.1.0)
  set(archive ${CMAKE_CURRENT_SOURCE_DIR}/released/${release}.tar.gz)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/released/${release})
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder} PATTERNS "client/examples/*.cc")
  foreach(example demo replay)
    add_executable(tdserve_${release}_${example} ${folder}/client/examples/${example}.cc)
    tdserve_configure(tdserve_${release}_${example})
    target_link_libraries(tdserve_${release}_${example} PRIVATE tdserve::client)
  endforeach()
endforeach()

# Loading libtorch once per test would take longer than the tests do.
foreach(transport shared direct grpc)
  foreach(shard RANGE 1)
    set(name tdserve_tests_${transport}_${shard})
    set(variables TDSERVE_TRANSPORT=${transport} GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=${shard})
    add_test(NAME ${name} COMMAND tdserve_tests --gtest_brief=1)
    set_tests_properties(${name} PROPERTIES
      ENVIRONMENT "${variables};OMP_WAIT_POLICY=passive" TIMEOUT 900)
  endforeach()
endforeach()

add_executable(tdserve_bench
  benchmarks/calls.cc
  benchmarks/device_work.cc
  benchmarks/harness.cc
  benchmarks/main.cc
  benchmarks/queues.cc
  benchmarks/raw_socket.cc
  benchmarks/scaling.cc
  benchmarks/transfers.cc)
tdserve_configure(tdserve_bench)
target_link_libraries(tdserve_bench PRIVATE tdserve::client tdserve_proto)
target_precompile_headers(tdserve_bench PRIVATE ${TDSERVE_CORE_HEADERS})

# The store and its tests without gRPC, which ThreadSanitizer cannot see into. For the tsan preset.
add_executable(tdserve_store_tests EXCLUDE_FROM_ALL
  main.cc server/store/store_test.cc support/testing.cc support/tsan_abseil.cc
  ../server/runtime/outcomes.cc ../server/store/store.cc ../server/store/store_durability.cc
  ../server/store/store_replays.cc ../server/store/waitlists.cc ../server/store/write_queues.cc ../server/runtime/worker_pool.cc)
tdserve_configure(tdserve_store_tests)
target_link_libraries(tdserve_store_tests PRIVATE tdserve::core GTest::gmock)
foreach(symbol 5Mutex4lockEv 5Mutex6unlockEv
               7CondVar10WaitCommonEPNS0_5MutexENS0_24synchronization_internal13KernelTimeoutE)
  target_link_options(tdserve_store_tests PRIVATE LINKER:--wrap=_ZN4absl12lts_20260107${symbol})
endforeach()

# For the asan preset, whose compiler has libFuzzer. Elsewhere it is only listed, for the linter.
add_executable(tdserve_fuzz EXCLUDE_FROM_ALL
  fuzz/frames.cc fuzz/handlers.cc fuzz/log.cc fuzz/main.cc fuzz/values.cc
  support/random_tree.cc support/testing.cc)
tdserve_configure(tdserve_fuzz)
target_link_libraries(tdserve_fuzz PRIVATE
  tdserve::server tdserve_proto GTest::gmock nlohmann_json::nlohmann_json)
target_compile_definitions(tdserve_fuzz PRIVATE TDSERVE_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
target_link_options(tdserve_fuzz PRIVATE -fsanitize=fuzzer)
