set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
set(services tdserve/v1/admin.proto tdserve/v1/queue.proto tdserve/v1/replay.proto tdserve/v1/service.proto)
set(protos ${services} tdserve/v1/value.proto tdserve/v1/write_log.proto)
set(outputs admin.grpc.pb.cc admin.grpc.pb.h admin.pb.cc admin.pb.h
  queue.grpc.pb.cc queue.grpc.pb.h queue.pb.cc queue.pb.h
  replay.grpc.pb.cc replay.grpc.pb.h replay.pb.cc replay.pb.h
  service.grpc.pb.cc service.grpc.pb.h service.pb.cc service.pb.h value.pb.cc value.pb.h
  write_log.pb.cc write_log.pb.h)
list(TRANSFORM outputs PREPEND ${generated}/tdserve/v1/)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${outputs}
  COMMAND protobuf::protoc --cpp_out=${generated} ${protos}
  COMMAND protobuf::protoc --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          --grpc_out=${generated} ${services}
  DEPENDS ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  VERBATIM)
add_custom_target(tdserve_generated DEPENDS ${outputs})

add_library(tdserve_proto
  codec/assemble.cc
  codec/convert.cc
  codec/convert_queue.cc
  codec/convert_replay.cc
  codec/convert_steps.cc
  codec/dense_rows.cc
  codec/disassemble.cc
  codec/non_tensor_codec.cc
  codec/value_stream.cc
  files/checksum.cc
  files/safetensors.cc
  files/sealed_file.cc
  lane/lane.cc
  lane/lane_values.cc
  lane/socket.cc
  lane/ticket.cc
  rpc/address.cc
  rpc/methods.cc
  rpc/tls.cc
  rpc/transport.cc
  ${outputs})
add_dependencies(tdserve_proto tdserve_generated)
tdserve_configure(tdserve_proto)
target_include_directories(tdserve_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_include_directories(tdserve_proto PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(tdserve_proto
  PUBLIC tdserve::core gRPC::grpc++ protobuf::libprotobuf
  PRIVATE OpenSSL::Crypto nlohmann_json::nlohmann_json tdserve::xxhash)
target_precompile_headers(tdserve_proto PRIVATE ${TDSERVE_RPC_HEADERS})
