#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace tdserve {

// The ids of a Table's rows, which count up from the first row's without a gap.
//
// A crash loses appends whose ids clients still hold, so a restored table must skip every id that
// it might have given. To stay without a gap, its rows then move up to just below the new ones.
// They still answer to the ids that they had.
struct RowIds {
  // Ids from `first` on, for `count` rows, of which the first now has id `first_now`.
  struct Earlier {
    int64_t first = 0;
    int64_t count = 0;
    int64_t first_now = 0;

    bool operator==(const Earlier&) const = default;
  };

  // The id that the next row of a table of `rows` rows will get.
  int64_t Next(int64_t rows) const;

  // Moves the ids of the `rows` present rows up, if need be, so that the next follows them.
  void MakeWayForMore(int64_t rows);

  void DropFront(int64_t count);

  // The position of the row with an id below Next(rows), unless that row has gone.
  std::optional<int64_t> RowOf(int64_t id, int64_t rows) const;

  bool operator==(const RowIds&) const = default;

  int64_t first = 0;
  int64_t min_next = 0;  // No new row gets a lower id.
  std::vector<Earlier> earlier;
};

}  // namespace tdserve
