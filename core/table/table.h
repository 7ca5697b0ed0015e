#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <absl/functional/function_ref.h>

#include "core/ops/view.h"
#include "core/table/column_set.h"
#include "core/table/reconcile.h"
#include "core/table/row_ids.h"
#include "core/table/sections.h"

namespace tdserve {

// What a client says about the rows that it appends.
struct AppendHints {
  InferredKeys inferred;
  // Whether a non-tensor value that the first rows share stays one value.
  bool keep_shared = false;
};

// A tensordict whose rows can be added, dropped and overwritten at the cost of those rows alone:
// what a server keeps under a name.
//
// It starts whole, as the one TensorDict that it was given. The first change to its rows turns that
// into a Column for each entry, without copying a tensor. Reading gives the same results either
// way.
//
// A copy takes constant time, and no change to a table is ever seen by its copies, so any number of
// threads may read them. They do share the room in which appends land. So of all copies only one
// may be appended to, and Share() gives one that may be as well. A call that fails changes nothing.
class Table {
 public:
  struct Sampling {
    int64_t count = 0;
    bool replacement = true;
    uint64_t seed = 0;
  };
  struct Sampled {
    TensorDict rows;
    std::vector<int64_t> ids;  // Empty unless the table has ids.
  };
  // What a checkpoint has of one section.
  struct Saved {
    TensorDict td;
    int64_t dropped_rows = 0;  // At its start.
    Sections::Stamp stamp;
  };
  // Which tensors Join leaves in pieces.
  enum class InPieces : uint8_t { kAll, kDense };
  // Moves entries between keys. It gets the table and the operand, or both without their rows.
  using KeyOperation = ColumnSet::KeyOperation;

  Table() : Table(TensorDict()) {}
  explicit Table(TensorDict td);

  // The rows of `sections`, of which there is at least one. kMalformed if their keys differ.
  static absl::StatusOr<Table> Restore(absl::Span<const Saved> sections, RowIds ids,
                                       std::optional<int64_t> max_rows);

  // 0 without a batch dimension, or if the members of a lazy stack differ in it.
  int64_t rows() const { return is_whole() ? RowCount(whole_) : columns().rows; }

  // Unset for a view that picked rows.
  const std::optional<RowIds>& ids() const { return ids_; }
  void set_ids(RowIds ids) { ids_ = std::move(ids); }
  int64_t next_id() const { return ids_ ? ids_->Next(rows()) : rows(); }

  std::optional<int64_t> max_rows() const { return max_rows_; }
  void set_max_rows(int64_t max_rows) { max_rows_ = max_rows; }  // At least rows().
  std::optional<c10::Device> device() const { return form().device(); }
  bool is_whole() const { return by_column_ == nullptr; }
  const ColumnSet& columns() const { return by_column_->set; }  // Unless it is whole.
  bool has_lazy_stack() const {
    return is_whole() ? HasLazyStack(whole_) : columns().has_lazy_stack;
  }

  // kIncompatible, saying that it cannot `verb` it, unless it has a number of rows.
  absl::Status CheckHasRows(std::string_view verb) const;

  // kIndexOutOfRange for an id that no row has had yet.
  absl::Status CheckWereGiven(absl::Span<const int64_t> ids) const;

  // Reading; in table.cc.

  // The same rows and ids in the same storage, without a bound.
  Table Share() const;

  // As ApplyView.
  absl::StatusOr<Table> View(absl::Span<const ViewStep> steps, const Demand& demand) const;

  // As one TensorDict, copying the leaves in demand whose rows do not lie together. For `pieces`,
  // see JoinOptions.
  absl::StatusOr<TensorDict> Join(const Demand& demand, Pieces* pieces = nullptr,
                                  InPieces which = InPieces::kAll) const;

  // With the right kind, batch size, names and device, and perhaps no entries.
  absl::StatusOr<TensorDict> Header() const;

  // With the right keys and kinds, and perhaps no rows.
  absl::StatusOr<TensorDict> Outline() const;

  absl::StatusOr<std::vector<EntryInfo>> Describe() const;
  int64_t TensorBytes() const;
  // With those of dropped and overwritten rows that it still holds. Takes time for each value.
  int64_t NonTensorBytes() const;
  absl::StatusOr<Grouped> GroupBy(const NestedKey& key) const;

  // Calls `visit` with each allocation that its tensors hold, perhaps more than once.
  void VisitStorages(absl::FunctionRef<void(const c10::Storage&)> visit) const;

  // Uniformly, from the view that `steps` make. A seed picks the same rows everywhere, and the cost
  // follows the count.
  absl::StatusOr<Sampled> Sample(const Sampling& sampling,
                                 absl::Span<const ViewStep> steps = {}) const;

  // `operand`, if any, has as many rows as this, unless this is whole. The outcomes keep the ids.
  absl::StatusOr<std::vector<Table>> Map(KeyOperation operation,
                                         const Table* operand = nullptr) const;

  // At least one section, in order. A table whose rows cannot be changed is a single one.
  std::vector<Sections::Section> ListSections() const;
  // The `count` rows from `start` on, or the table itself if that is all of them.
  absl::StatusOr<TensorDict> ReadRows(int64_t start, int64_t count) const;

  // Changing; in table_append.cc and table_write.cc.

  // As Map, and this becomes the last outcome, which is not returned.
  absl::StatusOr<std::vector<Table>> MapInPlace(KeyOperation operation,
                                                const Table* operand = nullptr);

  // Adds rows, whose storage it may keep, and then drops the oldest down to the bound, which stays
  // until another is given. kIncompatible, naming the key, unless they have the stored keys,
  // dtypes and trailing shapes, or can be reconciled with those.
  absl::Status Append(const TensorDict& given, std::optional<int64_t> max_rows,
                      const AppendHints& hints = {});

  // Removes and returns the first `count` rows, which must exist.
  absl::StatusOr<Table> TakeFront(int64_t count);

  // Overwrites, in these rows, the entries that `values` has, whose storage it may keep.
  absl::Status SetRows(const RowIndex& index, const TensorDict& values,
                       const InferredKeys& inferred = {});

  // Likewise by id. Returns the number of ids whose rows have gone.
  absl::StatusOr<int64_t> UpdateRows(absl::Span<const int64_t> ids, const TensorDict& values,
                                     const InferredKeys& inferred = {});

  // Takes one step towards freeing what dropped and overwritten rows hold, and returns whether to
  // call it again. The rows stay the same. Call it after each change, once the table from before is
  // gone: a step needs room for a few blocks, and frees as much when its own earlier copy goes.
  bool Compact();

  // Gives up the room that was made for later appends. The rows stay the same.
  void FreeSpareRoom();

 private:
  struct ByColumn {
    ColumnSet set;
    Sections sections;
  };

  // The whole tensordict, or the schema.
  const TensorDict& form() const {
    return is_whole() ? whole_ : columns().schema.get<TensorDict>();
  }

  // In table.cc.
  absl::StatusOr<ByColumn> ToColumns() const;
  Table With(ByColumn content) const;
  Table Sliced(int64_t start, int64_t count) const;
  absl::StatusOr<TensorDict> JoinWanted(const LeafFilter& wanted, Pieces* pieces = nullptr,
                                        InPieces which = InPieces::kAll) const;
  absl::StatusOr<TensorDict> Gather(Rows& rows, const LeafFilter& wanted) const;
  absl::StatusOr<Table> PickRows(const RowIndex& index, const LeafFilter& wanted) const;
  absl::StatusOr<Table> ViewOfLazy(absl::Span<const ViewStep> steps, const Demand& demand) const;
  absl::StatusOr<TensorDict> Rearrange(const BatchStep& step, const LeafFilter& wanted) const;
  void Replace(ByColumn content);

  // In table_write.cc.
  absl::StatusOr<TensorDict> NarrowFloats(const TensorDict& values,
                                          const InferredKeys& inferred) const;
  absl::Status WriteRows(std::vector<RowMove> moves, int64_t value_rows, const TensorDict& values,
                         const InferredKeys& inferred);

  // Exactly one of these two holds the rows. A table without rows is whole.
  TensorDict whole_;
  std::shared_ptr<const ByColumn> by_column_;
  Sections::Stamp stamp_ = Sections::NewStamp();  // Of `whole_`.

  std::optional<RowIds> ids_ = RowIds();
  std::optional<int64_t> max_rows_;
};

}  // namespace tdserve
