#include "core/queue/ready_index.h"

#include <algorithm>

#include "core/base/check.h"

namespace tdserve {
namespace {

constexpr size_t kMaxLackingListed = 8;

int64_t CountMatches(const Signature& signature, const Matcher& matcher) {
  int64_t matches = 0;
  for (const auto& [facts, rows] : signature) matches += matcher.Matches(facts) ? rows : 0;
  return matches;
}

}  // namespace

std::vector<RowId> RowsOf(absl::Span<const Unit> units) {
  std::vector<RowId> rows;
  for (const Unit& unit : units) rows.insert(rows.end(), unit.begin(), unit.end());
  return rows;
}

ReadyIndex::ReadyIndex(IndexShape shape, size_t consumer, const RowStore& store)
    : shape_(std::move(shape)),
      consumer_(consumer),
      facts_(shape_.probes, store),
      lacking_(shape_.needs.size()) {
  FindColumns(store);
  for (const auto& [id, row] : store.rows()) Add(id, row);
  Refile();
}

void ReadyIndex::FindColumns(const RowStore& store) {
  needed_columns_.clear();
  for (const NestedKey& key : shape_.needs) needed_columns_.push_back(store.NumbersUnder(key));
  facts_ = FactReader(shape_.probes, store);
  if (shape_.group_by) group_column_ = store.NumberOf(*shape_.group_by);
}

bool ReadyIndex::HasAllNeeds(const QueueRow& row) const {
  return std::ranges::all_of(needed_columns_, [&](const auto& any) { return row.HasAny(any); });
}

void ReadyIndex::Note(RowId id, const QueueRow& row, int sign) {
  const Progress::Stage stage = row.progress[consumer_].stage;
  if (stage != Progress::kPending && stage != Progress::kLeased) return;
  bool is_ready = stage == Progress::kPending;
  for (size_t need = 0; stage == Progress::kPending && need < lacking_.size(); ++need) {
    if (row.HasAny(needed_columns_[need])) continue;
    lacking_[need] += sign;
    is_ready = false;
  }
  Facts facts;
  if (is_ready) {
    facts = facts_.Read(row);
    const auto alike = rows_by_facts_.try_emplace(facts).first;
    alike->second += sign;
    if (alike->second == 0) rows_by_facts_.erase(alike);
  }
  if (shape_.group_by) return NoteInGroup(id, row, sign, is_ready ? &facts : nullptr);
  if (!is_ready) return;
  const auto shelf = by_age_.ShelfOf({{std::move(facts), 1}});
  sign > 0 ? by_age_.Insert(shelf, {0, id}, nullptr) : by_age_.Erase(shelf, {0, id});
}

// `facts` is null unless the row is ready.
void ReadyIndex::NoteInGroup(RowId id, const QueueRow& row, int sign, const Facts* facts) {
  Datum value = GroupOf(row);
  // A null or a NaN equals nothing, so such a row is in no group.
  if (std::holds_alternative<NoDatum>(value)) return;
  Group& group = groups_[value];
  if (!std::exchange(group.has_changed, true)) changed_groups_.push_back(std::move(value));
  full_group_count_ -= group.unacknowledged >= shape_.group_size ? 1 : 0;
  group.unacknowledged += sign;
  full_group_count_ += group.unacknowledged >= shape_.group_size ? 1 : 0;
  if (facts == nullptr) return;
  absl::btree_set<RowId>& alike = group.ready[*facts];
  if (sign > 0) {
    alike.insert(id);
    if (shape_.has_group_timeout) group.ready_since.insert(row.written_at);
    return;
  }
  alike.erase(id);
  if (alike.empty()) group.ready.erase(*facts);
  if (shape_.has_group_timeout) group.ready_since.erase(group.ready_since.find(row.written_at));
}

void ReadyIndex::File(Group& group) {
  Signature signature;
  int64_t rows = 0;
  RowId oldest = INT64_MAX;
  for (const auto& [facts, alike] : group.ready) {
    rows += signature.emplace_back(facts, std::min(std::ssize(alike), shape_.group_size)).second;
    oldest = std::min(oldest, *alike.begin());
  }
  const auto file = [&](GroupShelves& shelves, int64_t order) {
    const std::pair filed(shelves.ShelfOf(signature), GroupShelves::Place(order, oldest));
    shelves.Insert(filed.first, filed.second, &group);
    return filed;
  };
  if (rows >= shape_.group_size) group.by_age = file(by_age_, 0);
  if (!group.ready_since.empty())
    group.by_time = file(by_time_, absl::ToUnixMicros(*group.ready_since.begin()));
}

void ReadyIndex::Refile() {
  // All come off the shelves first, because a row that has moved may be the oldest of two.
  for (const Datum& value : changed_groups_) {
    Group& group = groups_.at(value);
    if (const Filed filed = std::exchange(group.by_age, {}))
      by_age_.Erase(filed->first, filed->second);
    if (const Filed filed = std::exchange(group.by_time, {}))
      by_time_.Erase(filed->first, filed->second);
  }
  for (const Datum& value : std::exchange(changed_groups_, {})) {
    Group& group = groups_.at(value);
    group.has_changed = false;
    File(group);
    TD_DCHECK(group.unacknowledged > 0 || group.ready.empty()) << "a ready row is unacknowledged";
    if (group.unacknowledged == 0) groups_.erase(value);
  }
  if (groups_.capacity() > 1024 + (8 * groups_.size())) groups_.rehash(0);
}

std::vector<Unit> ReadyIndex::Pick(int64_t count, const Matcher& matcher,
                                   absl::Time overdue) const {
  GroupShelves::Items found = by_age_.First(count, [&](const Signature& signature) {
    return CountMatches(signature, matcher) >= shape_.group_size;
  });
  const auto has_any = [&](const Signature& signature) {
    return CountMatches(signature, matcher) > 0;
  };
  for (const auto& [place, group] : by_time_.First(count, has_any, absl::ToUnixMicros(overdue)))
    found.emplace(GroupShelves::Place(0, place.second), group);

  std::vector<Unit> units;
  for (const auto& [place, group] : found) {
    if (std::ssize(units) == count) break;
    Unit& unit = units.emplace_back();
    if (group == nullptr) {
      unit.push_back(place.second);
      continue;
    }
    for (const auto& [facts, alike] : group->ready) {
      if (matcher.Matches(facts))
        std::copy_n(alike.begin(), std::min(std::ssize(alike), shape_.group_size),
                    std::back_inserter(unit));
    }
    std::ranges::sort(unit);
    unit.resize(std::min(std::ssize(unit), shape_.group_size));
  }
  return units;
}

void ReadyIndex::Explain(const Matcher& matcher, ConsumerCounts& counts) const {
  counts.ready = 0;
  for (const auto& [facts, rows] : rows_by_facts_)
    (matcher.Matches(facts) ? counts.ready : counts.unmatched) += rows;
  if (shape_.group_by) {
    counts.complete_groups = by_age_.Count([&](const Signature& signature) {
      return CountMatches(signature, matcher) >= shape_.group_size;
    });
    counts.in_incomplete_groups = counts.ready - (*counts.complete_groups * shape_.group_size);
  }
  for (size_t need = 0; need < lacking_.size(); ++need) {
    if (lacking_[need] > 0) counts.lacking.push_back({shape_.needs[need], lacking_[need]});
  }
  // Or the rows would seem to fail a condition that they cannot yet be tested for.
  for (size_t probe = 0; probe < shape_.probes.size(); ++probe) {
    int64_t lacking = 0;
    for (const auto& [facts, rows] : rows_by_facts_)
      lacking +=
          IsMissing(facts[probe]) && !matcher.Matches(facts) && matcher.MayMatch(facts) ? rows : 0;
    const NestedKey& key = shape_.probes[probe].key;
    if (lacking > 0 &&
        std::ranges::count(counts.lacking, key, &ConsumerCounts::Lacking::column) == 0)
      counts.lacking.push_back({key, lacking});
  }
  std::ranges::stable_sort(counts.lacking, std::greater(), &ConsumerCounts::Lacking::rows);
  counts.lacking.resize(std::min(counts.lacking.size(), kMaxLackingListed));
}

int64_t ReadyIndex::RowsLackedBy(const Datum& group) const {
  const auto found = groups_.find(group);
  const int64_t begun =
      found == groups_.end() ? 0 : found->second.unacknowledged % shape_.group_size;
  return begun == 0 ? 0 : shape_.group_size - begun;
}

}  // namespace tdserve
