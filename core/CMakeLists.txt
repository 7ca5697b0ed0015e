add_library(tdserve_core
  base/backends.cc
  base/cgroup.cc
  base/file.cc
  base/limits.cc
  base/names.cc
  base/shape.cc
  base/status.cc
  base/text.cc
  device/bulk_copy.cc
  device/device.cc
  device/downloader.cc
  device/gather.cc
  device/staging.cc
  device/uploader.cc
  memory/host_memory.cc
  memory/memory.cc
  memory/slab.cc
  model/join.cc
  model/leaves.cc
  model/lookup.cc
  model/nested_key.cc
  model/node.cc
  model/recast.cc
  model/rows.cc
  model/stacking.cc
  model/tensor_dict.cc
  ops/flatten.cc
  ops/get.cc
  ops/group_by.cc
  ops/keys.cc
  ops/narrow.cc
  ops/pad.cc
  ops/rename_key.cc
  ops/reshape.cc
  ops/select.cc
  ops/split_keys.cc
  ops/view.cc
  queue/datum.cc
  queue/incoming.cc
  queue/matcher.cc
  queue/queue.cc
  queue/queue_leases.cc
  queue/queue_saved.cc
  queue/queue_takes.cc
  queue/queue_writes.cc
  queue/ready_index.cc
  queue/row_store.cc
  queue/row_store_writes.cc
  queue/shares.cc
  replay/replay.cc
  replay/replay_draws.cc
  replay/weight_tree.cc
  table/chunk.cc
  table/column.cc
  table/column_changes.cc
  table/column_set.cc
  table/column_compaction.cc
  table/conform.cc
  table/reconcile.cc
  table/row_ids.cc
  table/sections.cc
  table/table.cc
  table/table_append.cc
  table/table_write.cc)
add_library(tdserve::core ALIAS tdserve_core)
tdserve_configure(tdserve_core)
target_compile_features(tdserve_core PUBLIC cxx_std_20)
target_include_directories(tdserve_core PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(tdserve_core
  PUBLIC tdserve::torch absl::absl_check absl::btree absl::cord absl::flat_hash_map absl::node_hash_map absl::status absl::statusor absl::strings
         absl::str_format absl::synchronization absl::time
  PRIVATE utf8_range::utf8_validity ${CMAKE_DL_LIBS})
target_precompile_headers(tdserve_core PRIVATE ${TDSERVE_CORE_HEADERS})
