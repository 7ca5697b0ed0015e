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

}  // namespace

Sections::Stamp Sections::NewStamp() {
  static std::atomic<uint64_t> last = 0;
  return {++last, 0};
}

void Sections::PushBack(Stamp stamp, int64_t rows, int64_t weight) {
  const int64_t position = sections_.empty() ? 0 : sections_.back().position + sections_.back().end;
  sections_.PushBack({.stamp = stamp, .end = rows, .weight = weight, .position = position});
}

void Sections::Add(const TensorDict& td, Stamp stamp) {
  last_may_grow_ = false;
  const int64_t rows = RowCount(td);
  if (rows == 0) return;
  const Value whole = td;
  const int64_t weight = WeightOfRows(whole, 0, rows);
  const int64_t planned = PlannedWeight(whole);
  // The margin keeps a section that was saved and restored from being cut again.
  const int64_t count = weight <= 2 * planned ? 1 : std::min(rows, (weight / planned) + 1);
  if (count == 1) return PushBack(stamp, rows, weight);
  for (int64_t i = 0; i < count; ++i)
    PushBack({stamp.first, i + 1}, (rows / count) + (i < rows % count ? 1 : 0), weight / count);
}

void Sections::Append(const TensorDict& td) {
  const Value whole = td;
  const int64_t weight = WeightOfRows(whole, 0, RowCount(td));
  if (last_may_grow_ && !sections_.empty() &&
      sections_.back().weight + weight <= PlannedWeight(whole)) {
    Section last = sections_.back();
    last.end += RowCount(td);
    last.weight += weight;
    return sections_.Set(size() - 1, last);
  }
  Add(td, NewStamp());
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

void Sections::MarkChanged(absl::Span<const RowMove> moves) {
  const int64_t first = sections_.front().position + sections_.front().begin;
  int64_t marked_up_to = 0;
  for (const RowMove& move : moves) {
    if (move.to < marked_up_to) continue;
    const int64_t index = IndexOf(move.to);
    Section section = sections_[index];
    section.stamp = NewStamp();
    sections_.Set(index, section);
    marked_up_to = section.position + section.end - first;
  }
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
