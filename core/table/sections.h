#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>

#include "core/base/shared_list.h"
#include "core/table/column.h"

namespace tdserve {

// Says which stretches of a Table's rows have changed, so that a checkpoint saves only those. It
// holds no data. Copies are cheap, and may be used on different threads.
class Sections {
 public:
  // Sections with equal stamps agree in every row that both have.
  using Stamp = std::pair<uint64_t, int64_t>;

  // Rows `begin` up to `end` of all that has had this stamp.
  struct Section {
    int64_t rows() const { return end - begin; }

    Stamp stamp;
    int64_t begin = 0;
    int64_t end = 0;
    int64_t weight = 0;    // About its bytes, with those of the rows before `begin`.
    int64_t position = 0;  // Of its row 0, among all rows that the table has had.
  };

  static Stamp NewStamp();

  int64_t size() const { return sections_.size(); }
  const Section& operator[](int64_t index) const { return sections_[index]; }

  // Adds the rows of `td`, which is stacked by row, under `stamp`. If they are too many for one
  // section, the stamps follow from it, so they come out the same each time.
  void Add(const TensorDict& td, Stamp stamp);

  // Adds them, with that weight, to the last section if it may grow and has room.
  void Append(const TensorDict& td, int64_t weight);

  // Keeps this copy's last section from growing, since another copy's may grow otherwise.
  void CloseLast() { last_may_grow_ = false; }

  void DropFront(int64_t count);
  Sections Slice(int64_t start, int64_t count) const;

  // Gives the weight of `count` of the table's rows from `start` on.
  using Weigh = absl::FunctionRef<int64_t(int64_t start, int64_t count)>;

  // Gives new stamps to the sections that have these rows, which rise and now weigh about
  // `row_weight` each. A section that may have grown too heavy is weighed, and cut if it has.
  void MarkChanged(absl::Span<const RowMove> moves, int64_t row_weight, Weigh weigh);
  void MarkAllChanged();

  // Likewise, and cuts them anew for this weight of all rows.
  void CutAgain(int64_t weight);

 private:
  int64_t IndexOf(int64_t row) const;
  void PushBack(Stamp stamp, int64_t rows, int64_t weight);
  void AddRows(Stamp stamp, int64_t rows, int64_t weight);
  void CutHeavyOnes(Weigh weigh);

  int64_t planned_weight_ = 0;  // Of a section.
  SharedList<Section> sections_;
  bool last_may_grow_ = false;
};

}  // namespace tdserve
