// Reading a Table.

#include "core/table/table.h"

#include <algorithm>
#include <random>

#include "core/base/check.h"
#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/ops/get.h"
#include "core/ops/group_by.h"
#include "core/table/conform.h"

namespace tdserve {
namespace {

// The standard fixes this engine's output, but not that of its distributions.
int64_t UniformBelow(int64_t bound, std::mt19937_64& random) {
  const auto range = static_cast<uint64_t>(bound);
  const uint64_t biased = -range % range;
  uint64_t drawn = random();
  while (drawn < biased) drawn = random();
  return static_cast<int64_t>(drawn % range);
}

void Draw(const Table::Sampling& sampling, int64_t rows, int64_t* picks) {
  std::mt19937_64 random(sampling.seed);
  // The first steps of a Fisher-Yates shuffle, remembering only the places that it disturbed.
  absl::flat_hash_map<int64_t, int64_t> moved;
  const auto at = [&](int64_t place) {
    const auto found = moved.find(place);
    return found == moved.end() ? place : found->second;
  };
  for (int64_t i = 0; i < sampling.count; ++i) {
    if (sampling.replacement) {
      picks[i] = UniformBelow(rows, random);
      continue;
    }
    const int64_t place = i + UniformBelow(rows - i, random);
    picks[i] = at(place);
    moved.insert_or_assign(place, at(i));
  }
}

void VisitStoragesOf(const Value& value, absl::FunctionRef<void(const c10::Storage&)> visit) {
  if (const auto* td = value.get_if<TensorDict>()) {
    for (const TensorDict& member : td->members()) VisitStoragesOf(member, visit);
    for (const auto& item : EntriesOf(*td).items()) VisitStoragesOf(item.value, visit);
  }
  if (!IsTensor(value.kind())) return;
  const c10::Storage* storage = &DataOf(value).storage();
  while (const Slab* slab = Slab::Behind(*storage)) storage = &slab->storage();
  visit(*storage);
  if (const auto* jagged = value.get_if<JaggedTensor>()) visit(jagged->offsets().storage());
}

}  // namespace

Table::Table(TensorDict td) : whole_(std::move(td)) { whole_.Unlock(); }

absl::StatusOr<Table> Table::Restore(absl::Span<const Saved> sections, RowIds ids,
                                     std::optional<int64_t> max_rows) {
  const Saved& first = sections.front();
  Table table(first.td);
  table.stamp_ = first.stamp;
  table.ids_ = std::move(ids);
  table.max_rows_ = max_rows;
  if (sections.size() == 1 && first.dropped_rows == 0) return table;

  TD_RETURN_IF_ERROR(table.CheckHasRows("restore the sections of"));
  TD_RETURN_IF_ERROR(CheckStackedByRow(first.td));
  TD_ASSIGN_OR_RETURN(ByColumn content, table.ToColumns());
  for (const Saved& section : sections.subspan(1)) {
    if (section.dropped_rows > 0) return Malformed("only its first part may have dropped rows");
    TD_ASSIGN_OR_RETURN(const Value like, WithoutRows(section.td));
    const TensorDict& schema = content.set.schema.get<TensorDict>();
    if (like.get<TensorDict>().is_lazy_stack() != schema.is_lazy_stack() ||
        ColumnsOf(like).size() != content.set.columns.size() ||
        !Conform(like.get<TensorDict>(), schema).ok()) {
      return Malformed("its parts differ in their keys");
    }
    TD_RETURN_IF_ERROR(content.set.Adopt(section.td));
    content.sections.Add(section.td, section.stamp);
  }
  const int64_t dropped = std::min(first.dropped_rows, RowCount(first.td));
  for (Column& column : content.set.columns) column.DropFront(dropped);
  content.set.rows -= dropped;
  content.sections.DropFront(dropped);
  table.Replace(std::move(content));
  return table;
}

absl::Status Table::CheckHasRows(std::string_view verb) const {
  const Shape& batch_size = form().batch_size();
  if (!batch_size.empty() && batch_size[0] != kRagged) return absl::OkStatus();
  return Error(Reason::kIncompatible, "cannot ", verb, " a tensordict ",
               batch_size.empty() ? "without a batch dimension; give it a batch size"
                                  : "whose members differ in their number of rows");
}

absl::Status Table::CheckWereGiven(absl::Span<const int64_t> ids) const {
  const int64_t next = next_id();
  for (const int64_t id : ids) {
    if (id < 0 || id >= next)
      return Error(Reason::kIndexOutOfRange, "no row has had id ", id, "; the next will have ",
                   next);
  }
  return absl::OkStatus();
}

// For a table that has rows and is stacked by row.
absl::StatusOr<Table::ByColumn> Table::ToColumns() const {
  if (!is_whole()) return *by_column_;
  ByColumn content;
  TD_ASSIGN_OR_RETURN(content.set, ColumnSet::Like(whole_));
  TD_RETURN_IF_ERROR(CatchErrors([&] { return content.set.Adopt(whole_); }));
  content.sections.Add(whole_, stamp_);
  return content;
}

void Table::Replace(ByColumn content) {
  if (InvariantsAreChecked()) {
    int64_t section_rows = 0;
    for (int64_t i = 0; i < content.sections.size(); ++i)
      section_rows += content.sections[i].rows();
    TD_DCHECK(section_rows == content.set.rows) << "each row is in one section";
    for (const Column& column : content.set.columns) {
      TD_DCHECK(column.size() == content.set.rows) << "each column has every row";
      column.CheckInvariants();
    }
  }
  if (content.set.rows > 0) {
    whole_ = {};
    by_column_ = std::make_shared<const ByColumn>(std::move(content));
    return;
  }
  whole_ = content.set.schema.get<TensorDict>();
  by_column_ = nullptr;
  stamp_ = Sections::NewStamp();
}

Table Table::With(ByColumn content) const {
  Table table = *this;
  table.Replace(std::move(content));
  return table;
}

Table Table::Sliced(int64_t start, int64_t count) const {
  Table slice = With({columns().Slice(start, count), by_column_->sections.Slice(start, count)});
  if (slice.ids_) slice.ids_->DropFront(start);
  return slice;
}

Table Table::Share() const {
  Table shared = *this;
  shared.max_rows_.reset();
  shared.ids_ = ids_.value_or(RowIds());
  if (is_whole()) return shared;
  ByColumn content = *by_column_;
  for (Column& column : content.set.columns) column.CloseLastBlock();
  content.sections.CloseLast();
  shared.Replace(std::move(content));
  return shared;
}

absl::StatusOr<TensorDict> Table::JoinWanted(const LeafFilter& wanted, Pieces* pieces,
                                             InPieces which) const {
  return columns().Assemble(rows(), [&](const Column& column, Path path) {
    const bool in_pieces = which == InPieces::kAll || column.model().kind() == Kind::kTensor;
    return column.Join(!wanted || wanted(path), in_pieces ? pieces : nullptr);
  });
}

absl::StatusOr<TensorDict> Table::Join(const Demand& demand, Pieces* pieces, InPieces which) const {
  if (is_whole()) return whole_;
  TD_ASSIGN_OR_RETURN(const LeafFilter wanted, FilterFor({}, demand));
  return JoinWanted(wanted, pieces, which);
}

absl::StatusOr<TensorDict> Table::Gather(Rows& rows, const LeafFilter& wanted) const {
  if (is_whole()) return TakeRows(whole_, rows, wanted);
  if (Rows none(Rows::Range{0, 0, 1}); rows.size() == 0) {
    // Only a member can say which keys a lazy stack has.
    TD_ASSIGN_OR_RETURN(const TensorDict first_row, ReadRows(0, 1));
    return TakeRows(first_row, none);
  }
  TD_RETURN_IF_ERROR(CountElements(WithRows(form().batch_size(), rows.size())).status());
  return CatchErrors([&]() -> absl::StatusOr<TensorDict> {
    const c10::IntArrayRef list = rows.OnHost();
    RowGather gather;
    auto gathered = columns().Assemble(rows.size(), [&](const Column& column, Path path) {
      return column.Gather(list, !wanted || wanted(path), gather);
    });
    if (gathered.ok()) gather.Flush();
    return gathered;
  });
}

absl::StatusOr<Table> Table::PickRows(const RowIndex& index, const LeafFilter& wanted) const {
  TD_ASSIGN_OR_RETURN(Rows picked, Rows::Resolve(index, rows()));
  const std::optional<Rows::Range>& range = picked.range();
  if (!range || range->step > 1 || range->count == 0) {
    TD_ASSIGN_OR_RETURN(TensorDict gathered, Gather(picked, wanted));
    return Table(std::move(gathered));
  }
  if (!std::holds_alternative<int64_t>(index.variant())) return Sliced(range->start, range->count);
  TD_ASSIGN_OR_RETURN(const TensorDict one_row, ReadRows(range->start, 1));
  TD_ASSIGN_OR_RETURN(TensorDict row, one_row.Index(0));
  return Table(std::move(row));
}

// For steps that do not start with a RowIndex. Which keys a stack has depends on all its members,
// so they are joined, unless they are known to be alike and the rows can be picked first.
absl::StatusOr<Table> Table::ViewOfLazy(absl::Span<const ViewStep> steps,
                                        const Demand& demand) const {
  const auto* pick = std::ranges::find_if(steps, PicksRows);
  if (pick != steps.end() && std::holds_alternative<RowIndex>(*pick) &&
      std::ranges::all_of(columns().columns, &Column::members_are_alike)) {
    std::vector<ViewStep> others(steps.begin(), steps.end());
    others.erase(others.begin() + (pick - steps.begin()));
    const auto& index = std::get<RowIndex>(*pick);
    TD_ASSIGN_OR_RETURN(const LeafFilter wanted, FilterFor(others, demand));
    // A bad row, or none, takes the plain way, which reports a bad key first.
    const absl::StatusOr<Table> picked = PickRows(index, wanted);
    if (picked.ok() && (picked->rows() > 0 || std::holds_alternative<int64_t>(index.variant())))
      return picked->View(others, demand);
  }
  TD_ASSIGN_OR_RETURN(const LeafFilter wanted, FilterFor(steps, demand));
  TD_ASSIGN_OR_RETURN(TensorDict joined, JoinWanted(wanted));
  return Table(std::move(joined)).View(steps, demand);
}

// For a table that is kept by column, and has no lazy stack.
absl::StatusOr<TensorDict> Table::Rearrange(const BatchStep& step, const LeafFilter& wanted) const {
  const auto* along = std::get_if<AlongStep>(&step);
  if (along == nullptr || along->dim == 0 || along->dim == -form().batch_dims()) {
    TD_ASSIGN_OR_RETURN(const TensorDict joined, JoinWanted(wanted));
    return ApplyBatchStep(joined, step, wanted);
  }
  // Section by section, so that the last step of each episode needs no room for a copy of them all.
  std::vector<TensorDict> parts;
  std::vector<RowRun> runs;
  const Sections& sections = by_column_->sections;
  for (int64_t i = 0, start = 0; i < sections.size(); start += sections[i++].rows()) {
    const int64_t count = sections[i].rows();
    TD_ASSIGN_OR_RETURN(TensorDict part, Sliced(start, count).JoinWanted(wanted));
    TD_ASSIGN_OR_RETURN(part, ApplyBatchStep(part, step, wanted));
    TD_ASSIGN_OR_RETURN(parts.emplace_back(), JoinRows({part}, {{0, 0, count}}, {wanted}));
    runs.push_back({runs.size(), 0, count});
  }
  return parts.size() == 1 ? parts[0] : JoinRows(parts, runs, {wanted});
}

absl::StatusOr<Table> Table::View(absl::Span<const ViewStep> steps, const Demand& demand) const {
  const bool keeps_ids = std::ranges::none_of(steps, PicksRows);
  Table view = *this;
  while (!steps.empty()) {
    if (view.is_whole()) {
      TD_ASSIGN_OR_RETURN(TensorDict td, ApplyView(view.whole_, std::exchange(steps, {}), demand));
      view = Table(std::move(td));
    } else if (const auto* index = std::get_if<RowIndex>(&steps.front())) {
      steps.remove_prefix(1);
      TD_ASSIGN_OR_RETURN(const LeafFilter wanted, FilterFor(steps, demand));
      TD_ASSIGN_OR_RETURN(view, view.PickRows(*index, wanted));
    } else if (view.columns().has_lazy_stack) {
      TD_ASSIGN_OR_RETURN(view, view.ViewOfLazy(std::exchange(steps, {}), demand));
    } else if (const auto* batch_step = std::get_if<BatchStep>(&steps.front())) {
      steps.remove_prefix(1);
      TD_ASSIGN_OR_RETURN(const LeafFilter wanted, FilterFor(steps, demand));
      TD_ASSIGN_OR_RETURN(TensorDict td, view.Rearrange(*batch_step, wanted));
      view = Table(std::move(td));
    } else {
      const auto step = [&](TensorDict schema,
                            const TensorDict&) -> absl::StatusOr<std::vector<TensorDict>> {
        TD_ASSIGN_OR_RETURN(schema, ApplyView(std::move(schema), steps.first(1), demand));
        return std::vector{std::move(schema)};
      };
      TD_ASSIGN_OR_RETURN(std::vector<Table> narrowed, view.Map(step));
      narrowed[0].max_rows_ = view.max_rows_;
      view = std::move(narrowed[0]);
      steps.remove_prefix(1);
    }
  }
  view.ids_ = keeps_ids ? ids_ : std::nullopt;
  return view;
}

absl::StatusOr<TensorDict> Table::Header() const {
  if (is_whole() || (form().is_lazy_stack() && form().batch_dims() > 1))
    return Join(Demand::MetadataOnly());
  Node header = HeaderOf(form());
  header.batch_size[0] = rows();
  return Access::Make(std::move(header));
}

absl::StatusOr<TensorDict> Table::Outline() const {
  return is_whole() || columns().has_lazy_stack ? Join(Demand::MetadataOnly()) : form();
}

absl::StatusOr<std::vector<EntryInfo>> Table::Describe() const {
  TD_ASSIGN_OR_RETURN(const TensorDict outline, Outline());
  std::vector<EntryInfo> entries = outline.Describe();
  if (!is_whole()) {
    for (EntryInfo& entry : entries) entry.shape[0] = rows();
  }
  return entries;
}

int64_t Table::TensorBytes() const {
  if (is_whole()) return tdserve::TensorBytes(whole_);
  int64_t bytes = 0;
  for (const Column& column : columns().columns) {
    column.ForEachRun([&](const Value& chunk, int64_t begin, int64_t end) {
      bytes += TensorBytesOfRows(chunk, begin, end);
    });
  }
  return bytes;
}

int64_t Table::NonTensorBytes() const {
  if (is_whole()) return tdserve::NonTensorBytes(whole_);
  int64_t bytes = 0;
  for (const Column& column : columns().columns) {
    column.ForEachHeld([&](const Value& chunk, int64_t begin, int64_t end) {
      bytes += NonTensorBytesOfRows(chunk, begin, end);
    });
  }
  return bytes;
}

absl::StatusOr<Grouped> Table::GroupBy(const NestedKey& key) const {
  TD_ASSIGN_OR_RETURN(const TensorDict with_key, Join(Demand::Entry(key)));
  return GroupWith(with_key, key, [&](Rows& order) { return Gather(order, {}); });
}

void Table::VisitStorages(absl::FunctionRef<void(const c10::Storage&)> visit) const {
  if (is_whole()) return VisitStoragesOf(whole_, visit);
  for (const Column& column : columns().columns) {
    column.ForEachHeld([&](const Value& chunk, int64_t begin, int64_t end) {
      const auto* stack = chunk.get_if<TensorDict>();
      if (stack == nullptr) return VisitStoragesOf(chunk, visit);
      for (const TensorDict& member : stack->members().subspan(begin, end - begin))
        VisitStoragesOf(member, visit);
    });
  }
}

absl::StatusOr<Table::Sampled> Table::Sample(const Sampling& sampling,
                                             absl::Span<const ViewStep> steps) const {
  // Narrowing a lazy stack takes time for each member, so only the drawn ones are narrowed.
  if (!steps.empty() &&
      (!HasLazyStack(form()) || rows() == 0 || std::ranges::any_of(steps, PicksRows))) {
    TD_ASSIGN_OR_RETURN(const Table view, View(steps, Demand::Everything()));
    return view.Sample(sampling);
  }
  TD_RETURN_IF_ERROR(CheckHasRows("sample"));
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_index_rows, sampling.count, "rows to draw"));
  const int64_t most = sampling.replacement && rows() > 0 ? INT64_MAX : rows();
  if (sampling.count < 0 || sampling.count > most) {
    return Error(Reason::kInvalidValue, "cannot sample ", sampling.count, " of ", rows(), " rows",
                 sampling.replacement ? "" : " without replacement");
  }
  TD_ASSIGN_OR_RETURN(const at::Tensor picks, Allocate({sampling.count}, at::kLong, at::kCPU));
  Draw(sampling, rows(), picks.mutable_data_ptr<int64_t>());
  Rows picked(picks);
  Sampled sampled;
  const Demand all = Demand::Everything();
  TD_ASSIGN_OR_RETURN(const LeafFilter wanted, FilterFor(steps, all));
  TD_ASSIGN_OR_RETURN(sampled.rows, Gather(picked, wanted));
  TD_ASSIGN_OR_RETURN(sampled.rows, ApplyView(std::move(sampled.rows), steps, all));
  if (ids_) {
    for (const int64_t row : HostValues(picks)) sampled.ids.push_back(ids_->first + row);
  }
  return sampled;
}

absl::StatusOr<std::vector<Table>> Table::Map(KeyOperation operation, const Table* operand) const {
  std::vector<Table> outcomes;
  if (is_whole() || columns().has_lazy_stack ||
      (operand != nullptr && HasLazyStack(operand->form()))) {
    const Demand all = Demand::Everything();
    TD_ASSIGN_OR_RETURN(TensorDict td, Join(all));
    TD_ASSIGN_OR_RETURN(const TensorDict other,
                        operand != nullptr ? operand->Join(all) : TensorDict());
    TD_ASSIGN_OR_RETURN(std::vector<TensorDict> results, operation(std::move(td), other));
    for (TensorDict& result : results) outcomes.emplace_back(std::move(result));
  } else {
    std::optional<ByColumn> other;
    if (operand != nullptr) {
      Table moved = operand->Share();
      if (const std::optional<c10::Device> own = device(); own && moved.is_whole()) {
        TD_ASSIGN_OR_RETURN(moved.whole_, moved.whole_.To(*own));
      }
      TD_ASSIGN_OR_RETURN(other, moved.ToColumns());
    }
    auto mapped = columns().MapKeys(operation, other ? &other->set : nullptr);
    if (ReasonOf(mapped.status()) == Reason::kIncompatible) {
      // That message gives shapes without rows. This one has the true ones.
      TD_ASSIGN_OR_RETURN(TensorDict outline, Join(Demand::MetadataOnly()));
      TD_ASSIGN_OR_RETURN(const TensorDict given, operand != nullptr
                                                      ? operand->Join(Demand::MetadataOnly())
                                                      : TensorDict());
      TD_RETURN_IF_ERROR(operation(std::move(outline), given).status());
    }
    TD_ASSIGN_OR_RETURN(std::vector<ColumnSet> results, std::move(mapped));
    for (ColumnSet& result : results) {
      Sections sections = by_column_->sections;
      sections.MarkAllChanged();
      outcomes.emplace_back().Replace({std::move(result), std::move(sections)});
    }
  }
  for (Table& outcome : outcomes) {
    // An operation on the members of a lazy stack does not know how deep they lie.
    TD_RETURN_IF_ERROR(CheckDepth(DepthOf(outcome.form())));
    outcome.ids_ = ids_;
  }
  return outcomes;
}

std::vector<Sections::Section> Table::ListSections() const {
  Sections sections;
  if (!is_whole()) {
    sections = by_column_->sections;
  } else if (rows() > 0 && CheckStackedByRow(whole_).ok()) {
    sections.Add(whole_,
                 stamp_);  // Just as ToColumns does, so that a change keeps the others' files.
  } else {
    return {{.stamp = stamp_, .end = rows()}};
  }
  std::vector<Sections::Section> list;
  list.reserve(sections.size());
  for (int64_t i = 0; i < sections.size(); ++i) list.push_back(sections[i]);
  return list;
}

absl::StatusOr<TensorDict> Table::ReadRows(int64_t start, int64_t count) const {
  if (is_whole()) return count == rows() ? whole_ : whole_.Index(Slice{start, start + count});
  return columns().Assemble(
      count, [&](const Column& column, Path) { return column.Slice(start, count).Join(); });
}

}  // namespace tdserve
