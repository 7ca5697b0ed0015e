#include "tdserve/pipeline.h"

#include <ATen/ops/arange.h>

#include "tests/support/test_server.h"

namespace tdserve {
namespace {

TensorDict Rows(const std::vector<int64_t>& values) {
  return Dict({{"x", Longs(values)}}, {std::ssize(values)});
}

class PipelineTest : public ServerTest {};
ON_EACH_DEVICE(PipelineTest);

TEST_P(PipelineTest, CallsRunInOrderAndGiveWhatTheyWouldAlone) {
  const RemoteTensorDict td = client()["td"];
  Pipeline calls(client());
  const auto put = calls.Put("td", Rows({1, 2}), {.expected_version = 0});
  const auto appended = calls.Append("td", Rows({3}));
  const auto before = calls.Fetch(td);
  const auto set = calls.Set("td", "x", Longs({4, 5, 6}));
  const auto last = calls.Get(td.Index(2), "x");
  const auto absent = calls.Get(td, "absent", {.default_value = Scalar(7)});
  const auto deleted = calls.Delete("td");
  EXPECT_TRUE(absl::IsFailedPrecondition(put.result().status()));
  ASSERT_OK(calls.Run());

  EXPECT_LT(put.result().value(), appended.result().value().version);
  EXPECT_LT(appended.result()->version, set.result().value());
  EXPECT_EQ(appended.result()->first_row_id, 2);
  EXPECT_SAME(before.result(), Rows({1, 2, 3}));
  EXPECT_SAME(last.result(), Scalar(6));
  EXPECT_SAME(absent.result(), Scalar(7));
  EXPECT_OK(deleted.result());
  EXPECT_OK(calls.Run());
  EXPECT_FALSE(client().Contains("td").value());
}

TEST_P(PipelineTest, AHandleOfAnotherClientKeepsItsPlaceInTheOrder) {
  const RemoteTensorDict td = Client::Connect(server().address()).value()["td"];
  Pipeline calls(client());
  calls.Put("td", Rows({1}));
  const auto between = calls.Fetch(td);
  calls.Put("td", Rows({2}));
  ASSERT_OK(calls.Run());
  EXPECT_SAME(between.result(), Rows({1}));
}

TEST_P(PipelineTest, AFailureStopsNoOtherCall) {
  Pipeline calls(client());
  calls.Append("td", Rows({1}));
  calls.Fetch(client()["absent"]);
  const auto large = calls.Put("td", Dict({{"x", at::arange(1 << 20)}}));
  const auto garbled = calls.Delete("\xff");
  const auto stale = calls.Delete("td", {.expected_version = 0});
  calls.Append("td", Rows({2}));
  EXPECT_ERROR(calls.Run(), kNameNotFound, "absent");
  EXPECT_ERROR(large.result(), kLimitExceeded, "outside the pipeline");
  EXPECT_ERROR(garbled.result(), kInvalidValue, "not UTF-8");
  EXPECT_ERROR(stale.result(), kVersionConflict, "version");
  EXPECT_SAME(client()["td"].Fetch(), Rows({1, 2}));
}

TEST_P(PipelineTest, RepliesMayOutgrowTheSocketsAndTheSharedMemory) {
  const at::Tensor large = at::arange(1'500'000);
  const RemoteTensorDict td = Put(Dict({{"large", large}, {"small", Scalar(1)}}));
  Pipeline calls(client());
  const std::vector got = {calls.Get(td, "large"), calls.Get(td, "large")};
  for (int i = 0; i < 1000; ++i) calls.Get(td, "small");
  ASSERT_OK(calls.Run());
  for (const auto& each : got) EXPECT_TRUE(each.result()->get<at::Tensor>().equal(large));
  EXPECT_TRUE(td.GetTensor("large").value().equal(large));
}

TEST_P(PipelineTest, ARunThatIsOutOfTimeFailsEveryCall) {
  Pipeline calls(client());
  calls.Fetch(client()["td"]);
  const auto put = calls.Put("td", Rows({1}));
  EXPECT_TRUE(absl::IsDeadlineExceeded(calls.Run({.deadline = absl::UnixEpoch()})));
  EXPECT_TRUE(absl::IsDeadlineExceeded(put.result().status()));
  EXPECT_FALSE(client().Contains("td").value());
}

}  // namespace
}  // namespace tdserve
