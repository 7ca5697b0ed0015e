// Making a queue, finding and counting its rows, and keeping its indexes in step with them.

#include "core/queue/queue.h"

#include <algorithm>

#include <absl/strings/str_join.h>

#include "core/base/limits.h"
#include "core/base/text.h"
#include "core/model/lookup.h"

namespace tdserve {
namespace {

constexpr size_t kMaxConsumerNameBytes = 128;

// Estimates for a row's places in the directory, and in about two indexes of each consumer.
constexpr int64_t kRowBytes = 200;
constexpr int64_t kRowBytesPerConsumer = 150;

absl::Status CheckSettings(const QueueSettings& settings) {
  if (settings.key.empty()) return Error(Reason::kInvalidValue, "a new queue needs a key");
  TD_RETURN_IF_ERROR(CheckColumnKey(settings.key));
  TD_RETURN_IF_ERROR(
      CheckLimit(&Limits::max_consumers, std::ssize(settings.consumers), "consumers"));
  for (const std::string& name : settings.consumers) {
    if (name.empty() || name.size() > kMaxConsumerNameBytes) {
      return Error(Reason::kInvalidValue, "a consumer's name needs 1 to ", kMaxConsumerNameBytes,
                   " bytes, got ", Quote(name));
    }
    if (std::ranges::count(settings.consumers, name) > 1)
      return Error(Reason::kInvalidValue, "consumer ", Quote(name), " is listed twice");
  }
  if (settings.max_rows && *settings.max_rows < 1)
    return Error(Reason::kInvalidValue, "max_rows must be positive, got ", *settings.max_rows);
  if (settings.max_deliveries < 1 || settings.max_deliveries >= INT32_MAX) {
    return Error(Reason::kInvalidValue, "max_deliveries must be from 1 to ", INT32_MAX - 1,
                 ", got ", settings.max_deliveries);
  }
  return absl::OkStatus();
}

}  // namespace

Queue::Queue(QueueSettings settings, c10::Device device)
    : settings_(std::move(settings)),
      store_(device, kRowBytes + (kRowBytesPerConsumer * std::ssize(settings_.consumers))),
      consumers_(settings_.consumers.size()) {}

absl::StatusOr<Queue> Queue::Create(QueueSettings settings, c10::Device device) {
  TD_RETURN_IF_ERROR(CheckSettings(settings));
  return Queue(std::move(settings), device);
}

absl::StatusOr<size_t> Queue::ConsumerNamed(std::string_view name) const {
  const std::vector<std::string>& names = settings_.consumers;
  if (name.empty() && names.size() == 1) return 0;
  if (const auto found = std::ranges::find(names, name); found != names.end())
    return found - names.begin();
  if (names.empty()) return Error(Reason::kInvalidValue, "it has no consumers");
  return Error(Reason::kInvalidValue,
               name.empty() ? "name a consumer" : "there is no consumer " + Quote(name),
               "; the consumers are ",
               absl::StrJoin(names, ", ", [](std::string* out, auto& one) { *out += Quote(one); }));
}

QueueCounts Queue::Count(bool explains) const {
  QueueCounts counts{.settings = settings_, .rows = size(), .is_finished = is_finished_};
  for (size_t i = 0; i < consumers_.size(); ++i) {
    const Consumer& consumer = consumers_[i];
    ConsumerCounts& own = counts.consumers.emplace_back(
        ConsumerCounts{.name = settings_.consumers[i],
                       .pending = consumer.rows_in_stage[Progress::kPending],
                       .leased = consumer.rows_in_stage[Progress::kLeased],
                       .failed = consumer.rows_in_stage[Progress::kFailed]});
    own.ready = own.pending;
    if (explains && !consumer.indexes.empty())
      consumer.indexes.front().Explain(*consumer.matcher, own);
  }
  for (const RowStore::Column& column : store_.columns()) {
    EntryInfo entry = InfoOf({.entry = &column.model});
    entry.key = column.key;
    entry.shape[0] = column.live_rows;
    counts.columns.push_back({std::move(entry), column.held_bytes});
  }
  return counts;
}

absl::Status Queue::CheckKindOf(absl::Span<const Datum> keys) const {
  if (keys.empty()) return absl::OkStatus();
  const Datum like = size() > 0 ? store_.rows().begin()->second.DatumIn(0) : keys[0];
  const auto* other =
      std::ranges::find_if(keys, [&](const Datum& key) { return key.index() != like.index(); });
  if (other == keys.end()) return absl::OkStatus();
  return Error(Reason::kWrongType, "the key, ", settings_.key, ", has values like ", Format(like),
               ", and not like ", Format(*other));
}

absl::Status Queue::CheckAllHave(absl::Span<const RowId> ids,
                                 absl::Span<const NestedKey> columns) const {
  for (const NestedKey& column : columns) {
    TD_RETURN_IF_ERROR(CheckColumnKey(column));
    const std::vector<size_t> numbers = store_.NumbersUnder(column);
    for (const RowId id : ids) {
      if (const QueueRow& row = store_.rows().at(id); !row.HasAny(numbers)) {
        return Error(Reason::kKeyNotFound, "the row with the ", settings_.key, " ",
                     Format(row.DatumIn(0)), " has no column ", column);
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<RowId>> Queue::IdsOf(absl::Span<const Datum> keys) const {
  TD_RETURN_IF_ERROR(CheckKindOf(keys));
  std::vector<RowId> ids;
  ids.reserve(keys.size());
  for (const Datum& key : keys) {
    if (ids.emplace_back(store_.IdOf(key)) == kNoRow)
      return Error(Reason::kKeyNotFound, "no row has the ", settings_.key, " ", Format(key));
  }
  return ids;
}

absl::StatusOr<std::vector<RowId>> Queue::IdsWhere(const Condition& condition) const {
  TD_ASSIGN_OR_RETURN(const Matcher matcher, Matcher::Bind(condition, store_));
  const FactReader reader(matcher.probes(), store_);
  std::vector<RowId> ids;
  for (const auto& [id, row] : store_.rows()) {
    if (matcher.Matches(reader.Read(row))) ids.push_back(id);
  }
  return ids;
}

std::vector<RowId> Queue::IdsFailedBy(size_t consumer) const {
  std::vector<RowId> ids;
  for (const auto& [id, row] : store_.rows()) {
    if (std::ssize(ids) == consumers_[consumer].rows_in_stage[Progress::kFailed]) break;
    if (row.progress[consumer].stage == Progress::kFailed) ids.push_back(id);
  }
  return ids;
}

int64_t Queue::Delete(absl::Span<const RowId> ids) {
  const int64_t before = size();
  for (const RowId id : ids) {
    const QueueRow* row = store_.Find(id);
    if (row == nullptr) continue;
    Unlist(id, *row);
    store_.Remove(id);
  }
  Refile();
  return before - size();
}

int64_t Queue::Retry(size_t consumer, absl::Span<const RowId> ids) {
  int64_t count = 0;
  for (const RowId id : ids) {
    QueueRow* row = store_.Find(id);
    if (row == nullptr || row->progress[consumer].stage != Progress::kFailed) continue;
    row->progress[consumer].deliveries = 0;
    SetStage(consumer, id, *row, Progress::kPending);
    ++count;
  }
  Refile();
  return count;
}

void Queue::Unlist(RowId id, const QueueRow& row) {
  for (size_t i = 0; i < consumers_.size(); ++i) {
    --consumers_[i].rows_in_stage.at(row.progress[i].stage);
    for (ReadyIndex& index : consumers_[i].indexes) index.Remove(id, row);
  }
}

void Queue::List(RowId id, const QueueRow& row) {
  for (size_t i = 0; i < consumers_.size(); ++i) {
    ++consumers_[i].rows_in_stage.at(row.progress[i].stage);
    for (ReadyIndex& index : consumers_[i].indexes) index.Add(id, row);
  }
}

// As Unlist and List around the change, for the one consumer whom it concerns.
void Queue::SetStage(size_t consumer, RowId id, QueueRow& row, Progress::Stage stage) {
  Consumer& own = consumers_[consumer];
  for (ReadyIndex& index : own.indexes) index.Remove(id, row);
  --own.rows_in_stage.at(std::exchange(row.progress[consumer].stage, stage));
  ++own.rows_in_stage.at(stage);
  for (ReadyIndex& index : own.indexes) index.Add(id, row);
}

void Queue::Refile() {
  for (Consumer& consumer : consumers_) {
    for (ReadyIndex& index : consumer.indexes) index.Refile();
  }
}

}  // namespace tdserve
