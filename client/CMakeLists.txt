add_library(tdserve_client
  cpp/async.cc
  cpp/async_handles.cc
  cpp/async_queues.cc
  cpp/batches.cc
  cpp/call.cc
  cpp/client.cc
  cpp/connection.cc
  cpp/credentials.cc
  cpp/fiber.cc
  cpp/future.cc
  cpp/lane_call.cc
  cpp/lane_pool.cc
  cpp/pipeline.cc
  cpp/placement.cc
  cpp/rebalance.cc
  cpp/remote_queue.cc
  cpp/remote_reads.cc
  cpp/remote_replay.cc
  cpp/remote_writes.cc
  cpp/retry.cc
  cpp/rounds.cc
  cpp/weights.cc)
add_library(tdserve::client ALIAS tdserve_client)
tdserve_configure(tdserve_client)
target_include_directories(tdserve_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/cpp/include>
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/../proto/include>)
target_link_libraries(tdserve_client PUBLIC tdserve::core
  PRIVATE tdserve_proto OpenSSL::Crypto nlohmann_json::nlohmann_json)
target_precompile_headers(tdserve_client PRIVATE ${TDSERVE_RPC_HEADERS})

if(TDSERVE_BUILD_TOOLS)
  add_executable(tdctl
    cli/commands.cc cli/files.cc cli/main.cc cli/progress_bar.cc cli/queue_commands.cc
    cli/render.cc cli/render_values.cc cli/server_commands.cc cli/top.cc cli/weights_commands.cc)
  tdserve_configure(tdctl)
  target_link_libraries(tdctl PRIVATE tdserve::client CLI11::CLI11 nlohmann_json::nlohmann_json)

  foreach(example demo replay)
    add_executable(tdserve_${example} examples/${example}.cc)
    tdserve_configure(tdserve_${example})
    target_link_libraries(tdserve_${example} PRIVATE tdserve::client)
  endforeach()
endif()
