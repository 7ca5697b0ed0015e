add_library(tdserve_server
  durability/checkpoint_index.cc
  durability/checkpointer.cc
  durability/data_folder.cc
  durability/held_appends.cc
  durability/kept_replies.cc
  durability/log_file.cc
  durability/log_reader.cc
  durability/logged_call.cc
  durability/name_properties.cc
  durability/queue_files.cc
  durability/write_log.cc
  handlers/admin_handlers.cc
  handlers/queue_access.cc
  handlers/queue_handlers.cc
  handlers/read_handlers.cc
  handlers/redo.cc
  handlers/replay_handlers.cc
  handlers/retry_handlers.cc
  handlers/row_handlers.cc
  handlers/work_handlers.cc
  handlers/write_handlers.cc
  lanes/lane_call.cc
  lanes/lane_server.cc
  monitoring/device_watch.cc
  monitoring/metrics.cc
  monitoring/monitor.cc
  monitoring/slow_calls.cc
  options.cc
  rpc/call.cc
  rpc/gate.cc
  rpc/service.cc
  rpc/stream_watch.cc
  runtime/lane_tickets.cc
  runtime/log.cc
  runtime/outcomes.cc
  runtime/worker_pool.cc
  server.cc
  store/store.cc
  store/store_durability.cc
  store/store_moves.cc
  store/store_replays.cc
  store/waitlists.cc
  store/write_queues.cc)
add_library(tdserve::server ALIAS tdserve_server)
tdserve_configure(tdserve_server)
target_include_directories(tdserve_server PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(tdserve_server
  PUBLIC tdserve::core
  PRIVATE tdserve_proto gRPC::grpc++_reflection absl::btree nlohmann_json::nlohmann_json
          OpenSSL::Crypto prometheus-cpp::pull ${CMAKE_DL_LIBS})

# The list of handlers is that of the protocol's methods.
set(handlers)
foreach(file service queue replay admin)
  set(service ${PROJECT_SOURCE_DIR}/proto/tdserve/v1/${file}.proto)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${service})
  file(STRINGS ${service} methods REGEX "^  rpc ")
  list(APPEND handlers ${methods})
endforeach()
list(TRANSFORM handlers REPLACE "^  rpc ([A-Za-z0-9]+).*" "&\\1")
list(JOIN handlers ",\n" handlers)
file(CONFIGURE OUTPUT generated/handler_list.inc CONTENT "${handlers}\n" @ONLY)
target_include_directories(tdserve_server PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}/generated>)

target_precompile_headers(tdserve_server PRIVATE ${TDSERVE_RPC_HEADERS})

# Only the program links the health descriptor: a program that embeds the server may have its own.
set(health ${CMAKE_CURRENT_BINARY_DIR}/grpc/health/v1/health.pb.cc)
add_custom_command(
  OUTPUT ${health}
  COMMAND protobuf::protoc --cpp_out=${CMAKE_CURRENT_BINARY_DIR} grpc/health/v1/health.proto
  DEPENDS grpc/health/v1/health.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  VERBATIM)

add_executable(tdserve main.cc process.cc ${health})
tdserve_configure(tdserve)
target_include_directories(tdserve SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(tdserve PRIVATE tdserve::server protobuf::libprotobuf CLI11::CLI11)
