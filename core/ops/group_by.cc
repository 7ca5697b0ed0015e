#include "core/ops/group_by.h"

#include <algorithm>
#include <cmath>
#include <compare>
#include <limits>
#include <numeric>

#include <ATen/ops/unique_dim.h>
#include <ATen/ops/where.h>

#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/model/lookup.h"
#include "core/ops/get.h"

namespace tdserve {
namespace {

constexpr int64_t kMaxWord = std::numeric_limits<int64_t>::max();

struct Grouping {
  Value values;
  at::Tensor indices;
  std::vector<int64_t> offsets;
};

// Rows of int64 that sort as the key's rows do. Any dtype then needs only int64 kernels, and no
// device's way of ordering zeros and NaNs matters.
struct SortableRows {
  at::Tensor words;    // [rows, width]
  at::Tensor has_nan;  // [rows]; undefined for integers.
};

// The most that MakeSortable and ranking its rows hold at once.
int64_t RankingScratchBytes(const at::Tensor& key) {
  int64_t per_value = IsPlain(key) ? 0 : key.element_size();
  if (key.is_floating_point()) {
    per_value += (3 * 8) + 2;  // Doubles, magnitudes, words and two masks.
  } else if (key.scalar_type() != at::kLong) {
    per_value += int64_t{2} * 8;
  }
  if (key.numel() == key.size(0)) return per_value * key.numel();
  // unique_dim copies the words three times, and sorts and scans indices of the rows.
  return ((per_value + (int64_t{3} * 8)) * key.numel()) + (key.size(0) * 6 * 8);
}

// For each row: a radix sort has three buffers of values and three of indices.
constexpr int64_t kSortingScratchBytes = int64_t{6} * 8;
// For each value in the ranks' span: its slot, and its group's start twice.
constexpr int64_t kCountingScratchBytes = int64_t{3} * 8;

SortableRows MakeSortable(const at::Tensor& key) {
  const at::Tensor rows = key.detach().resolve_neg().reshape({key.size(0), -1});
  const c10::ScalarType dtype = rows.scalar_type();
  if (c10::isFloatingType(dtype)) {
    const at::Tensor wide = rows.to(at::kDouble);
    const at::Tensor has_nan = wide.isnan().any(1);
    const at::Tensor bits = AsBits(wide);
    // Sign and magnitude to two's complement, which also makes both zeros 0.
    const at::Tensor words = at::where(bits.lt(0), bits.bitwise_and(kMaxWord).neg_(), bits);
    return {words.masked_fill_(has_nan.unsqueeze(1), kMaxWord), has_nan};
  }
  if (dtype == at::kBool) return {AsBits(rows).ne(0).to(at::kLong)};
  if (!c10::isBarebonesUnsignedType(dtype)) return {rows.to(at::kLong)};
  // Read as signed, unsigned values sort rightly once the top bit is flipped.
  const auto top_bit = static_cast<int64_t>(~uint64_t{0} << ((8 * rows.itemsize()) - 1));
  return {AsBits(rows).to(at::kLong).bitwise_xor(top_bit)};
}

// These two fill `order` with the stable order of `ranks`, and return where in it each group
// starts.

at::Tensor OrderBySorting(const at::Tensor& ranks, const at::Tensor& has_nan,
                          const at::Tensor& order) {
  const auto [sorted, indices] = ranks.sort(/*stable=*/true, 0, /*descending=*/false);
  order.copy_(indices);
  at::Tensor starts_group = sorted.ne(sorted.roll(1));
  starts_group.narrow(0, 0, 1).fill_(true);
  if (has_nan.defined()) starts_group.logical_or_(has_nan.index_select(0, order));
  return starts_group.nonzero().select(1, 0).contiguous();
}

// On the host this is several times faster. Undefined if the ranks span more values than there are
// rows.
absl::StatusOr<at::Tensor> OrderByCounting(const at::Tensor& ranks, const at::Tensor& order) {
  const c10::IntArrayRef values = HostValues(ranks);
  const auto [least, most] = std::ranges::minmax(values);
  if (static_cast<uint64_t>(most) - static_cast<uint64_t>(least) >= values.size())
    return at::Tensor();
  TD_ASSIGN_OR_RETURN(const ScratchCharge counting,
                      ScratchCharge::Take(kCountingScratchBytes * (most - least + 1), at::kCPU));
  std::vector<int64_t> next(most - least + 1);
  for (const int64_t value : values) ++next[value - least];
  std::vector<int64_t> starts;
  int64_t position = 0;
  for (int64_t& slot : next) {
    if (slot > 0) starts.push_back(position);
    position += std::exchange(slot, position);
  }
  auto* rows = order.mutable_data_ptr<int64_t>();
  for (int64_t row = 0; row < std::ssize(values); ++row) rows[next[values[row] - least]++] = row;
  return HostTensor(starts);
}

absl::StatusOr<Grouping> GroupTensor(const at::Tensor& key) {
  const int64_t rows = key.size(0);
  if (key.is_complex()) return Error(Reason::kIncompatible, "complex values cannot be sorted");
  if (key.scalar_type() == at::kFloat4_e2m1fn_x2)
    return Error(Reason::kIncompatible, "pairs of 4-bit numbers cannot be sorted");
  if (c10::multiply_integers(key.sizes().slice(1)) == 0) {
    return Error(Reason::kIncompatible, "rows of shape ", FormatShape(key.sizes().slice(1)),
                 " hold nothing to group by");
  }
  TD_ASSIGN_OR_RETURN(at::Tensor indices, Allocate({rows}, at::kLong, key.device()));
  if (rows == 0) return Grouping{key, indices, {0}};

  TD_ASSIGN_OR_RETURN(const ScratchCharge ranking,
                      ScratchCharge::Take(RankingScratchBytes(key), key.device()));
  const auto [words, has_nan] = MakeSortable(key);
  const at::Tensor ranks =
      words.size(1) == 1 ? words.select(1, 0)
                         : std::get<1>(at::unique_dim(words, 0, true, /*return_inverse=*/true));
  at::Tensor starts;
  if (ranks.is_cpu() && !has_nan.defined()) {
    TD_ASSIGN_OR_RETURN(starts, OrderByCounting(ranks.contiguous(), indices));
  }
  if (!starts.defined()) {
    TD_ASSIGN_OR_RETURN(const ScratchCharge sorting,
                        ScratchCharge::Take(kSortingScratchBytes * rows, key.device()));
    starts = OrderBySorting(ranks, has_nan, indices);
  }

  Rows first_rows(indices.index_select(0, starts));
  TD_ASSIGN_OR_RETURN(at::Tensor values, TakeRows(key, first_rows));
  std::vector<int64_t> offsets = HostValues(starts.cpu()).vec();
  offsets.push_back(rows);
  return Grouping{std::move(values), std::move(indices), std::move(offsets)};
}

// Python orders values within each of these families, and not across them.
enum class Family : uint8_t { kNull, kNumber, kText, kBytes, kList, kMap };

Family FamilyOf(const NonTensorValue& value) {
  constexpr std::array kByAlternative = {Family::kNull,   Family::kNumber, Family::kNumber,
                                         Family::kNumber, Family::kText,   Family::kBytes,
                                         Family::kList,   Family::kMap};
  return kByAlternative.at(value.variant().index());
}

// Exact for every int64 and double.
long double NumberOf(const NonTensorValue& value) {
  if (const auto* flag = value.get_if<bool>()) return *flag ? 1 : 0;
  if (const auto* integer = value.get_if<int64_t>()) return static_cast<long double>(*integer);
  return std::get<double>(value.variant());
}

using Row = absl::Span<const NonTensorValue>;

// A total order on rows without NaNs or maps. `mixed` is set if different families decided it.
std::weak_ordering Compare(Row a, Row b, bool& mixed) {
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    const Family family = FamilyOf(a[i]);
    std::weak_ordering order = family <=> FamilyOf(b[i]);
    if (std::is_neq(order)) {
      mixed = true;
    } else if (family == Family::kText) {
      order = *a[i].get_if<std::string>() <=> *b[i].get_if<std::string>();
    } else if (family == Family::kNumber) {
      order = std::weak_order(NumberOf(a[i]), NumberOf(b[i]));
    } else if (family == Family::kBytes) {
      order =
          a[i].get_if<NonTensorValue::Bytes>()->data <=> b[i].get_if<NonTensorValue::Bytes>()->data;
    } else if (family == Family::kList) {
      order = Compare(*a[i].get_if<NonTensorValue::List>(), *b[i].get_if<NonTensorValue::List>(),
                      mixed);
    }
    if (std::is_neq(order)) return order;
  }
  return a.size() <=> b.size();
}

// Whether `test` holds for a value of `row`, or of a list in it.
template <typename Test>
bool AnyValue(Row row, const Test& test) {
  return std::ranges::any_of(row, [&](const NonTensorValue& value) {
    const auto* list = value.get_if<NonTensorValue::List>();
    return list != nullptr ? AnyValue(*list, test) : test(value);
  });
}

// The elements from `next` on as nested lists of `shape`.
NonTensorValue NestedLists(const NonTensor& key, c10::IntArrayRef shape, int64_t& next) {
  if (shape.empty()) return key[next++];
  NonTensorValue::List list;
  for (int64_t i = 0; i < shape[0]; ++i) list.push_back(NestedLists(key, shape.slice(1), next));
  return list;
}

absl::StatusOr<Grouping> GroupNonTensor(const NonTensor& key) {
  const int64_t rows = key.batch_size()[0];
  const c10::IntArrayRef row_shape = c10::IntArrayRef(key.batch_size()).slice(1);
  const int64_t width = c10::multiply_integers(row_shape);
  TD_RETURN_IF_ERROR(CountNonTensorValues(row_shape).status());
  if (width == 0) {
    return Error(Reason::kIncompatible, "cannot group by rows of shape ", FormatShape(row_shape));
  }
  if (AnyValue(key.values(), [](const auto& value) { return FamilyOf(value) == Family::kMap; })) {
    return Error(Reason::kWrongType, "maps cannot be hashed or sorted");
  }
  if (!key.is_stack()) TD_RETURN_IF_ERROR(CheckMetadataRoom(CopiedBytes(key, 0, width)));
  TD_ASSIGN_OR_RETURN(at::Tensor indices, Allocate({rows}, at::kLong, at::kCPU));
  const absl::Span<int64_t> order(indices.mutable_data_ptr<int64_t>(), rows);
  std::iota(order.begin(), order.end(), 0);

  const auto row_at = [&](int64_t row) {
    return key.is_stack() ? key.values().subspan(row * width, width) : key.values();
  };
  const auto is_nan = [](const NonTensorValue& value) {
    return FamilyOf(value) == Family::kNumber && std::isnan(NumberOf(value));
  };
  const auto nans = std::ranges::stable_partition(
      order, [&](int64_t row) { return !AnyValue(row_at(row), is_nan); });
  const int64_t ordered = rows - std::ssize(nans);
  bool mixed = false;
  std::ranges::stable_sort(order.first(ordered), [&](int64_t a, int64_t b) {
    return std::is_lt(Compare(row_at(a), row_at(b), mixed));
  });

  Grouping grouping{.indices = indices};
  std::vector<NonTensorValue> values;
  for (int64_t i = 0; i < rows; ++i) {
    mixed = false;
    if (i > 0 && i < ordered &&
        std::is_eq(Compare(row_at(order[i - 1]), row_at(order[i]), mixed))) {
      continue;
    }
    int64_t next = order[i] * width;
    values.push_back(NestedLists(key, row_shape, next));
    if (mixed) {
      return Error(Reason::kWrongType, "cannot sort ", values[values.size() - 2].ToString(),
                   " and ", values.back().ToString());
    }
    grouping.offsets.push_back(i);
  }
  grouping.offsets.push_back(rows);
  grouping.values = NonTensor::Stack(std::move(values));
  return grouping;
}

absl::StatusOr<Grouping> FindGroups(const Value& column) {
  return CatchErrors([&]() -> absl::StatusOr<Grouping> {
    if (const auto* tensor = column.get_if<at::Tensor>()) return GroupTensor(*tensor);
    if (const auto* data = column.get_if<NonTensor>()) return GroupNonTensor(*data);
    return Error(column.kind() == Kind::kJaggedTensor ? Reason::kIncompatible : Reason::kWrongType,
                 "expected a tensor or non-tensor data, got a ", KindName(column.kind()));
  });
}

}  // namespace

absl::StatusOr<Grouped> TensorDict::GroupBy(const NestedKey& key) const {
  return GroupWith(*this, key, [&](Rows& order) { return TakeRows(*this, order); });
}

absl::StatusOr<Grouped> GroupWith(const TensorDict& td, const NestedKey& key,
                                  absl::FunctionRef<absl::StatusOr<TensorDict>(Rows&)> gather) {
  if (td.batch_dims() == 0) {
    return Error(Reason::kInvalidValue, "cannot group a tensordict without a batch dimension");
  }
  TD_ASSIGN_OR_RETURN(const Value column, td.Get(key, TypedGetOptions()));
  if (column.is_none()) return KeyNotFound(key, td);
  if (td.batch_size()[0] == kRagged) {
    return Error(Reason::kIncompatible, "cannot group members that differ in their number of rows");
  }
  const std::string context = absl::StrCat("grouping by ", key);
  if (!StartsWith(ShapeOf(column), {td.batch_size()[0]})) {
    return Error(Reason::kIncompatible, context, ": the entry does not have a value for each row");
  }
  TD_ASSIGN_OR_RETURN(Grouping grouping, WithContext(FindGroups(column), context));
  Rows order(grouping.indices);
  TD_ASSIGN_OR_RETURN(TensorDict gathered, gather(order));
  return Grouped{std::move(grouping.values),
                 Groups(std::move(gathered), std::move(grouping.offsets)),
                 std::move(grouping.indices)};
}

}  // namespace tdserve
