#include "core/table/column_set.h"

#include <algorithm>

#include "core/base/check.h"

namespace tdserve {
namespace {

using MakeColumn = absl::FunctionRef<absl::StatusOr<Value>(const Value&, Path)>;

bool IsColumn(const Value& value) { return value.kind() != Kind::kTensorDict; }

void AddColumns(const Value& value, std::vector<const Value*>& columns) {
  if (IsColumn(value)) return columns.push_back(&value);
  for (const auto& item : EntriesOf(value.get<TensorDict>()).items())
    AddColumns(item.value, columns);
}

// `value` with `rows` rows, and `make(column, its path)` in place of each column.
absl::StatusOr<Value> MapColumns(const Value& value, int64_t rows, MakeColumn make,
                                 std::vector<std::string>& path) {
  if (IsColumn(value)) return make(value, path);
  const auto& td = value.get<TensorDict>();
  Node node = HeaderOf(td);
  node.batch_size[0] = rows;
  node.entries.Reserve(EntriesOf(td).size());
  for (const auto& [name, entry] : EntriesOf(td).items()) {
    path.push_back(name);
    TD_ASSIGN_OR_RETURN(Value made, MapColumns(entry, rows, make, path));
    path.pop_back();
    node.entries.Put(name, std::move(made));
  }
  return Access::Make(std::move(node));
}

absl::StatusOr<Value> MapColumns(const Value& value, int64_t rows, MakeColumn make) {
  std::vector<std::string> path;
  return CatchErrors([&] { return MapColumns(value, rows, make, path); });
}

// Lets columns be followed through an operation on keys. The operation is given schemas in which
// each model carries its column's number, in a place that an entry without rows does not use: a
// tensor's offset in its storage, or a non-tensor stack's in its values. A uniform column needs no
// number, because its model says all.
class ColumnTracer {
 public:
  explicit ColumnTracer(size_t column_count)
      : numbered_values_(NonTensor::Stack(std::vector<NonTensorValue>(column_count + 1))) {}

  absl::StatusOr<TensorDict> Number(const ColumnSet& set) {
    return set.Assemble(0, [&](const Column& column, Path) -> Value {
      const Value& model = column.model();
      if (model.kind() == Kind::kNonTensorData) return model;
      columns_.push_back(&column);
      const int64_t number = std::ssize(columns_);
      if (const auto* data = model.get_if<NonTensor>())
        return NonTensorAccess::Part(numbered_values_, number, data->batch_size(), true);
      const at::Tensor& data = DataOf(model);
      at::Tensor numbered = ViewOf(data.storage(), data.scalar_type(), number, data.sizes());
      const auto* jagged = model.get_if<JaggedTensor>();
      if (jagged == nullptr) return numbered;
      return JaggedAccess::Make(std::move(numbered), jagged->offsets(), jagged->ragged_dim());
    });
  }

  absl::StatusOr<Column> ColumnOf(const Value& entry, int64_t rows) const {
    if (entry.kind() == Kind::kNonTensorData) return Column::Uniform(entry.get<NonTensor>(), rows);
    int64_t number = 0;
    if (IsTensor(entry.kind())) number = DataOf(entry).storage_offset();
    if (const auto* data = entry.get_if<NonTensor>())
      number = data->values().data() - numbered_values_.values().data();
    if (number < 1 || number > std::ssize(columns_))
      return absl::InternalError("an operation on keys made a new entry");
    return *columns_[number - 1];
  }

 private:
  NonTensor numbered_values_;
  std::vector<const Column*> columns_;
};

}  // namespace

std::vector<const Value*> ColumnsOf(const Value& td) {
  std::vector<const Value*> columns;
  AddColumns(td, columns);
  return columns;
}

absl::StatusOr<ColumnSet> ColumnSet::Like(const TensorDict& td) {
  ColumnSet set{.has_lazy_stack = HasLazyStack(td)};
  TD_ASSIGN_OR_RETURN(set.schema,
                      MapColumns(td, 0, [](const Value& rows, Path) { return WithoutRows(rows); }));
  for (const Value* model : ColumnsOf(set.schema)) set.columns.emplace_back(*model);
  return set;
}

absl::Status ColumnSet::Adopt(const TensorDict& more) {
  const Value whole = more;
  const std::vector<const Value*> added = ColumnsOf(whole);
  TD_DCHECK(added.size() == columns.size()) << "callers check the keys of new rows";
  for (size_t i = 0; i < columns.size(); ++i) TD_RETURN_IF_ERROR(columns[i].Adopt(*added[i]));
  rows += RowCount(more);
  return UpdateSchema();
}

ColumnSet ColumnSet::Slice(int64_t start, int64_t count) const {
  ColumnSet slice{.schema = schema, .rows = count, .has_lazy_stack = has_lazy_stack};
  slice.columns.reserve(columns.size());
  for (const Column& column : columns) slice.columns.push_back(column.Slice(start, count));
  return slice;
}

absl::StatusOr<TensorDict> ColumnSet::Assemble(
    int64_t count, absl::FunctionRef<absl::StatusOr<Value>(const Column&, Path)> make) const {
  auto next = columns.begin();
  TD_ASSIGN_OR_RETURN(const Value td, MapColumns(schema, count, [&](const Value&, Path path) {
                        return make(*next++, path);
                      }));
  return td.get<TensorDict>();
}

int64_t ColumnSet::CountUniform() const {
  return std::ranges::count(columns, Kind::kNonTensorData,
                            [](const Column& column) { return column.model().kind(); });
}

int64_t ColumnSet::WeightOfAppended(absl::Span<const Value* const> added) const {
  int64_t weight = 0;
  for (size_t i = 0; i < columns.size(); ++i) {
    const int64_t count = RowCount(*added[i]);
    const bool was_copied = added[i]->kind() == Kind::kNonTensorData &&
                            columns[i].model().kind() != Kind::kNonTensorData;
    weight += WeightOfRows(*added[i], 0, count) * (was_copied ? count : 1);
  }
  return weight;
}

absl::Status ColumnSet::UpdateSchema() {
  const auto agree = [](const Value* model, const Column& column) {
    return model->kind() == column.model().kind();
  };
  return std::ranges::equal(ColumnsOf(schema), columns, agree) ? absl::OkStatus() : RebuildSchema();
}

absl::flat_hash_map<const Value*, size_t> ColumnSet::NumberColumns() const {
  absl::flat_hash_map<const Value*, size_t> numbers;
  for (const Value* model : ColumnsOf(schema)) numbers.emplace(model, numbers.size());
  return numbers;
}

int64_t ColumnSet::Weigh(int64_t start, int64_t count) const {
  int64_t weight = 0;
  for (const Column& column : columns) weight += column.Slice(start, count).Weigh();
  return weight;
}

absl::Status ColumnSet::RebuildSchema() {
  TD_ASSIGN_OR_RETURN(schema,
                      Assemble(0, [](const Column& column, Path) { return column.model(); }));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<ColumnSet>> ColumnSet::MapKeys(KeyOperation operation,
                                                          const ColumnSet* operand) const {
  ColumnTracer tracer(columns.size() + (operand != nullptr ? operand->columns.size() : 0));
  TD_ASSIGN_OR_RETURN(TensorDict own, tracer.Number(*this));
  TD_ASSIGN_OR_RETURN(const TensorDict other,
                      operand != nullptr ? tracer.Number(*operand) : TensorDict());
  TD_ASSIGN_OR_RETURN(const std::vector<TensorDict> results, operation(std::move(own), other));
  std::vector<ColumnSet> outcomes;
  for (const TensorDict& result : results) {
    ColumnSet& outcome = outcomes.emplace_back(ColumnSet{.rows = rows});
    const auto trace = [&](const Value& entry, Path) -> absl::StatusOr<Value> {
      TD_ASSIGN_OR_RETURN(Column column, tracer.ColumnOf(entry, rows));
      return outcome.columns.emplace_back(std::move(column)).model();
    };
    TD_ASSIGN_OR_RETURN(outcome.schema, MapColumns(result, 0, trace));
  }
  return outcomes;
}

}  // namespace tdserve
