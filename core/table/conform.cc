#include "core/table/conform.h"

#include <algorithm>

#include <absl/functional/function_ref.h>

#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/model/join.h"
#include "core/model/stacking.h"
#include "core/table/chunk.h"

namespace tdserve {
namespace {

// "float32 rows of shape [3]". Without `with_sizes` it gives only their rank.
std::string FormOf(const EntryInfo& entry, size_t row_dims, bool with_sizes) {
  const c10::IntArrayRef shape = c10::IntArrayRef(entry.shape).slice(row_dims);
  const std::string_view type = IsTensor(entry.kind)      ? DtypeName(entry.dtype)
                                : IsNonTensor(entry.kind) ? "non-tensor"
                                                          : "tensordict";
  return absl::StrCat(
      entry.kind == Kind::kJaggedTensor ? "jagged " : "", type, " rows of ",
      with_sizes ? "shape " + FormatShape(shape) : absl::StrCat("rank ", shape.size()));
}

absl::Status Mismatch(Path path, std::string_view expected, std::string_view actual) {
  const std::string subject = path.empty() ? "" : absl::StrCat("key ", KeyOf(path), ": ");
  return Error(Reason::kIncompatible, subject, "expected ", expected, ", got ", actual);
}

// What a member holds for an optional field that is not set: None, or an empty list.
bool IsAbsent(const Value& entry) {
  if (entry.kind() == Kind::kNonTensorData) return entry.get<NonTensor>()[0].is_null();
  const auto* tensor = entry.get_if<at::Tensor>();
  return tensor != nullptr && tensor->scalar_type() == at::kFloat && tensor->dim() == 1 &&
         tensor->numel() == 0;
}

class Conformer {
 public:
  explicit Conformer(const AdaptLeaf& adapt) : adapt_(adapt) {}

  absl::StatusOr<TensorDict> Conform(const TensorDict& more, const TensorDict& model) {
    const bool lazy = model.is_lazy_stack();
    const absl::Status form = CheckForm(more, model, /*row_dims=*/1, /*with_sizes=*/!lazy);
    if (!form.ok() && more.batch_dims() == model.batch_dims())
      return Error(Reason::kIncompatible, form.message(),
                   "; for episodes of any length, append lazy stacks from the start");
    TD_RETURN_IF_ERROR(form);
    if (lazy) return ConformMembers(more, model);
    if (!MembersShareKeys(more))
      return Mismatch(path_, "rows with the same keys", "members whose keys differ");
    Node node = HeaderOf(model);
    node.batch_size[0] = RowCount(more);
    TD_RETURN_IF_ERROR(
        ForEachPair(more, model, [&](const Found& found, const Value& stored) -> absl::Status {
          const bool nest = found.entry == nullptr && found.stack->stack_dim() == 0 &&
                            (stored.kind() == Kind::kJaggedTensor || !CanStack(found));
          TD_ASSIGN_OR_RETURN(
              Value value,
              WithContext(Materialize(found, nest ? GetAs::kJaggedTensor : GetAs::kStored),
                          absl::StrCat("key ", KeyOf(path_))));
          if (IsTensorDict(value.kind()) && IsTensorDict(stored.kind())) {
            TD_ASSIGN_OR_RETURN(value, Conform(value.get<TensorDict>(), stored.get<TensorDict>()));
          } else {
            TD_ASSIGN_OR_RETURN(value, ConformLeaf(value, stored, model.batch_dims()));
          }
          if (const auto* data = value.get_if<NonTensor>()) {
            TD_RETURN_IF_ERROR(CheckMetadataRoom(
                CopiedBytes(*data, 0, c10::multiply_integers(data->batch_size()))));
          }
          node.entries.Put(path_.back(), std::move(value));
          return absl::OkStatus();
        }));
    return Access::Make(std::move(node));
  }

 private:
  absl::StatusOr<Value> ConformLeaf(const Value& value, const Value& stored,
                                    int64_t batch_dims) const {
    const absl::Status mismatch = CheckForm(value, stored, /*row_dims=*/1, /*with_sizes=*/true);
    if (mismatch.ok()) return value;
    if (!adapt_) return mismatch;
    TD_ASSIGN_OR_RETURN(Value adapted, WithContext(adapt_(value, path_, batch_dims),
                                                   absl::StrCat("key ", KeyOf(path_))));
    if (adapted.is_none()) return mismatch;
    return adapted;
  }

  absl::Status CheckForm(const Value& value, const Value& stored, size_t row_dims,
                         bool with_sizes) const {
    const std::string expected = FormOf(InfoOf({.entry = &stored}), row_dims, with_sizes);
    const std::string actual = FormOf(InfoOf({.entry = &value}), row_dims, with_sizes);
    return expected == actual ? absl::OkStatus() : Mismatch(path_, expected, actual);
  }

  // Calls `visit(entry of more, entry of the dense model)` in the model's order.
  absl::Status ForEachPair(const TensorDict& more, const TensorDict& model,
                           absl::FunctionRef<absl::Status(const Found&, const Value&)> visit) {
    for (const std::string& name : SharedNames(more)) {
      if (EntriesOf(model).Find(name) != nullptr) continue;
      path_.push_back(name);
      return Error(Reason::kIncompatible, "key ", KeyOf(path_), " is not among the stored keys");
    }
    for (const auto& [name, stored] : EntriesOf(model).items()) {
      path_.push_back(name);
      const std::optional<Found> found = Find(more, {&name, 1});
      if (!found) return Error(Reason::kIncompatible, "key ", KeyOf(path_), " is missing");
      TD_RETURN_IF_ERROR(visit(*found, stored));
      path_.pop_back();
    }
    return absl::OkStatus();
  }

  // Members may differ in their sizes, but one with other keys would hide those of all.
  absl::Status CheckMember(const TensorDict& member, const TensorDict& model) {
    if (!model.members().empty()) return CheckMember(member, model.members().back());
    if (!member.members().empty()) return CheckMember(member.members().back(), model);
    return ForEachPair(member, model, [&](const Found& found, const Value& stored) {
      if (IsTensorDict(found.entry->kind()) && IsTensorDict(stored.kind())) {
        return CheckMember(found.entry->get<TensorDict>(), stored.get<TensorDict>());
      }
      if (IsAbsent(*found.entry) || IsAbsent(stored) ||
          (IsNonTensor(found.entry->kind()) && IsNonTensor(stored.kind()))) {
        return absl::OkStatus();
      }
      return CheckForm(*found.entry, stored, /*row_dims=*/0, /*with_sizes=*/false);
    });
  }

  absl::StatusOr<TensorDict> ConformMembers(const TensorDict& more, const TensorDict& model) {
    std::vector<TensorDict> members;
    for (int64_t row = 0; row < RowCount(more); ++row) {
      TD_ASSIGN_OR_RETURN(members.emplace_back(), more.Index(row));
      TD_RETURN_IF_ERROR(CheckMember(
          members.back(), model.members().empty() ? members.front() : model.members().back()));
    }
    return members.empty() ? JoinRows({model}, {}) : Restack(model, std::move(members), 0);
  }

  const AdaptLeaf& adapt_;
  std::vector<std::string> path_;
};

}  // namespace

std::string DescribeForm(const Value& entry) {
  return FormOf(InfoOf({.entry = &entry}), /*row_dims=*/1, /*with_sizes=*/true);
}

absl::Status CheckSameForm(const Value& leaf, const Value& model) {
  const std::string expected = DescribeForm(model);
  const std::string actual = DescribeForm(leaf);
  return expected == actual ? absl::OkStatus() : Mismatch({}, expected, actual);
}

absl::Status CheckStackedByRow(const TensorDict& td) {
  if (td.stack_dim() != 0) {
    return Error(Reason::kIncompatible, "the rows of a lazy stack along dimension ", td.stack_dim(),
                 " cannot be changed");
  }
  for (const auto& [name, value] : EntriesOf(td).items()) {
    const auto* nested = value.get_if<TensorDict>();
    const absl::Status status = nested != nullptr ? CheckStackedByRow(*nested) : absl::OkStatus();
    if (!status.ok()) return WithContext(status, Quote(name));
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorDict> Conform(const TensorDict& more, const TensorDict& model,
                                   const AdaptLeaf& adapt) {
  TD_ASSIGN_OR_RETURN(const TensorDict moved, model.device() ? more.To(*model.device()) : more);
  return Conformer(adapt).Conform(moved, model);
}

}  // namespace tdserve
