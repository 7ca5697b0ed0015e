#include "tests/support/random_tree.h"

#include <array>

#include "core/base/shape.h"
#include "tests/support/testing.h"

namespace tdserve {

Shape RandomTrees::BatchSize() {
  Shape batch_size(Below(3));
  for (int64_t& size : batch_size) size = Below(4);
  return batch_size;
}

TensorDict RandomTrees::Tree(const Shape& batch_size, int depth) {
  if (options_.lazy_stacks && !batch_size.empty() && Below(3) == 0) {
    const int64_t dim = Below(std::ssize(batch_size));
    std::vector<TensorDict> members;
    members.reserve(batch_size[dim]);
    // Alike members travel as a column.
    for (int64_t i = 0; i < batch_size[dim]; ++i) {
      members.push_back(i > 0 && Below(2) == 0 ? members.back()
                                               : Tree(Erased(batch_size, dim), depth + 1));
    }
    if (!members.empty()) return Stack(std::move(members), dim);
  }
  constexpr std::array kNames = {"a", "b", "a.b", "", "é", "obs", "0", "next"};
  TensorDict td = TensorDict::Create(batch_size).value();
  for (int64_t count = Below(4) + (options_.empty_tensordicts ? 0 : 1); count > 0; --count) {
    EXPECT_OK(td.Set(kNames.at(Below(kNames.size())), Entry(batch_size, depth)));
  }
  return td;
}

Value RandomTrees::Entry(const Shape& batch_size, int depth) {
  const int64_t choice = Below(8);
  Shape shape = batch_size;
  if (Below(2) == 0) shape.push_back(Below(4));
  if (choice < 2 && depth < 3) return Tree(shape, depth + 1);
  if (choice == 2) return NonTensor::Shared(Plain(0));
  if (choice == 3 && !batch_size.empty()) {
    std::vector<NonTensorValue> values(c10::multiply_integers(batch_size));
    for (NonTensorValue& value : values) value = Plain(0);
    return NonTensor::Stack(std::move(values), batch_size).value();
  }
  if (choice == 4 && !shape.empty()) {
    std::vector<int64_t> offsets = {0};
    for (int64_t row = 0; row < shape[0]; ++row) offsets.push_back(offsets.back() + Below(4));
    const int64_t ragged_dim = std::ssize(shape);
    shape = Erased(shape, 0);
    shape.push_back(offsets.back());
    return JaggedTensor::Create(Tensor(shape), Longs(offsets), ragged_dim).value();
  }
  return Tensor(shape);
}

at::Tensor RandomTrees::Tensor(const Shape& shape) {
  static const std::vector<c10::ScalarType> dtypes = AllDtypes();
  const c10::ScalarType dtype = dtypes[Below(std::ssize(dtypes))];
  const bool transposed = shape.size() == 2 && Below(3) == 0;
  at::Tensor tensor = at::empty(transposed ? Shape{shape[1], shape[0]} : shape, dtype);
  auto* bytes = static_cast<uint8_t*>(tensor.mutable_data_ptr());
  // Below 0x7C no float is a NaN, whose payload a kernel may change.
  for (size_t i = 0; i < tensor.nbytes(); ++i) bytes[i] = Below(dtype == at::kBool ? 2 : 0x7C);
  return transposed ? tensor.t() : tensor;
}

NonTensorValue RandomTrees::Plain(int depth) {
  switch (Below(depth < 2 ? 8 : 6)) {
    case 0:
      return {};
    case 1:
      return Below(2) == 0;
    case 2:
      return Below(100) - 50;
    case 3:
      return static_cast<double>(Below(100)) / 8;
    case 4:
      return std::string(Below(3), 'x');
    case 5:
      return NonTensorValue::Bytes{std::string(Below(3), '\xff')};
    case 6:
      return NonTensorValue::List{Plain(depth + 1), Plain(depth + 1)};
    default:
      return NonTensorValue::Map{{"z", Plain(depth + 1)}, {"a", Plain(depth + 1)}};
  }
}

}  // namespace tdserve
