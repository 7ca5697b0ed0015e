// Finding, gathering and changing a queue's rows. Making new chunks is in row_store_writes.cc.

#include "core/queue/row_store.h"

#include <algorithm>

#include "core/base/check.h"
#include "core/model/rows.h"

namespace tdserve {

const QueueRow::Cell* QueueRow::Find(size_t column) const {
  const auto found = std::ranges::lower_bound(cells, column, {}, &Cell::column);
  return found != cells.end() && found->column == column ? &*found : nullptr;
}

bool QueueRow::HasAny(absl::Span<const size_t> columns) const {
  return std::ranges::any_of(columns, [&](size_t column) { return Find(column) != nullptr; });
}

Datum QueueRow::DatumIn(std::optional<size_t> column) const {
  const Cell* cell = column ? Find(*column) : nullptr;
  return cell != nullptr ? cell->chunk->cells.DatumAt(cell->row) : NoDatum::kMissing;
}

RowId RowStore::IdOf(const Datum& key) const {
  const auto found = ids_.find(key);
  return found == ids_.end() ? kNoRow : found->second;
}

QueueRow* RowStore::Find(RowId id) {
  const auto found = rows_.find(id);
  return found == rows_.end() ? nullptr : &found->second;
}

std::optional<size_t> RowStore::NumberOf(const NestedKey& key) const {
  const auto found = column_numbers_.find(key);
  return found == column_numbers_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<size_t> RowStore::NumbersUnder(const NestedKey& key) const {
  std::vector<size_t> numbers;
  for (auto next = column_numbers_.lower_bound(key);
       next != column_numbers_.end() && next->first.StartsWith(key); ++next) {
    numbers.push_back(next->second);
  }
  std::ranges::sort(numbers);
  return numbers;
}

std::vector<int64_t> RowStore::LiveRowsOf(size_t column, const LogChunk& chunk) const {
  std::vector<int64_t> live;
  const bool are_all_live = chunk.live_rows == std::ssize(chunk.owners);
  for (int64_t row = 0; row < std::ssize(chunk.owners); ++row) {
    const auto owner = are_all_live ? rows_.end() : rows_.find(chunk.owners[row]);
    const QueueRow::Cell* cell = owner != rows_.end() ? owner->second.Find(column) : nullptr;
    if (are_all_live || (cell != nullptr && cell->chunk == &chunk)) live.push_back(row);
  }
  TD_DCHECK(std::ssize(live) == chunk.live_rows) << "a chunk counts the cells that rows have";
  return live;
}

// Its model is none if a row lacks the column.
RowStore::Gather::Part RowStore::PlanColumn(size_t column, absl::Span<const RowId> ids) const {
  Gather::Part part{columns_[column].key, columns_[column].model};
  absl::flat_hash_map<const LogChunk*, size_t> sources;
  for (const RowId id : ids) {
    const QueueRow::Cell* cell = rows_.at(id).Find(column);
    if (cell == nullptr) return {};
    const auto [source, is_new] = sources.try_emplace(cell->chunk, part.chunks.size());
    if (is_new) part.chunks.push_back(cell->chunk->shared_from_this());
    if (RowRun* last = part.runs.empty() ? nullptr : &part.runs.back();
        last != nullptr && last->source == source->second &&
        last->start + last->count == cell->row) {
      ++last->count;
    } else {
      part.runs.push_back({source->second, cell->row, 1});
    }
  }
  return part;
}

RowStore::Gather RowStore::PlanGather(absl::Span<const RowId> ids,
                                      const std::optional<std::vector<NestedKey>>& select) const {
  Gather gather;
  gather.device_ = device_;
  gather.row_count_ = std::ssize(ids);
  std::vector<bool> is_planned(columns_.size());
  std::vector<NestedKey> keys = select.value_or(std::vector<NestedKey>());
  std::ranges::sort(keys);  // A tensordict comes before what lies under it.
  for (const NestedKey& key : keys) {
    const std::vector<size_t> numbers = NumbersUnder(key);
    const auto is_in_some = [&](size_t column) {
      const int64_t count = std::ranges::count_if(
          ids, [&](RowId id) { return rows_.at(id).Find(column) != nullptr; });
      return count > 0 && count < std::ssize(ids);
    };
    if (numbers.size() < 2 || is_planned[numbers[0]] || std::ranges::none_of(numbers, is_in_some))
      continue;
    Gather::Stack& stack = gather.stacks_.emplace_back(
        Gather::Stack{key, std::vector<std::vector<Gather::Part>>(ids.size())});
    for (const size_t column : numbers) {
      is_planned[column] = true;
      for (size_t row = 0; row < ids.size(); ++row) {
        Gather::Part part = PlanColumn(column, ids.subspan(row, 1));
        if (!part.model.is_none()) stack.members[row].push_back(std::move(part));
      }
    }
  }
  const auto plan = [&](size_t column) {
    if (is_planned[column]) return;
    is_planned[column] = true;
    Gather::Part part = PlanColumn(column, ids);
    if (!part.model.is_none()) gather.parts_.push_back(std::move(part));
  };
  for (size_t column = 0; column < columns_.size() && (column == 0 || !select); ++column)
    plan(column);
  for (const NestedKey& key : select.value_or(std::vector<NestedKey>()))
    std::ranges::for_each(NumbersUnder(key), plan);
  return gather;
}

absl::StatusOr<Value> RowStore::Gather::Join(const Part& part, bool may_share) {
  if (may_share && part.runs.size() == 1)
    return SliceEntry(part.chunks[0]->cells.rows, part.runs[0].start, part.runs[0].count);
  if (part.runs.empty()) return part.model;
  std::vector<const Value*> sources;
  sources.reserve(part.chunks.size());
  for (const auto& chunk : part.chunks) sources.push_back(&chunk->cells.rows);
  return JoinEntries(sources, part.runs);
}

absl::StatusOr<TensorDict> RowStore::Gather::Join(const Stack& stack) const {
  std::vector<TensorDict> members;
  for (const std::vector<Part>& parts : stack.members) {
    TD_ASSIGN_OR_RETURN(TensorDict row, TensorDict::Create({1}, {.device = device_}));
    for (const Part& part : parts) {
      TD_ASSIGN_OR_RETURN(Value cell, Join(part, /*may_share=*/true));
      TD_RETURN_IF_ERROR(
          row.Set(KeyOf(Path(part.key.parts()).subspan(stack.key.size())), std::move(cell)));
    }
    TD_ASSIGN_OR_RETURN(members.emplace_back(), row.Index(0));
  }
  return TensorDict::LazyStack(std::move(members));
}

absl::StatusOr<TensorDict> RowStore::Gather::Run() const {
  TD_ASSIGN_OR_RETURN(TensorDict td, TensorDict::Create({row_count_}, {.device = device_}));
  for (const Part& part : parts_) {
    TD_ASSIGN_OR_RETURN(Value rows, Join(part, /*may_share=*/true));
    TD_RETURN_IF_ERROR(td.Set(part.key, std::move(rows)));
  }
  for (const Stack& stack : stacks_) {
    TD_ASSIGN_OR_RETURN(TensorDict members, Join(stack));
    TD_RETURN_IF_ERROR(td.Set(stack.key, std::move(members)));
  }
  return td;
}

QueueRow& RowStore::AddRow(RowId id) {
  TD_DCHECK(id >= next_id_) << "ids rise";
  next_id_ = id + 1;
  return rows_.try_emplace(rows_.end(), id)->second;
}

void RowStore::Declare(absl::Span<const ColumnWrite> writes) {
  for (const ColumnWrite& write : writes) {
    if (write.model.is_none()) continue;
    if (write.column == columns_.size()) {
      columns_.push_back({write.key});
      column_numbers_.emplace(write.key, write.column);
    }
    columns_[write.column].model = write.model;
    ++schema_version_;
  }
}

void RowStore::Write(absl::Span<const ColumnWrite> writes) {
  for (const ColumnWrite& write : writes) {
    Column& column = columns_[write.column];
    for (const std::shared_ptr<LogChunk>& chunk : write.chunks) {
      for (uint32_t at = 0; at < chunk->owners.size(); ++at) {
        QueueRow* row = Find(chunk->owners[at]);
        if (row == nullptr) continue;
        const QueueRow::Cell cell{chunk.get(), at, static_cast<uint32_t>(write.column)};
        const auto place =
            std::ranges::lower_bound(row->cells, cell.column, {}, &QueueRow::Cell::column);
        if (place != row->cells.end() && place->column == cell.column) {
          Release(std::exchange(*place, cell));
        } else {
          row->cells.insert(place, cell);
        }
        ++chunk->live_rows;
        chunk->live_weight += chunk->WeightOf(at);
      }
      if (chunk->live_rows == 0) continue;
      column.chunks.emplace(chunk->number, chunk);
      column.live_rows += chunk->live_rows;
      column.held_bytes += chunk->ValueBytes();
      held_weight_ += chunk->weight;
      live_weight_ += chunk->live_weight;
      if (2 * chunk->live_weight < chunk->weight)
        sparse_chunks_.emplace(chunk->number, write.column);
    }
  }
}

void RowStore::Release(const QueueRow::Cell& cell) {
  LogChunk& chunk = *cell.chunk;
  const int64_t weight = chunk.WeightOf(cell.row);
  chunk.live_weight -= weight;
  live_weight_ -= weight;
  --columns_[cell.column].live_rows;
  if (--chunk.live_rows > 0) {
    if (2 * chunk.live_weight < chunk.weight) sparse_chunks_.emplace(chunk.number, cell.column);
    return;
  }
  columns_[cell.column].held_bytes -= chunk.ValueBytes();
  held_weight_ -= chunk.weight;
  const uint64_t number = chunk.number;  // The next line may free the chunk.
  sparse_chunks_.erase(number);
  columns_[cell.column].chunks.erase(number);
}

void RowStore::Remove(RowId id) {
  const auto row = rows_.find(id);
  ids_.erase(row->second.DatumIn(0));
  for (const QueueRow::Cell& cell : row->second.cells) Release(cell);
  rows_.erase(row);
  // A hash table never shrinks by itself, and a backlog may have been a million rows.
  if (ids_.capacity() > 1024 + (8 * ids_.size())) ids_.rehash(0);
}

}  // namespace tdserve
