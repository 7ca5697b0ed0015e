#include "tests/conformance/cases.h"

#include <fstream>
#include <map>

#include <ATen/ops/tensor.h>
#include <ATen/ops/view_as_complex.h>

#include "core/base/errors.h"
#include "core/base/shape.h"
#include "core/ops/get.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

c10::ScalarType DtypeOf(const Json& name) {
  const auto dtype = ParseDtype(name.get<std::string>());
  if (!dtype) throw std::invalid_argument("unknown dtype " + name.dump());
  return *dtype;
}

double ParseFloat(const Json& element) {
  if (element.is_boolean()) return element.get<bool>() ? 1 : 0;
  return element.is_string() ? std::stod(element.get<std::string>()) : element.get<double>();
}

int64_t ParseInteger(const Json& element) {
  if (element.is_boolean()) return element.get<bool>() ? 1 : 0;
  if (!element.is_string()) return element.get<int64_t>();
  const auto text = element.get<std::string>();
  return text.starts_with('-') ? std::stoll(text) : static_cast<int64_t>(std::stoull(text));
}

at::Tensor ParseTensor(const Json& node) {
  const c10::ScalarType dtype = DtypeOf(node["dtype"]);
  const auto shape = node["shape"].get<Shape>();
  std::vector<int64_t> integers;
  std::vector<double> floats;
  for (const Json& element : node["data"]) {
    if (c10::isComplexType(dtype)) {
      floats.insert(floats.end(), {ParseFloat(element[0]), ParseFloat(element[1])});
    } else if (c10::isFloatingType(dtype)) {
      floats.push_back(ParseFloat(element));
    } else {
      integers.push_back(ParseInteger(element));
    }
  }
  if (c10::isIntegralType(dtype, /*includeBool=*/true))
    return Longs(integers).to(dtype).view(shape);
  const at::Tensor wide = at::tensor(floats, at::kDouble);
  return (c10::isComplexType(dtype) ? at::view_as_complex(wide.view({-1, 2})) : wide)
      .to(dtype)
      .view(shape);
}

NonTensorValue ParsePlain(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_null()) return {};
  if (json.is_array()) {
    NonTensorValue::List list;
    for (const Json& item : json) list.push_back(ParsePlain(item));
    return list;
  }
  NonTensorValue::Map map;
  for (const auto& [key, item] : json.items()) map.emplace_back(key, ParsePlain(item));
  return map;
}

NonTensorValue::List ParsePlainList(const Json& json) {
  return std::get<NonTensorValue::List>(ParsePlain(json).variant());
}

TensorDict ParseTensorDict(const Json& node) {
  TensorDict td;
  if (node["kind"] == "lazy_stack") {
    std::vector<TensorDict> members;
    for (const Json& member : node["members"]) members.push_back(ParseTensorDict(member));
    td = Stack(std::move(members), node["stack_dim"]);
  } else {
    DimNames names;
    for (const Json& name : node.value("names", Json::array())) {
      names.push_back(name.is_null() ? std::nullopt : std::optional(name.get<std::string>()));
    }
    Entries entries;
    for (const Json& entry : node["entries"])
      entries.emplace_back(entry[0].get<std::string>(), ParseNode(entry[1]));
    td =
        TensorDict::FromEntries(entries, node["batch_size"].get<Shape>(), {.names = names}).value();
  }
  EXPECT_EQ(td.batch_size(), node["batch_size"].get<Shape>());
  return td;
}

bool Holds(const Json& predicate, const EntryInfo& leaf) {
  const auto test = predicate["test"].get<std::string>();
  const auto holds = [&](const Json& inner) { return Holds(inner, leaf); };
  const int64_t rank = std::ssize(leaf.shape);
  if (test == "key_prefix") return leaf.key.StartsWith(ParseKey(predicate["key"]));
  if (test == "key_last") return leaf.key.parts().back() == predicate["name"].get<std::string>();
  if (test == "ndim")
    return predicate["min"].get<int64_t>() <= rank && rank <= predicate["max"].get<int64_t>();
  if (test == "not") return !holds(predicate["of"]);
  if (test == "all") return std::ranges::all_of(predicate["of"], holds);
  if (test == "any") return std::ranges::any_of(predicate["of"], holds);
  if (test == "dtype") {
    return std::ranges::any_of(predicate["in"],
                               [&](const Json& name) { return DtypeOf(name) == leaf.dtype; });
  }
  const auto dim = predicate.at("dim").get<int64_t>();
  return dim >= -rank && dim < rank &&
         leaf.shape[dim < 0 ? dim + rank : dim] == predicate["equals"].get<int64_t>();
}

}  // namespace

const std::vector<Json>& ConformanceCases() {
  static const std::vector<Json> cases = [] {
    std::vector<Json> read;
    // The variable is for a program that has been moved to another machine.
    const char* moved = std::getenv("TDSERVE_TESTS_DIR");  // NOLINT(concurrency-mt-unsafe)
    const std::string path =
        absl::StrCat(moved != nullptr ? moved : TDSERVE_TESTS_DIR, "/conformance/cases.jsonl");
    std::ifstream file(path);
    if (!file) throw std::runtime_error("cannot read " + path);
    for (std::string line; std::getline(file, line);) read.push_back(Json::parse(line));
    return read;
  }();
  return cases;
}

NestedKey ParseKey(const Json& key) { return NestedKey(key.get<std::vector<std::string>>()); }

Value ParseNode(const Json& node) {
  const auto kind = node["kind"].get<std::string>();
  if (kind == "none") return {};
  if (kind == "tensor") return ParseTensor(node);
  if (kind == "tensordict" || kind == "lazy_stack") return ParseTensorDict(node);
  if (kind == "non_tensor")
    return NonTensor::Shared(ParsePlain(node["value"]), node["batch_size"].get<Shape>());
  if (kind == "non_tensor_stack")
    return NonTensor::Stack(ParsePlainList(node["values"]), node["batch_size"].get<Shape>())
        .value();
  if (kind == "values") return NonTensor::Stack(ParsePlainList(node["items"]));
  Value::List items;
  for (const Json& item : node.at("items")) items.push_back(ParseNode(item));
  return Value(std::move(items));
}

KeySet ParseKeySet(const Json& set) {
  if (set.contains("predicate")) {
    return KeySet::Where(
        [predicate = set["predicate"]](const EntryInfo& leaf) { return Holds(predicate, leaf); });
  }
  if (set.contains("rename")) {
    std::vector<KeySet::Move> moves;
    for (const Json& move : set["rename"]) moves.push_back({ParseKey(move[0]), ParseKey(move[1])});
    return KeySet::Rename(std::move(moves));
  }
  std::vector<NestedKey> keys;
  for (const Json& key : set.at("keys")) keys.push_back(ParseKey(key));
  return KeySet::Keys(keys);
}

KeysOptions ParseKeysOptions(const Json& args) {
  const std::map<std::string, std::function<bool(Kind)>> presets = {
      {"default", DefaultIsLeaf}, {"nontensor", IsLeafNonTensor}, {"always", [](Kind) {
                                                                     return true;
                                                                   }}};
  return {.include_nested = args.value("include_nested", false),
          .leaves_only = args.value("leaves_only", false),
          .is_leaf = presets.at(args.value("is_leaf", "default")),
          .sort = args.value("sort", false)};
}

absl::StatusOr<GetOptions> ParseGetOptions(const Json& args) {
  GetOptions options;
  if (args.contains("default")) options.default_value = ParseNode(args["default"]);
  if (args.value("as_list", false)) options.as = GetAs::kList;
  if (args.value("as_padded_tensor", false)) options.as = GetAs::kPaddedTensor;
  if (args.value("as_nested_tensor", false)) {
    options.as = args.value("layout", "jagged") == "jagged" ? GetAs::kJaggedTensor
                                                            : GetAs::kStridedNestedTensor;
  }
  options.padding.value = ParseFloat(args.value("padding_value", Json(0)));
  TD_ASSIGN_OR_RETURN(options.padding.side, ParsePaddingSide(args.value("padding_side", "right")));
  return options;
}

RowIndex ParseRowIndex(const Json& args) {
  if (args.contains("row")) return args["row"].get<int64_t>();
  if (args.contains("rows")) return RowIndex::Rows(args["rows"].get<std::vector<int64_t>>());
  if (args.contains("mask")) return RowIndex::Mask(args["mask"].get<std::vector<bool>>());
  const auto bound = [&](size_t i) {
    const Json& value = args.at("slice")[i];
    return value.is_null() ? std::nullopt : std::optional(value.get<int64_t>());
  };
  return Slice{bound(0), bound(1), bound(2).value_or(1)};
}

std::string ExceptionOf(const absl::Status& status) {
  const std::map<std::optional<Reason>, std::string> exceptions = {
      {Reason::kKeyNotFound, "KeyError"},       {Reason::kKeyConflict, "KeyError"},
      {Reason::kIndexOutOfRange, "IndexError"}, {Reason::kInvalidValue, "ValueError"},
      {Reason::kWrongType, "TypeError"},        {Reason::kIncompatible, "RuntimeError"},
      {Reason::kLocked, "RuntimeError"}};
  const auto found = exceptions.find(ReasonOf(status));
  return found != exceptions.end() ? found->second : status.ToString();
}

}  // namespace tdserve
