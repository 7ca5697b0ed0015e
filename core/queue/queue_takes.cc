// Choosing the rows that a take is given.

#include <algorithm>

#include <absl/strings/str_join.h>

#include "core/base/check.h"
#include "core/base/limits.h"
#include "core/queue/queue.h"
#include "core/queue/shares.h"

namespace tdserve {
namespace {

// Every write pays for each index. A take whose index was dropped reads all rows to make it anew.
constexpr size_t kMaxIndexesPerConsumer = 8;
constexpr int64_t kMaxParts = 65'536;

absl::Status CheckQuery(int64_t count, const WorkQuery& query, const QueueSettings& settings) {
  const auto invalid = [](const auto&... parts) { return Error(Reason::kInvalidValue, parts...); };
  if (count < 1) return invalid("the count must be positive, got ", count);
  if (settings.max_rows && count > *settings.max_rows)
    return invalid("a take of ", count, " would never end: max_rows is ", *settings.max_rows);
  if (query.group_by && query.group_size < 1)
    return invalid("group_by needs a positive group_size");
  if (!query.group_by && (query.group_size != 0 || query.group_timeout != absl::InfiniteDuration()))
    return invalid("group_size and group_timeout need group_by");
  if (query.group_timeout < absl::ZeroDuration()) return invalid("group_timeout is negative");
  int64_t rows = 0;
  if (__builtin_mul_overflow(count, std::max<int64_t>(query.group_size, 1), &rows))
    rows = INT64_MAX;
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_index_rows, rows, "rows to take"));
  if (!query.part) return query.balance_by ? invalid("balance_by needs part") : absl::OkStatus();
  const auto [rank, size, step] = *query.part;
  if (rank < 0 || rank >= size || size > kMaxParts)
    return invalid("part needs 0 <= rank < size <= ", kMaxParts, ", got (", rank, ", ", size, ")");
  if (count < size)
    return invalid("the count, ", count, ", is that of the whole batch, and too few for ", size,
                   " ranks");
  return absl::OkStatus();
}

absl::StatusOr<IndexShape> ShapeOf(const WorkQuery& query) {
  IndexShape shape{.needs = query.select.value_or(std::vector<NestedKey>()),
                   .group_by = query.group_by,
                   .group_size = query.group_by ? query.group_size : 1,
                   .has_group_timeout = query.group_timeout != absl::InfiniteDuration()};
  if (query.group_by) shape.needs.push_back(*query.group_by);
  if (query.balance_by) shape.needs.push_back(*query.balance_by);
  std::ranges::sort(shape.needs);
  shape.needs.erase(std::ranges::unique(shape.needs).begin(), shape.needs.end());
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_queue_columns, std::ssize(shape.needs), "columns"));
  for (const NestedKey& key : shape.needs) TD_RETURN_IF_ERROR(CheckColumnKey(key));
  return shape;
}

absl::Status Bind(Queue::Taker& taker, const RowStore& store) {
  const WorkQuery& query = taker.query;
  TD_ASSIGN_OR_RETURN(Matcher matcher, Matcher::Bind(query.where, store));
  if (query.group_by) TD_RETURN_IF_ERROR(CheckIsScalarColumn(*query.group_by, store, "group_by"));
  if (query.balance_by && !store.NumberOf(*query.balance_by) &&
      !store.NumbersUnder(*query.balance_by).empty()) {
    return Error(Reason::kWrongType, "balance_by needs a column, but ", *query.balance_by,
                 " holds a tensordict");
  }
  taker.shape.probes = matcher.probes();
  taker.matcher = std::make_shared<const Matcher>(std::move(matcher));
  taker.schema_version = store.schema_version();
  return absl::OkStatus();
}

// Numbers come before strings.
bool Precedes(const Datum& a, const Datum& b) {
  const std::partial_ordering order = Compare(a, b);
  return order == std::partial_ordering::unordered ? a.index() < b.index() : std::is_lt(order);
}

bool HasFailedElsewhere(const QueueRow& row) {
  return std::ranges::count(row.progress, Progress::kFailed, &Progress::stage) > 0;
}

}  // namespace

absl::StatusOr<bool> Queue::Enrol(Taker& taker) {
  if (taker.matcher == nullptr) {
    TD_ASSIGN_OR_RETURN(taker.consumer, ConsumerNamed(taker.query.consumer));
    TD_RETURN_IF_ERROR(CheckQuery(taker.count, taker.query, settings_));
    TD_ASSIGN_OR_RETURN(taker.shape, ShapeOf(taker.query));
  }
  if (taker.matcher == nullptr || taker.schema_version != store_.schema_version())
    TD_RETURN_IF_ERROR(Bind(taker, store_));
  Consumer& consumer = consumers_[taker.consumer];
  std::list<ReadyIndex>& indexes = consumer.indexes;
  const auto found = std::ranges::find(indexes, taker.shape, &ReadyIndex::shape);
  const bool is_latest = found != indexes.end() && found == indexes.begin();
  if (found == indexes.end()) {
    indexes.emplace_front(taker.shape, taker.consumer, store_);
    if (indexes.size() > kMaxIndexesPerConsumer) indexes.pop_back();
  } else {
    indexes.splice(indexes.begin(), indexes, found);
  }
  consumer.matcher = taker.matcher;
  const bool asks_for_more = std::exchange(consumer.count, taker.count) < taker.count;
  return !is_latest || asks_for_more;
}

const ReadyIndex& Queue::IndexOf(const Taker& taker) const {
  const ReadyIndex& index = consumers_[taker.consumer].indexes.front();
  TD_DCHECK(index.shape() == taker.shape) << "a take is enrolled just before it is tried";
  return index;
}

// It may read every row, but only once the queue is finished and this take cannot be filled.
Queue::Outlook Queue::LookAhead(const Taker& taker, absl::Span<const Unit> picked) const {
  const ReadyIndex& index = IndexOf(taker);
  const bool is_grouped = taker.shape.group_by.has_value();
  // A take has at most one group of each value, so more rows of those values are of no use to it.
  absl::flat_hash_set<Datum> picked_values;
  const auto value_of = [&](RowId id, const QueueRow& row) {
    return is_grouped ? index.GroupOf(row) : Datum(id);
  };
  for (const Unit& unit : picked)
    picked_values.insert(value_of(unit[0], store_.rows().at(unit[0])));

  const int64_t enough = taker.shape.has_group_timeout ? 1 : taker.shape.group_size;
  absl::flat_hash_map<Datum, std::pair<int64_t, int64_t>> hopes;  // Pending, and pending or leased.
  Outlook outlook;
  for (const auto& [id, row] : store_.rows()) {
    const Progress::Stage stage = row.progress[taker.consumer].stage;
    if (stage != Progress::kPending && stage != Progress::kLeased) continue;
    const Facts facts = index.FactsOf(row);
    const bool is_ready = index.HasAllNeeds(row) && taker.matcher->Matches(facts);
    // What a row lacks will not come from a consumer that has given up on it.
    if (!is_ready && (!taker.matcher->MayMatch(facts) || HasFailedElsewhere(row))) continue;
    const Datum value = value_of(id, row);
    if (value == Datum(NoDatum::kOpaque) || picked_values.contains(value)) continue;
    // A row that has yet to get its group may join any.
    const int64_t needed = IsMissing(value) ? 1 : enough;
    auto& [pending, all] = hopes[value];
    outlook.may_return |= ++all >= needed;
    outlook.may_arrive |= stage == Progress::kPending && ++pending >= needed;
    if (outlook.may_arrive) break;
  }
  return outlook;
}

absl::StatusOr<std::optional<std::vector<Unit>>> Queue::PickUnits(const Taker& taker, int64_t count,
                                                                  absl::Time now,
                                                                  AtTheEnd at_the_end) const {
  if (count == 0) return std::vector<Unit>();
  const ReadyIndex& index = IndexOf(taker);
  std::vector<Unit> units = index.Pick(count, *taker.matcher, now - taker.query.group_timeout);
  if (std::ssize(units) == count) return units;
  if (!is_finished_) return std::nullopt;
  if (taker.shape.has_group_timeout) {
    // If no row lacks a column, no group can grow any more, and there is nothing to wait for.
    ConsumerCounts counts;
    index.Explain(*taker.matcher, counts);
    if (counts.lacking.empty()) units = index.Pick(count, *taker.matcher, absl::InfiniteFuture());
    if (std::ssize(units) == count) return units;
  }
  // A short batch does not wait for leases, because the taker itself may hold them.
  const Outlook outlook = LookAhead(taker, units);
  if (outlook.may_arrive ||
      (units.empty() && outlook.may_return && at_the_end == AtTheEnd::kWaitForLeases))
    return std::nullopt;
  if (!units.empty()) return units;
  return Error(Reason::kEndOfQueue, "it is finished, and no row is left for this take");
}

// Of the rows or groups that were dealt to a rank, those that it can still have whole.
std::vector<Unit> Queue::UnitsLeftOf(const Taker& taker, const Share& share) const {
  const Progress::Stage stage =
      leases_.contains(share.lease_id) ? Progress::kLeased : Progress::kPending;
  const auto is_free = [&](RowId id) {
    const auto row = store_.rows().find(id);
    return row != store_.rows().end() && row->second.progress[taker.consumer].stage == stage &&
           IndexOf(taker).HasAllNeeds(row->second);
  };
  std::vector<Unit> left;
  for (const Unit& unit : share.units) {
    if (!share.is_done && std::ranges::all_of(unit, is_free)) left.push_back(unit);
  }
  return left;
}

// Null if the step has yet to be dealt. One that a job with other arguments has left counts as
// that.
absl::StatusOr<const Queue::Batch*> Queue::BatchOf(const Taker& taker,
                                                   const WorkQuery::Part& part) const {
  const auto& batches = consumers_[taker.consumer].batches;
  const auto found = batches.find(part.step);
  if (found == batches.end()) return nullptr;
  const Batch& batch = found->second;
  if (std::ssize(batch.shares) == part.size && batch.count == taker.count &&
      batch.shape == taker.shape)
    return &batch;
  const auto is_held = [&](const Share& share) { return leases_.contains(share.lease_id); };
  if (std::ranges::none_of(batch.shares, is_held)) return nullptr;
  return Error(Reason::kInvalidValue, "step ", part.step, " is leased to ", batch.shares.size(),
               " ranks with a count of ", batch.count,
               "; all ranks must give the same count, size, columns and groups");
}

absl::StatusOr<std::optional<Queue::Picked>> Queue::PickShare(const Taker& taker,
                                                              const WorkQuery::Part& part,
                                                              absl::Time now) const {
  TD_ASSIGN_OR_RETURN(const Batch* batch, BatchOf(taker, part));
  if (batch == nullptr) {
    TD_ASSIGN_OR_RETURN(auto units, PickUnits(taker, taker.count, now));
    if (!units) return std::nullopt;
    const std::optional<NestedKey>& balance_by = taker.query.balance_by;
    Picked picked{.shares = Deal(*std::move(units), part.size, store_,
                                 balance_by ? store_.NumberOf(*balance_by) : std::nullopt)};
    picked.units = picked.shares[part.rank];
    return picked;
  }
  const Share& share = batch->shares[part.rank];
  // The rank's earlier process may have died, and then its lease will soon end.
  const auto lease = leases_.find(share.lease_id);
  if (lease != leases_.end() && !lease->second.is_reservation) return std::nullopt;
  // No take could have the rows that are kept for it, so it gets them even if some were deleted.
  std::vector<Unit> left = UnitsLeftOf(taker, share);
  if (left.size() == share.units.size() || (lease != leases_.end() && !left.empty()))
    return Picked{std::move(left)};
  // The other ranks go on with this step, and may wait for this one in a collective. So at the end
  // it gets an empty share, and neither waits for their leases nor fails.
  auto units = PickUnits(taker, std::ssize(share.units), now, AtTheEnd::kIgnoreLeases);
  if (ReasonOf(units.status()) == Reason::kEndOfQueue) return Picked();
  TD_ASSIGN_OR_RETURN(std::optional<std::vector<Unit>> others, std::move(units));
  return others ? std::optional(Picked{*std::move(others)}) : std::nullopt;
}

absl::StatusOr<std::optional<Queue::Picked>> Queue::Pick(const Taker& taker, absl::Time now) const {
  std::optional<Picked> picked;
  if (taker.query.part) {
    TD_ASSIGN_OR_RETURN(picked, PickShare(taker, *taker.query.part, now));
  } else {
    TD_ASSIGN_OR_RETURN(auto units, PickUnits(taker, taker.count, now));
    if (units) picked = Picked{*std::move(units)};
  }
  if (!picked) return picked;
  // In the order of group_by, so that values which are computed group by group fit the work's rows.
  if (taker.query.group_by) {
    std::ranges::stable_sort(picked->units, Precedes, [&](const Unit& unit) {
      return IndexOf(taker).GroupOf(store_.rows().at(unit[0]));
    });
  }
  picked->rows = RowsOf(picked->units);
  std::optional<std::vector<NestedKey>> select = taker.query.select;
  if (select && taker.query.group_by) select->push_back(*taker.query.group_by);
  picked->gather = store_.PlanGather(picked->rows, select);
  return picked;
}

std::string Queue::DescribeShortfall(const Taker& taker) const {
  if (const std::optional<WorkQuery::Part>& part = taker.query.part) {
    const Batch* batch = BatchOf(taker, *part).value_or(nullptr);
    const auto lease =
        batch != nullptr ? leases_.find(batch->shares[part->rank].lease_id) : leases_.end();
    if (lease != leases_.end() && !lease->second.is_reservation)
      return absl::StrCat("rank ", part->rank, " still holds its share of step ", part->step);
  }
  const auto& in_stage = consumers_[taker.consumer].rows_in_stage;
  ConsumerCounts counts;
  IndexOf(taker).Explain(*taker.matcher, counts);
  std::vector<std::string> facts;
  if (counts.complete_groups) {
    facts.push_back(
        absl::StrCat(*counts.complete_groups, " of ", taker.count, " groups are complete"));
  } else {
    facts.push_back(absl::StrCat(counts.ready, " of ", taker.count, " rows are ready"));
  }
  const auto add = [&](int64_t rows, std::string_view what) {
    if (rows > 0) facts.push_back(absl::StrCat(rows, " rows ", what));
  };
  for (const auto& [column, rows] : counts.lacking) add(rows, absl::StrCat("lack ", column));
  add(counts.in_incomplete_groups,
      "are ready, but in incomplete groups or in a second one of the same value");
  add(counts.unmatched, "do not meet the condition");
  add(in_stage[Progress::kLeased], "are leased");
  add(in_stage[Progress::kFailed], "have failed");
  if (size() >= settings_.max_rows.value_or(INT64_MAX)) facts.emplace_back("the queue is full");
  return absl::StrJoin(facts, "; ");
}

}  // namespace tdserve
