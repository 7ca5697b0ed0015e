#include "core/table/sections.h"

#include <algorithm>
#include <atomic>
#include <ranges>

#include "core/table/column_set.h"

namespace tdserve {
namespace {

// Each section is a file, with a header for every column; so a wide table gets larger ones.
constexpr int64_t kSectionBytes = int64_t{4} << 20;
constexpr int64_t kSectionBytesPerColumn = int64_t{64} << 10;

int64_t PlannedWeight(const Value& td) {
  return std::max(kSectionBytes, kSectionBytesPerColumn * std::ssize(ColumnsOf(td)));
}

bool IsHeavy(const Sections::Section& section, int64_t planned_weight) {
  return section.weight > 4 * planned_weight && section.rows() > 1;
}

}  // namespace

Sections::Stamp Sections::NewStamp() {
  static std::atomic<uint64_t> last = 0;
  return {++last, 0};
}

void Sections::PushBack(Stamp stamp, int64_t rows, int64_t weight) {
  const int64_t position = sections_.empty() ? 0 : sections_.back().position + sections_.back().end;
  sections_.PushBack({.stamp = stamp, .end = rows, .weight = weight, .position = position});
}

void Sections::AddRows(Stamp stamp, int64_t rows, int64_t weight) {
  if (rows == 0) return;
  // The margin keeps a section that was saved and restored from being cut again.
  const int64_t count =
      weight <= 2 * planned_weight_ ? 1 : std::min(rows, (weight / planned_weight_) + 1);
  if (count == 1) return PushBack(stamp, rows, weight);
  for (int64_t i = 0; i < count; ++i)
    PushBack({stamp.first, i + 1}, (rows / count) + (i < rows % count ? 1 : 0), weight / count);
}

void Sections::Add(const TensorDict& td, Stamp stamp) {
  last_may_grow_ = false;
  planned_weight_ = PlannedWeight(td);
  AddRows(stamp, RowCount(td), WeightOfRows(td, 0, RowCount(td)));
}

void Sections::Append(const TensorDict& td, int64_t weight) {
  planned_weight_ = PlannedWeight(td);
  if (last_may_grow_ && !sections_.empty() && sections_.back().weight + weight <= planned_weight_) {
    Section last = sections_.back();
    last.end += RowCount(td);
    last.weight += weight;
    return sections_.Set(size() - 1, last);
  }
  AddRows(NewStamp(), RowCount(td), weight);
  last_may_grow_ = true;
}

void Sections::DropFront(int64_t count) {
  for (; !sections_.empty() && sections_.front().rows() <= count; sections_.PopFront())
    count -= sections_.front().rows();
  if (count == 0) return;
  Section first = sections_.front();
  first.begin += count;
  sections_.Set(0, first);
}

int64_t Sections::IndexOf(int64_t row) const {
  const int64_t position = sections_.front().position + sections_.front().begin + row;
  return *std::ranges::partition_point(std::views::iota(int64_t{0}, size()), [&](int64_t index) {
    return sections_[index].position + sections_[index].end <= position;
  });
}

Sections Sections::Slice(int64_t start, int64_t count) const {
  Sections slice;
  slice.planned_weight_ = planned_weight_;
  if (count == 0) return slice;
  const int64_t first = sections_.front().position + sections_.front().begin + start;
  for (int64_t i = IndexOf(start), last = IndexOf(start + count - 1); i <= last; ++i) {
    Section section = sections_[i];
    section.begin = std::max(section.begin, first - section.position);
    section.end = std::min(section.end, first + count - section.position);
    slice.sections_.PushBack(section);
  }
  return slice;
}

void Sections::MarkChanged(absl::Span<const RowMove> moves, int64_t row_weight, Weigh weigh) {
  const int64_t first = sections_.front().position + sections_.front().begin;
  bool may_be_heavy = false;
  for (const auto* next = moves.begin(); next != moves.end();) {
    const int64_t index = IndexOf(next->to);
    Section section = sections_[index];
    const auto* const stop = std::ranges::lower_bound(
        next, moves.end(), section.position + section.end - first, {}, &RowMove::to);
    section.stamp = NewStamp();
    section.weight += (stop - next) * row_weight;  // As if the old rows had weighed nothing.
    may_be_heavy |= IsHeavy(section, planned_weight_);
    sections_.Set(index, section);
    next = stop;
  }
  if (may_be_heavy) CutHeavyOnes(weigh);
}

void Sections::CutHeavyOnes(Weigh weigh) {
  const SharedList<Section> all = std::exchange(sections_, {});
  int64_t start = 0;
  for (int64_t i = 0; i < all.size(); start += all[i++].rows()) {
    Section section = all[i];
    if (IsHeavy(section, planned_weight_)) {
      AddRows(NewStamp(), section.rows(), weigh(start, section.rows()));
      continue;
    }
    section.position =
        sections_.empty() ? 0 : sections_.back().position + sections_.back().end - section.begin;
    sections_.PushBack(section);
  }
}

void Sections::CutAgain(int64_t weight) {
  const int64_t rows = sections_.back().position + sections_.back().end -
                       (sections_.front().position + sections_.front().begin);
  sections_ = {};
  AddRows(NewStamp(), rows, weight);
}

void Sections::MarkAllChanged() {
  const uint64_t number = NewStamp().first;
  for (int64_t i = 0; i < size(); ++i) {
    Section section = sections_[i];
    section.stamp = {number, i};
    sections_.Set(i, section);
  }
}

}  // namespace tdserve
