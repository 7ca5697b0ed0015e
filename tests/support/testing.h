#pragma once

#include <functional>
#include <string>
#include <vector>

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <absl/strings/str_cat.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tdserve/tensor_dict.h"
#include "tests/sim/sim_device.h"

#define EXPECT_OK(expression) EXPECT_EQ(::tdserve::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::tdserve::StatusOf(expression), absl::OkStatus())

// Kinds, keys, order, batch sizes, names, dtypes, shapes and values; not devices.
#define EXPECT_SAME(actual, ...) EXPECT_EQ(::tdserve::Dump(actual), ::tdserve::Dump(__VA_ARGS__))

// Fails with this reason, and with a message that holds `text`.
#define EXPECT_ERROR(expression, reason, text) \
  EXPECT_TRUE(::tdserve::IsError(::tdserve::StatusOf(expression), Reason::reason, text))

namespace tdserve {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

testing::AssertionResult IsError(const absl::Status& status, Reason reason, std::string_view text);

// Everything about a value but its device, as text. Large tensors are hashed.
std::string Dump(const Value& value);
template <typename T>
std::string Dump(const absl::StatusOr<T>& result) {
  return result.ok() ? Dump(*result) : result.status().ToString();
}

// Builders throw on failure, which fails the test.
using Entries = std::vector<std::pair<NestedKey, Value>>;
TensorDict Dict(const Entries& entries, Shape batch_size = {});
TensorDict Stack(std::vector<TensorDict> members, int64_t stack_dim = 0);
at::Tensor Longs(const std::vector<int64_t>& values);
at::Tensor Floats(const std::vector<double>& values);
at::Tensor Scalar(int64_t value);
at::Tensor Counting(const Shape& shape, c10::ScalarType dtype = at::kLong);  // 0, 1, 2 and so on.
JaggedTensor Jagged(const std::vector<std::vector<int64_t>>& rows);
NonTensor Strings(const std::vector<std::string>& values);

// Every dtype that a TensorDict can hold.
std::vector<c10::ScalarType> AllDtypes();

// Waits for what happens in the background, for up to 20 seconds.
bool Eventually(const std::function<bool()>& condition);

inline c10::Device SimDevice() { return {c10::kPrivateUse1, 0}; }

// "cpu" and "sim:0", and then the device that TDSERVE_TEST_DEVICE names, such as cuda:0.
std::vector<std::string> TestDevices();

// A suite that runs on each of TestDevices().
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  static c10::Device device() { return {GetParam()}; }
  static TensorDict OnDevice(const TensorDict& td) { return td.To(device()).value(); }
};

#define ON_EACH_DEVICE(Suite)                                                                \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(TestDevices()), [](const auto& test) { \
    return test.param.substr(0, test.param.find(':'));                                       \
  })

}  // namespace tdserve
