#include "core/table/row_ids.h"

#include <algorithm>

namespace tdserve {

int64_t RowIds::Next(int64_t rows) const { return std::max(first + rows, min_next); }

void RowIds::MakeWayForMore(int64_t rows) {
  const int64_t shift = Next(rows) - (first + rows);
  if (shift == 0) return;
  if (rows > 0) earlier.push_back({first, rows, first});
  for (Earlier& range : earlier) range.first_now += shift;
  first += shift;
}

void RowIds::DropFront(int64_t count) {
  first += count;
  std::erase_if(earlier,
                [&](const Earlier& range) { return range.first_now + range.count <= first; });
}

std::optional<int64_t> RowIds::RowOf(int64_t id, int64_t rows) const {
  int64_t row = id - first;
  for (const Earlier& range : earlier) {
    if (range.first <= id && id < range.first + range.count)
      row = range.first_now + (id - range.first) - first;
  }
  return row >= 0 && row < rows ? std::optional(row) : std::nullopt;
}

}  // namespace tdserve
