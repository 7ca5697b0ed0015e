#include "core/queue/matcher.h"

#include <algorithm>
#include <cmath>

#include <ATen/ops/tensor.h>

#include "core/base/shape.h"
#include "core/table/conform.h"

namespace tdserve {
namespace {

using Test = Condition::Test;

// An index keeps the answers to all probes, and each take evaluates every test.
constexpr int64_t kMaxTests = 256;
constexpr size_t kMaxProbes = 16;

bool IsCompound(Test test) {
  return test == Test::kAll || test == Test::kAny || test == Test::kNot;
}

Probe ProbeOf(const Condition& condition) { return {condition.key, condition.test != Test::kHas}; }

absl::Status ListProbes(const Condition& condition, std::vector<Probe>& probes, int64_t& tests) {
  if (++tests > kMaxTests)
    return Error(Reason::kLimitExceeded, "a condition has more than ", kMaxTests,
                 " parts; use isin");
  if (!IsCompound(condition.test)) {
    probes.push_back(ProbeOf(condition));
    return CheckKey(condition.key);
  }
  if (condition.test == Test::kNot && condition.operands.size() != 1)
    return Error(Reason::kInvalidValue, "a negation needs one condition");
  for (const Condition& operand : condition.operands)
    TD_RETURN_IF_ERROR(ListProbes(operand, probes, tests));
  return absl::OkStatus();
}

// `model` is null if the column does not exist yet.
absl::StatusOr<Datum> LiteralOf(const NonTensorValue& value, const NestedKey& key,
                                const Value* model) {
  const Datum datum = DatumOf(value);
  if (std::holds_alternative<NoDatum>(datum)) {
    return Error(Reason::kInvalidValue, "column ", key,
                 " can be compared only with a number or a string, got ", value.ToString());
  }
  const auto* tensor = model != nullptr ? model->get_if<at::Tensor>() : nullptr;
  if (tensor == nullptr) return datum;
  if (std::holds_alternative<std::string>(datum)) {
    return Error(Reason::kWrongType, "column ", key, " holds ", DtypeName(tensor->scalar_type()),
                 " numbers, which cannot be compared with ", Format(datum));
  }
  // As in torch, 0.7 means the float32 that was stored for 0.7, which is a little less.
  if (!tensor->is_floating_point()) return datum;
  const auto* whole = std::get_if<int64_t>(&datum);
  const double number = whole != nullptr ? static_cast<double>(*whole) : std::get<double>(datum);
  const auto rounded = at::tensor(number, at::kDouble).to(tensor->scalar_type()).item<double>();
  return std::isfinite(rounded) ? DatumOf(rounded) : datum;
}

}  // namespace

FactReader::FactReader(const std::vector<Probe>& probes, const RowStore& store) {
  for (const Probe& probe : probes)
    sources_.push_back({probe.reads_value, store.NumbersUnder(probe.key)});
}

Facts FactReader::Read(const QueueRow& row) const {
  Facts facts;
  facts.reserve(sources_.size());
  for (const auto& [reads_value, columns] : sources_) {
    if (!row.HasAny(columns)) {
      facts.emplace_back(NoDatum::kMissing);
    } else {
      facts.push_back(reads_value ? row.DatumIn(columns[0]) : int64_t{1});
    }
  }
  return facts;
}

absl::Status CheckIsScalarColumn(const NestedKey& key, const RowStore& store,
                                 std::string_view use) {
  if (store.NumbersUnder(key).empty()) return absl::OkStatus();
  const std::optional<size_t> number = store.NumberOf(key);
  const Value* model = number ? &store.columns()[*number].model : nullptr;
  if (model != nullptr && (IsNonTensor(model->kind()) || HasOneNumberPerRow(*model)))
    return absl::OkStatus();
  return Error(Reason::kWrongType, use, " needs one number or string in each row, but column ", key,
               " holds ", model != nullptr ? DescribeForm(*model) : "a tensordict");
}

absl::StatusOr<Matcher> Matcher::Bind(const Condition& condition, const RowStore& store) {
  Matcher matcher;
  std::vector<Probe>& probes = matcher.probes_;
  int64_t tests = 0;
  TD_RETURN_IF_ERROR(ListProbes(condition, probes, tests));
  std::ranges::sort(probes);
  probes.erase(std::ranges::unique(probes).begin(), probes.end());
  if (probes.size() > kMaxProbes)
    return Error(Reason::kLimitExceeded, "a condition names more than ", kMaxProbes, " columns");
  TD_ASSIGN_OR_RETURN(matcher.root_, matcher.Compile(condition, store));
  return matcher;
}

absl::StatusOr<Matcher::Node> Matcher::Compile(const Condition& condition,
                                               const RowStore& store) const {
  Node node{.test = condition.test};
  if (IsCompound(condition.test)) {
    for (const Condition& operand : condition.operands) {
      TD_ASSIGN_OR_RETURN(node.operands.emplace_back(), Compile(operand, store));
    }
    return node;
  }
  node.probe = std::ranges::find(probes_, ProbeOf(condition)) - probes_.begin();
  if (condition.test == Test::kHas) return node;
  TD_RETURN_IF_ERROR(CheckIsScalarColumn(condition.key, store, "a condition"));
  if (condition.test != Test::kIsIn && condition.values.size() != 1)
    return Error(Reason::kInvalidValue, "a comparison needs one value");
  const std::optional<size_t> number = store.NumberOf(condition.key);
  for (const NonTensorValue& value : condition.values) {
    TD_ASSIGN_OR_RETURN(node.bound, LiteralOf(value, condition.key,
                                              number ? &store.columns()[*number].model : nullptr));
    node.members.insert(node.bound);
  }
  return node;
}

Matcher::Truth Matcher::Evaluate(const Node& node, const Facts& facts, Truth has_if_missing) {
  const auto truth = [](bool holds) { return holds ? kYes : kNo; };
  if (IsCompound(node.test)) {
    Truth least = kYes;
    Truth most = kNo;
    for (const Node& operand : node.operands) {
      const Truth own = Evaluate(operand, facts, has_if_missing);
      least = std::min(least, own);
      most = std::max(most, own);
    }
    if (node.test == Test::kNot) return static_cast<Truth>(kYes - most);
    return node.test == Test::kAll ? least : most;
  }
  const Datum& fact = facts[node.probe];
  if (IsMissing(fact)) return node.test == Test::kHas ? has_if_missing : kUnknown;
  switch (node.test) {
    case Test::kIsIn:
      return truth(node.members.contains(fact));
    case Test::kLess:
      return truth(std::is_lt(Compare(fact, node.bound)));
    case Test::kLessOrEqual:
      return truth(std::is_lteq(Compare(fact, node.bound)));
    case Test::kGreater:
      return truth(std::is_gt(Compare(fact, node.bound)));
    case Test::kGreaterOrEqual:
      return truth(std::is_gteq(Compare(fact, node.bound)));
    default:
      return kYes;
  }
}

}  // namespace tdserve
