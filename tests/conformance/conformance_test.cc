#include <absl/strings/str_join.h>

#include "core/base/errors.h"
#include "core/model/node.h"
#include "tests/conformance/cases.h"
#include "tests/support/subject.h"

namespace tdserve {
namespace {

// Applied to the input and to every tensordict that a case expects.
using Transform = std::function<TensorDict(const TensorDict&)>;

std::string DumpAll(const std::vector<TensorDict>& tds) {
  return Dump(Value(Value::List(tds.begin(), tds.end())));
}

std::string DumpGroups(Value values, const std::vector<TensorDict>& groups) {
  if (const auto* tensor = values.get_if<at::Tensor>();
      tensor != nullptr && tensor->is_floating_point()) {
    values = tensor->cpu().add(0.0);  // Either zero may stand for its group.
  }
  return Dump(values) + DumpAll(groups);
}

absl::StatusOr<std::string> RunSplitKeys(Subject& subject, const Json& args) {
  std::vector<KeySet> sets;
  for (const Json& set : args["key_sets"]) sets.push_back(ParseKeySet(set));
  const SplitKeysOptions options{
      .strict = args.value("strict", true),
      .default_value = args.contains("default") ? ParseNode(args["default"]) : Value(),
      .reproduce_struct = args.value("reproduce_struct", false)};
  TD_ASSIGN_OR_RETURN(const auto parts, args.value("inplace", false)
                                            ? subject.SplitKeysInPlace(sets, options)
                                            : subject.SplitKeys(sets, options));
  return DumpAll(parts);
}

absl::StatusOr<TensorDict> RunToTensorDict(Subject& subject, const std::string& op,
                                           const Json& args) {
  if (op == "index") return subject.Index(ParseRowIndex(args));
  const std::string separator = args.value("separator", ".");
  const bool flatten = op == "flatten_keys";
  if (op == "set") {
    TD_RETURN_IF_ERROR(subject.Set(ParseKey(args["key"]), ParseNode(args["value"])));
  } else if (args.value("inplace", false)) {
    TD_RETURN_IF_ERROR(flatten ? subject.FlattenKeysInPlace(separator)
                               : subject.UnflattenKeysInPlace(separator));
  } else {
    return flatten ? subject.FlattenKeys(separator) : subject.UnflattenKeys(separator);
  }
  return subject.Content();
}

absl::StatusOr<std::string> Actual(Subject& subject, const std::string& op, const Json& args) {
  if (op == "keys") return absl::StrJoin(subject.KeysView(ParseKeysOptions(args))(), " ");
  if (op == "split_keys") return RunSplitKeys(subject, args);
  if (op == "contains") {
    TD_ASSIGN_OR_RETURN(const bool contains,
                        subject.Contains(ParseKey(args["key"]), ParseKeysOptions(args)));
    return Json(contains).dump();
  }
  if (op == "get") {
    TD_ASSIGN_OR_RETURN(const GetOptions options, ParseGetOptions(args));
    TD_ASSIGN_OR_RETURN(const Value value, subject.Get(ParseKey(args["key"]), options));
    return Dump(value);
  }
  if (op == "group_by") {
    TD_ASSIGN_OR_RETURN(const FetchedGroups grouped, subject.GroupBy(ParseKey(args["key"])));
    return DumpGroups(grouped.values, grouped.groups);
  }
  TD_ASSIGN_OR_RETURN(const TensorDict td, RunToTensorDict(subject, op, args));
  return Dump(td);
}

std::string Expected(const std::string& op, const Json& result, const Transform& transform) {
  const auto parse_all = [&](const Json& nodes) {
    std::vector<TensorDict> tds;
    for (const Json& node : nodes) tds.push_back(transform(ParseNode(node).get<TensorDict>()));
    return tds;
  };
  if (op == "contains") return result.dump();
  if (op == "split_keys") return DumpAll(parse_all(result));
  if (op == "group_by") return DumpGroups(ParseNode(result["values"]), parse_all(result["groups"]));
  if (op == "keys") {
    return absl::StrJoin(
        result, " ", [](std::string* out, const Json& key) { *out += ParseKey(key).ToString(); });
  }
  const Value value = ParseNode(result);
  if (const auto* td = value.get_if<TensorDict>()) return Dump(transform(*td));
  return result.value("layout", "") + Dump(value);
}

void Check(Subjects& subjects, const Json& test, const Transform& transform) {
  SCOPED_TRACE(test["id"].get<std::string>());
  const auto op = test["op"].get<std::string>();
  const TensorDict input = transform(ParseNode(test["input"]).get<TensorDict>());
  const std::unique_ptr<Subject> subject = subjects.Make(input);
  if (test.contains("locked")) {
    ASSERT_OK(subject->Lock());
  }

  const absl::StatusOr<std::string> actual = Actual(*subject, op, test["args"]);
  std::string content = Dump(input);
  if (test.contains("error")) {
    EXPECT_EQ(ExceptionOf(actual.status()), test["error"].get<std::string>()) << actual.status();
  } else {
    ASSERT_OK(actual);
    EXPECT_EQ(*actual, Expected(op, test["result"], transform));
    if (op == "set" || test["args"].value("inplace", false)) {
      content =
          Expected("set", op == "split_keys" ? test["result"].back() : test["result"], transform);
    }
  }
  EXPECT_EQ(Dump(subject->Content()), content);
}

// A stack of dense members as a dense tensordict with one row per member, in which every tensor
// that has a dimension of its own is jagged. Keys are sorted, as members may order them
// differently. Throws if the members' tensors do not allow it.
TensorDict AsJagged(const TensorDict& stack) {
  TensorDict dense = TensorDict::Create({std::ssize(stack.members())}).value();
  for (const NestedKey& key : stack.Keys({.sort = true})) {
    Value value = stack.Get(key, {.as = GetAs::kList}).value();
    if (const auto* nested = value.get_if<TensorDict>()) {
      value = AsJagged(*nested);
    } else if (const auto* rows = value.get_if<Value::List>()) {
      const bool scalars = rows->front().get<at::Tensor>().dim() == 0;
      value = stack.Get(key, {.as = scalars ? GetAs::kStored : GetAs::kJaggedTensor}).value();
    }
    EXPECT_OK(dense.Set(key, value));
  }
  return dense;
}

// Whether the case says something about jagged tensors once its stacks go through AsJagged.
bool HasJaggedForm(const Json& test) {
  const Json& args = test["args"];
  const TensorDict input = ParseNode(test["input"]).get<TensorDict>();
  if (!input.is_lazy_stack() || input.stack_dim() != 0 || input.members()[0].is_lazy_stack())
    return false;
  TensorDict jagged;
  try {
    jagged = AsJagged(input);
  } catch (const absl::BadStatusOrAccess&) {
    return false;
  }
  const Kind kind = args.contains("key")
                        ? jagged.Get(ParseKey(args["key"]), {.default_value = Value()})->kind()
                        : Kind::kNone;
  if (test["op"] == "get") {
    return kind == Kind::kJaggedTensor &&
           (args.contains("as_list") || args.contains("as_padded_tensor") ||
            args.contains("as_nested_tensor"));
  }
  const bool has_jagged = Dump(jagged).find("jagged") != std::string::npos;
  return test["op"] == "group_by" && has_jagged &&
         (kind != Kind::kJaggedTensor || test.contains("error"));
}

class Conformance : public testing::TestWithParam<Setting> {};
IN_EACH_SETTING(Conformance);

TEST_P(Conformance, EveryCasePasses) {
  Subjects subjects(GetParam());
  ASSERT_EQ(ConformanceCases().size(), 409);
  for (const Json& test : ConformanceCases()) Check(subjects, test, std::identity());
}

TEST_P(Conformance, JaggedTensorsAnswerAsLazyStacksOfTheirRowsDo) {
  Subjects subjects(GetParam());
  int derived = 0;
  for (const Json& test : ConformanceCases()) {
    if (!HasJaggedForm(test)) continue;
    // Only the keys that all members have can become columns.
    const auto shared =
        ParseNode(test["input"])
            .get<TensorDict>()
            .Keys({.include_nested = true, .leaves_only = true, .is_leaf = IsLeafNonTensor})
            .List();
    Check(subjects, test,
          [&](const TensorDict& stack) { return AsJagged(stack.Select(shared).value()); });
    ++derived;
  }
  EXPECT_EQ(derived, 35);
}

}  // namespace
}  // namespace tdserve
