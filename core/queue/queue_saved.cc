// A queue as tensordicts, for a checkpoint. docs/files.md describes them.

#include <algorithm>

#include <absl/strings/numbers.h>

#include "core/base/shape.h"
#include "core/queue/queue.h"
#include "core/table/conform.h"

namespace tdserve {
namespace {

// A row's progress is one number: these, or how often a pending row has been given out.
constexpr int64_t kDone = -1;
constexpr int64_t kFailed = -2;

int64_t Encode(const Progress& progress) {
  if (progress.stage == Progress::kDone) return kDone;
  if (progress.stage == Progress::kFailed) return kFailed;
  // A lease ends with the process, through no fault of its rows.
  return progress.deliveries - (progress.stage == Progress::kLeased ? 1 : 0);
}

Progress Decode(int64_t number, const QueueSettings& settings) {
  if (number < 0) return {number == kDone ? Progress::kDone : Progress::kFailed};
  return {Progress::kPending, static_cast<int32_t>(std::min(number, settings.max_deliveries))};
}

absl::StatusOr<at::Tensor> LongsIn(const TensorDict& td, const NestedKey& key, int64_t rank) {
  const absl::StatusOr<at::Tensor> tensor = td.GetTensor(key);
  if (!tensor.ok() || tensor->scalar_type() != at::kLong || tensor->dim() != rank)
    return Malformed("it has no int64 tensor ", key, " of ", rank, " dimensions");
  return tensor->cpu().contiguous();
}

absl::StatusOr<NestedKey> KeyFrom(const NonTensorValue& value) {
  const auto* list = value.get_if<NonTensorValue::List>();
  std::vector<std::string> names;
  for (size_t i = 0; list != nullptr && i < list->size(); ++i) {
    if (const auto* name = (*list)[i].get_if<std::string>()) names.push_back(*name);
  }
  if (names.empty() || names.size() != list->size()) return Malformed("a column has no key");
  return NestedKey(std::move(names));
}

bool IsLeafWithRows(const Value& value) {
  return (IsTensor(value.kind()) && !ShapeOf(value).empty()) ||
         (value.kind() == Kind::kNonTensorStack && ShapeOf(value).size() == 1);
}

}  // namespace

absl::StatusOr<SavedQueue> Queue::Save() const {
  SavedQueue saved{.settings = settings_, .is_finished = is_finished_};
  std::vector<int64_t> ids;
  std::vector<int64_t> progress;
  for (const auto& [id, row] : store_.rows()) {
    ids.push_back(id);
    for (const Progress& own : row.progress) progress.push_back(Encode(own));
  }
  std::vector<NonTensorValue> keys;
  for (size_t number = 0; number < store_.columns().size(); ++number) {
    const RowStore::Column& column = store_.columns()[number];
    keys.emplace_back(NonTensorValue::List(column.key.parts().begin(), column.key.parts().end()));
    TD_RETURN_IF_ERROR(saved.state.Set({"models", absl::StrCat(number)}, column.model));
    for (const auto& [chunk_number, chunk] : column.chunks)
      saved.chunks.push_back(
          {number, chunk, store_.LiveRowsOf(number, *chunk), chunk->live_weight});
  }
  TD_RETURN_IF_ERROR(saved.state.Set("keys", NonTensor::Stack(std::move(keys))));
  // Files that are kept may have cells of rows that have gone, so their ids must not come again.
  TD_RETURN_IF_ERROR(saved.state.Set("next_id", HostTensor({store_.next_id()})));
  TD_RETURN_IF_ERROR(saved.state.Set("ids", HostTensor(ids)));
  TD_RETURN_IF_ERROR(
      saved.state.Set("progress", HostTensor(progress).view({size(), std::ssize(consumers_)})));
  return saved;
}

absl::StatusOr<TensorDict> Queue::Pack(absl::Span<const SavedQueue::LiveChunk* const> chunks,
                                       Pieces* pieces) {
  struct Packed {
    std::vector<const Value*> sources;
    std::vector<RowRun> runs;
    std::vector<RowId> ids;
  };
  absl::btree_map<size_t, Packed> columns;
  for (const SavedQueue::LiveChunk* live : chunks) {
    Packed& packed = columns[live->column];
    for (size_t i = 0; i < live->rows.size(); ++i) {
      const int64_t row = live->rows[i];
      if (i == 0 || row != live->rows[i - 1] + 1)
        packed.runs.push_back({packed.sources.size(), row, 0});
      ++packed.runs.back().count;
      packed.ids.push_back(live->chunk->owners[row]);
    }
    packed.sources.push_back(&live->chunk->cells.rows);
  }
  TensorDict file;
  for (const auto& [number, packed] : columns) {
    const bool is_one_chunk =
        packed.sources.size() == 1 && RowCount(*packed.sources[0]) == std::ssize(packed.ids);
    TD_ASSIGN_OR_RETURN(
        Value rows, is_one_chunk ? *packed.sources[0]
                                 : JoinEntries(packed.sources, packed.runs, {.pieces = pieces}));
    TD_RETURN_IF_ERROR(file.Set({absl::StrCat(number), "ids"}, HostTensor(packed.ids)));
    TD_RETURN_IF_ERROR(file.Set({absl::StrCat(number), "rows"}, std::move(rows)));
  }
  return file;
}

absl::Status Queue::RestoreState(const TensorDict& state) {
  TD_ASSIGN_OR_RETURN(const at::Tensor ids, LongsIn(state, "ids", 1));
  TD_ASSIGN_OR_RETURN(const at::Tensor progress, LongsIn(state, "progress", 2));
  const absl::StatusOr<NonTensor> keys = state.GetNonTensor("keys");
  if (!keys.ok() || progress.sizes() != Shape{ids.numel(), std::ssize(consumers_)})
    return Malformed("it does not fit the queue's consumers");
  for (const NonTensorValue& value : keys->values()) {
    ColumnWrite column{.column = store_.columns().size()};
    TD_ASSIGN_OR_RETURN(column.key, KeyFrom(value));
    if (store_.NumberOf(column.key)) return Malformed("it has the column ", column.key, " twice");
    TD_RETURN_IF_ERROR(store_.CheckNewColumn(column.key, column.column));
    column.model = state.Get({"models", absl::StrCat(column.column)}).value_or(Value());
    if (!IsLeafWithRows(column.model) || RowCount(column.model) > 0 ||
        (column.column == 0) != (column.key == settings_.key)) {
      return Malformed("column ", column.key, " has no form");
    }
    TD_ASSIGN_OR_RETURN(
        const TensorDict moved,
        TensorDict::FromEntries({{"", column.model}}, {}, {.device = store_.device()}));
    column.model = *EntriesOf(moved).Find("");
    store_.Declare({column});
  }
  const int64_t* next = progress.const_data_ptr<int64_t>();
  for (const RowId id : HostValues(ids)) {
    if (id < store_.next_id() || !CountElements({id}).ok()) return Malformed("its ids do not rise");
    QueueRow& row = store_.AddRow(id);
    for (size_t i = 0; i < consumers_.size(); ++i)
      row.progress.push_back(Decode(*next++, settings_));
  }
  TD_ASSIGN_OR_RETURN(const at::Tensor next_id, LongsIn(state, "next_id", 1));
  if (next_id.numel() != 1 || HostValues(next_id)[0] < store_.next_id() ||
      !CountElements(HostValues(next_id)).ok())
    return Malformed("its next id does not follow the others");
  store_.SkipIdsBelow(HostValues(next_id)[0]);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::shared_ptr<const LogChunk>>> Queue::Unpack(const TensorDict& file) {
  std::vector<ColumnWrite> writes;
  std::vector<Cells> all;
  std::vector<std::vector<RowId>> owners;
  for (const auto& [name, unused] : EntriesOf(file).items()) {
    size_t column = 0;
    TD_ASSIGN_OR_RETURN(const at::Tensor ids, LongsIn(file, {name, "ids"}, 1));
    const Value rows = file.Get({name, "rows"}).value_or(Value());
    if (!absl::SimpleAtoi(name, &column) || column >= store_.columns().size() ||
        !IsLeafWithRows(rows) || RowCount(rows) != ids.numel()) {
      return Malformed("it has cells of no column");
    }
    // A newer file has given its cell to a row that was written again.
    std::vector<RowId> live = HostValues(ids).vec();
    absl::flat_hash_set<RowId> seen;
    for (RowId& id : live) {
      const QueueRow* row = store_.Find(id);
      if (row == nullptr || row->Find(column) != nullptr || !seen.insert(id).second) id = kNoRow;
    }
    if (seen.empty()) continue;
    if (!CheckSameForm(rows, store_.columns()[column].model).ok())
      return Malformed("its cells do not fit column ", store_.columns()[column].key);
    writes.push_back({.column = column});
    all.push_back({rows});
    owners.push_back(std::move(live));
  }
  std::vector<Cells*> pointers;
  pointers.reserve(all.size());
  for (Cells& cells : all) pointers.push_back(&cells);
  TD_RETURN_IF_ERROR(CopyNumbersToHost(pointers));
  std::vector<std::shared_ptr<const LogChunk>> chunks;
  for (size_t i = 0; i < writes.size(); ++i) {
    TD_ASSIGN_OR_RETURN(
        writes[i].chunks.emplace_back(),
        store_.MakeChunk(writes[i].column, std::move(all[i]), std::move(owners[i])));
    chunks.push_back(writes[i].chunks[0]);
  }
  store_.Write(writes);
  return chunks;
}

absl::Status Queue::Resume(absl::Time now) {
  for (const auto& [id, unchanged] : store_.rows()) {
    QueueRow& row = *store_.Find(id);
    const Datum key = row.DatumIn(0);
    if (std::holds_alternative<NoDatum>(key) || store_.IdOf(key) != kNoRow)
      return Malformed("a row's key is missing or repeated");
    store_.SetKey(id, key);
    row.written_at = now;
    List(id, row);
  }
  return absl::OkStatus();
}

}  // namespace tdserve
