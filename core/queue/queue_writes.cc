// Adding rows to a queue, and columns to its rows.

#include <algorithm>

#include "core/base/shape.h"
#include "core/queue/queue.h"
#include "core/table/conform.h"

namespace tdserve {
namespace {

absl::Status CheckUnique(absl::Span<const Datum> keys, const NestedKey& column) {
  absl::flat_hash_set<Datum> seen;
  seen.reserve(keys.size());
  for (const Datum& key : keys) {
    if (!seen.insert(key).second)
      return Error(Reason::kKeyConflict, "the ", column, " ", Format(key), " is given twice");
  }
  return absl::OkStatus();
}

// The key's cells for the rows that an update creates, as if they had come in a plain list.
IncomingColumn KeyColumnOf(const NestedKey& name, const Queue::RowWrite& write,
                           absl::Span<const RowId> owners, const RowStore& store) {
  IncomingColumn column{.key = name, .inferred = ListItems()};
  for (int64_t position = 0; position < std::ssize(owners); ++position) {
    if (owners[position] >= store.next_id()) column.positions.push_back(position);
  }
  std::vector<int64_t> integers;
  std::vector<NonTensorValue> strings;
  for (const auto& [id, key] : write.new_rows) {
    if (const auto* text = std::get_if<std::string>(&key)) {
      strings.emplace_back(*text);
    } else {
      column.cells.numbers.emplace_back(integers.emplace_back(std::get<int64_t>(key)));
    }
  }
  const bool are_integers = strings.empty();
  column.cells.rows =
      are_integers ? Value(HostTensor(integers)) : NonTensor::Stack(std::move(strings));
  const auto* model =
      store.columns().empty() ? nullptr : store.columns()[0].model.get_if<at::Tensor>();
  if (model != nullptr && are_integers)  // Its shape may be [n, 1].
    column.cells.rows =
        DataOf(column.cells.rows).view(WithRows(model->sizes().vec(), std::ssize(integers)));
  return column;
}

}  // namespace

absl::StatusOr<std::vector<Datum>> Queue::KeysIn(const Incoming& incoming) const {
  std::vector<Datum> keys;
  if (incoming.row_count == 0) return keys;
  const IncomingColumn* column = incoming.Find(settings_.key);
  if (column == nullptr || std::ssize(column->positions) != incoming.row_count)
    return Error(Reason::kKeyNotFound, "every row needs the key, ", settings_.key);
  const Value& rows = column->cells.rows;
  const auto refusal = [&](std::string_view got) {
    return Error(Reason::kWrongType, "the key, ", settings_.key,
                 ", needs an integer or a string in each row, got ", got);
  };
  if (IsTensor(rows.kind()) && (!HasOneNumberPerRow(rows) || DataOf(rows).is_floating_point()))
    return refusal(DescribeForm(rows));
  keys.reserve(incoming.row_count);
  for (int64_t row = 0; row < incoming.row_count; ++row) {
    const Datum& key = keys.emplace_back(column->cells.DatumAt(row));
    if (!std::holds_alternative<int64_t>(key) && !std::holds_alternative<std::string>(key))
      return refusal(Format(key));
  }
  return keys;
}

// Whether the rows that one consumer has yet to acknowledge leave no room by themselves, and still
// make too few whole groups for its take. Only more rows can end that, whichever groups they join:
// their writer may hold the missing ones next.
bool Queue::IsStuckOnGroups(int64_t added) const {
  return std::ranges::any_of(consumers_, [&](const Consumer& consumer) {
    if (consumer.indexes.empty() || !consumer.indexes.front().shape().group_by) return false;
    const int64_t own =
        consumer.rows_in_stage[Progress::kPending] + consumer.rows_in_stage[Progress::kLeased];
    return own + added > settings_.max_rows.value_or(INT64_MAX) &&
           consumer.indexes.front().full_group_count() < consumer.count;
  });
}

// Whether some consumer's groups that have begun lack every one of the new rows.
bool Queue::CompletesGroups(const Incoming& incoming, absl::Span<const RowId> owners) const {
  const auto is_new = [&](RowId id) { return id >= store_.next_id(); };
  for (const Consumer& consumer : consumers_) {
    for (const ReadyIndex& index : consumer.indexes) {
      const std::optional<NestedKey>& group_by = index.shape().group_by;
      const IncomingColumn* column = group_by ? incoming.Find(*group_by) : nullptr;
      if (column == nullptr) continue;
      absl::flat_hash_map<Datum, int64_t> offered;
      int64_t joining = 0;
      for (int64_t row = 0; row < std::ssize(column->positions); ++row) {
        const Datum group = column->cells.DatumAt(row);
        if (is_new(owners[column->positions[row]]) && ++offered[group] <= index.RowsLackedBy(group))
          ++joining;
      }
      if (joining == std::ranges::count_if(owners, is_new)) return true;
    }
  }
  return false;
}

absl::StatusOr<std::optional<Queue::RowWrite>> Queue::PrepareWrite(Writing writing,
                                                                   const Incoming& incoming,
                                                                   absl::Span<const Datum> keys,
                                                                   Room room) const {
  TD_RETURN_IF_ERROR(CheckKindOf(keys));
  TD_RETURN_IF_ERROR(CheckUnique(keys, settings_.key));
  RowWrite write;
  std::vector<RowId> owners;
  owners.reserve(keys.size());
  for (const Datum& key : keys) {
    RowId& id = owners.emplace_back(store_.IdOf(key));
    if (id != kNoRow && writing == Writing::kAppend)
      return Error(Reason::kKeyConflict, "a row has the ", settings_.key, " ", Format(key),
                   " already");
    if (id != kNoRow) {
      write.old_rows.push_back(id);
    } else if (writing == Writing::kUpdate) {
      ++write.skipped_count;
    } else {
      id = store_.next_id() + std::ssize(write.new_rows);
      write.new_rows.emplace_back(id, key);
    }
  }
  const int64_t added = std::ssize(write.new_rows);
  if (is_finished_ && (added > 0 || writing == Writing::kAppend))
    return Error(Reason::kLocked, "it is finished, so it takes no more rows");
  const int64_t max_rows = settings_.max_rows.value_or(INT64_MAX);
  if (added > max_rows)
    return Error(Reason::kInvalidValue, added, " rows would never fit: max_rows is ", max_rows);
  if (room == Room::kWaitFor && added > 0 && size() + added > max_rows && !IsStuckOnGroups(added) &&
      !CompletesGroups(incoming, owners))
    return std::nullopt;

  std::optional<IncomingColumn> made;
  if (writing != Writing::kAppend && added > 0)
    made = KeyColumnOf(settings_.key, write, owners, store_);
  const IncomingColumn* key_column = made ? &*made : nullptr;
  if (writing == Writing::kAppend) key_column = incoming.Find(settings_.key);
  if (writing != Writing::kAppend && incoming.Find(settings_.key) != nullptr) {
    TD_ASSIGN_OR_RETURN(const std::vector<Datum> own, KeysIn(incoming));
    if (!std::ranges::equal(own, keys))
      return Error(Reason::kInvalidValue, "the values have other keys in ", settings_.key,
                   " than were listed");
  }
  return PrepareColumns(std::move(write), incoming, owners, key_column);
}

absl::StatusOr<Queue::RowWrite> Queue::PrepareWrite(absl::Span<const RowId> ids,
                                                    const Incoming& incoming) const {
  std::vector<Datum> keys;
  if (incoming.Find(settings_.key) != nullptr) {
    TD_ASSIGN_OR_RETURN(keys, KeysIn(incoming));
  }
  RowWrite write;
  for (size_t i = 0; i < ids.size(); ++i) {
    const auto row = store_.rows().find(ids[i]);
    if (row == store_.rows().end()) {
      ++write.skipped_count;
      continue;
    }
    if (!keys.empty() && keys[i] != row->second.DatumIn(0)) {
      return Error(Reason::kInvalidValue, "the values must be in the order of the work, but row ",
                   i, " has the ", settings_.key, " ", Format(keys[i]), " and not ",
                   Format(row->second.DatumIn(0)));
    }
    write.old_rows.push_back(ids[i]);
  }
  return PrepareColumns(std::move(write), incoming, ids, nullptr);
}

// The key's cells never change, so they come from `key_column` or nowhere.
absl::StatusOr<Queue::RowWrite> Queue::PrepareColumns(RowWrite write, const Incoming& incoming,
                                                      absl::Span<const RowId> owners,
                                                      const IncomingColumn* key_column) const {
  if (write.new_rows.empty() && write.old_rows.empty()) return write;
  std::vector<const IncomingColumn*> columns;
  if (key_column != nullptr) columns.push_back(key_column);
  for (const IncomingColumn& column : incoming.columns) {
    if (column.key != settings_.key) columns.push_back(&column);
  }
  TD_ASSIGN_OR_RETURN(write.columns, store_.Prepare(columns, owners));
  // Fitting the key to its column could have made something else of it, such as a list of one.
  for (size_t row = 0; key_column != nullptr && row < write.new_rows.size(); ++row) {
    const Datum& key = write.new_rows[row].second;
    if (write.columns[0].chunks.back()->cells.DatumAt(static_cast<int64_t>(row)) == key) continue;
    return Error(Reason::kWrongType, "the key, ", settings_.key, ", has ",
                 DescribeForm(store_.columns().at(0).model), ", which cannot hold ", Format(key),
                 " in the form in which it came");
  }
  return write;
}

void Queue::Write(const RowWrite& write, absl::Time now) {
  const auto changes_form = [&](const ColumnWrite& column) {
    return !column.model.is_none() && column.column < store_.columns().size();
  };
  // Then every row's facts may change, and not only those of the written ones.
  const bool rebuilds = std::ranges::any_of(write.columns, changes_form);
  for (const RowId id : write.old_rows) Unlist(id, *store_.Find(id));
  for (const auto& [id, key] : write.new_rows) {
    store_.AddRow(id).progress.resize(consumers_.size());
    store_.SetKey(id, key);
  }
  const uint64_t schema_version = store_.schema_version();
  store_.Declare(write.columns);
  store_.Write(write.columns);
  for (Consumer& consumer : consumers_) {
    for (ReadyIndex& index : consumer.indexes) {
      if (store_.schema_version() != schema_version) index.FindColumns(store_);
    }
  }
  const auto list = [&](RowId id) {
    QueueRow& row = *store_.Find(id);
    row.written_at = now;
    List(id, row);
  };
  std::ranges::for_each(write.old_rows, list);
  std::ranges::for_each(write.new_rows, list, &std::pair<RowId, Datum>::first);
  Refile();
  for (size_t i = 0; rebuilds && i < consumers_.size(); ++i) {
    for (const ReadyIndex& old : std::exchange(consumers_[i].indexes, {}))
      consumers_[i].indexes.emplace_back(old.shape(), i, store_);
  }
}

}  // namespace tdserve
