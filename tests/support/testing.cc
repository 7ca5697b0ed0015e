#include "tests/support/testing.h"

#include <cstdlib>

#include <ATen/ops/tensor.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>
#include <absl/time/clock.h>

#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/device/device.h"
#include "core/model/node.h"

namespace tdserve {
namespace {

constexpr int64_t kMaxListedElements = 64;

template <typename Items, typename Format>
std::string List(const Items& items, const Format& format) {
  return "[" +
         absl::StrJoin(items, ", ",
                       [&](std::string* out, const auto& item) { *out += format(item); }) +
         "]";
}

std::string DumpTensor(const at::Tensor& tensor) {
  const at::Tensor host = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
  const std::string_view bytes(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
  std::string content;
  if (host.numel() > kMaxListedElements) {
    content = absl::StrCat("#", std::hash<std::string_view>()(bytes));
  } else if (host.scalar_type() == at::kLong) {
    content = absl::StrJoin(HostValues(host), " ");
  } else {
    content = absl::BytesToHexString(bytes);
  }
  return absl::StrCat(DtypeName(host.scalar_type()), FormatShape(host.sizes()), "(", content, ")");
}

std::string DumpTensorDict(const TensorDict& td) {
  std::string head = FormatShape(td.batch_size());
  if (const DimNames names = td.names(); names != DimNames(names.size())) {
    head += List(names, [](const auto& name) { return name.value_or("None"); });
  }
  if (td.is_lazy_stack())
    return absl::StrCat("stack", head, "@", td.stack_dim(), List(td.members(), DumpTensorDict));
  std::string items;
  for (const auto& [name, value] : EntriesOf(td).items())
    absl::StrAppend(&items, Quote(name), ": ", Dump(value), "; ");
  return absl::StrCat("dict", head, "{", items, "}");
}

}  // namespace

testing::AssertionResult IsError(const absl::Status& status, Reason reason, std::string_view text) {
  if (ReasonOf(status) == reason && status.message().find(text) != std::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "expected " << ReasonName(reason) << " with '" << text << "', got " << status;
}

std::string Dump(const Value& value) {
  if (const auto* tensor = value.get_if<at::Tensor>()) return DumpTensor(*tensor);
  if (const auto* td = value.get_if<TensorDict>()) return DumpTensorDict(*td);
  if (const auto* data = value.get_if<NonTensor>()) {
    // The index tells 1 from 1.0 and from True.
    return absl::StrCat(data->is_stack() ? "values" : "shared", FormatShape(data->batch_size()),
                        List(data->values(), [](const NonTensorValue& item) {
                          return absl::StrCat(item.variant().index(), ":", item.ToString());
                        }));
  }
  if (const auto* jagged = value.get_if<JaggedTensor>()) {
    const JaggedTensor host =
        JaggedTensor::Create(jagged->values().cpu(), jagged->offsets(), jagged->ragged_dim())
            .value();
    std::vector<at::Tensor> rows;
    rows.reserve(host.size());
    for (int64_t row = 0; row < host.size(); ++row) rows.push_back(host[row]);
    return "jagged" + List(rows, DumpTensor);
  }
  if (const auto* nested = value.get_if<StridedNestedTensor>())
    return "strided" + List(nested->tensors, DumpTensor);
  if (const auto* list = value.get_if<Value::List>())
    return List(*list, [](const Value& item) { return Dump(item); });
  return "none";
}

TensorDict Dict(const Entries& entries, Shape batch_size) {
  return TensorDict::FromEntries(entries, std::move(batch_size)).value();
}

TensorDict Stack(std::vector<TensorDict> members, int64_t stack_dim) {
  return TensorDict::LazyStack(std::move(members), stack_dim).value();
}

at::Tensor Longs(const std::vector<int64_t>& values) { return HostTensor(values); }
at::Tensor Floats(const std::vector<double>& values) { return at::tensor(values, at::kFloat); }
at::Tensor Scalar(int64_t value) { return at::full({}, value, at::kLong); }

at::Tensor Counting(const Shape& shape, c10::ScalarType dtype) {
  return at::arange(c10::multiply_integers(shape), at::kLong).view(shape).to(dtype);
}

JaggedTensor Jagged(const std::vector<std::vector<int64_t>>& rows) {
  std::vector<int64_t> values;
  std::vector<int64_t> offsets = {0};
  for (const std::vector<int64_t>& row : rows) {
    values.insert(values.end(), row.begin(), row.end());
    offsets.push_back(std::ssize(values));
  }
  return JaggedTensor::Create(Longs(values), Longs(offsets)).value();
}

NonTensor Strings(const std::vector<std::string>& values) {
  return NonTensor::Stack({values.begin(), values.end()});
}

std::vector<c10::ScalarType> AllDtypes() {
  std::vector<c10::ScalarType> dtypes;
  for (int8_t number = 0; number < static_cast<int8_t>(c10::ScalarType::Undefined); ++number) {
    const auto dtype = static_cast<c10::ScalarType>(number);
    if (!DtypeName(dtype).empty()) dtypes.push_back(dtype);
  }
  return dtypes;
}

bool Eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Seconds(20);
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(2));
  }
  return true;
}

std::vector<std::string> TestDevices() {
  std::vector<std::string> devices = {"cpu", "sim:0"};
  if (const char* extra = std::getenv("TDSERVE_TEST_DEVICE")) {  // NOLINT(concurrency-mt-unsafe)
    devices.push_back(OpenDevice(extra).value().str());
  }
  return devices;
}

}  // namespace tdserve
