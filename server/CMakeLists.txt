add_library(tdserve_server
  call.cc
  checkpoint_index.cc
  checkpointer.cc
  data_folder.cc
  device_watch.cc
  gate.cc
  log.cc
  metrics.cc
  monitor.cc
  options.cc
  outcomes.cc
  read_handlers.cc
  row_handlers.cc
  server.cc
  service.cc
  store.cc
  stream_watch.cc
  worker_pool.cc
  write_handlers.cc)
add_library(tdserve::server ALIAS tdserve_server)
tdserve_configure(tdserve_server)
target_include_directories(tdserve_server PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(tdserve_server
  PUBLIC tdserve::core
  PRIVATE tdserve_proto gRPC::grpc++_reflection absl::btree nlohmann_json::nlohmann_json
          OpenSSL::Crypto prometheus-cpp::pull)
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
