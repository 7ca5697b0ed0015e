add_library(tdserve_core
  backends.cc
  block.cc
  bulk_copy.cc
  device.cc
  downloader.cc
  file.cc
  flatten.cc
  get.cc
  group_by.cc
  host_memory.cc
  join.cc
  keys.cc
  leaves.cc
  limits.cc
  lookup.cc
  memory.cc
  names.cc
  nested_key.cc
  node.cc
  rows.cc
  select.cc
  shape.cc
  split_keys.cc
  stacking.cc
  staging.cc
  status.cc
  table.cc
  table_append.cc
  table_write.cc
  tensor_dict.cc
  text.cc
  uploader.cc
  view.cc)
add_library(tdserve::core ALIAS tdserve_core)
tdserve_configure(tdserve_core)
target_compile_features(tdserve_core PUBLIC cxx_std_20)
target_include_directories(tdserve_core PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(tdserve_core
  PUBLIC tdserve::torch absl::cord absl::flat_hash_map absl::status absl::statusor absl::strings
         absl::str_format absl::synchronization absl::time
  PRIVATE utf8_range::utf8_validity ${CMAKE_DL_LIBS})
target_precompile_headers(tdserve_core PRIVATE ${TDSERVE_CORE_HEADERS})
