// Views of the batch, edits of keys, and data that is on the server already.

#include <ATen/ops/_efficientzerotensor.h>

#include "tests/support/test_server.h"

namespace tdserve {
namespace {

using testing::HasSubstr;

class RemoteViews : public ServerTest {};
ON_EACH_DEVICE(RemoteViews);

TEST_P(RemoteViews, GiveWhatTheLocalMethodsGive) {
  const TensorDict td = Dict({{"x", Counting({4, 1, 3, 2})}}, {4, 1, 3});
  const RemoteTensorDict remote = Put(td);
  EXPECT_SAME(remote.IndexAlong(-1, Slice{1}).Fetch(), td.IndexAlong(-1, Slice{1}));
  EXPECT_SAME(remote.IndexPoints({0, 2}, {{3, 1}, {0, 2}}).Fetch(),
              td.IndexPoints({0, 2}, {{3, 1}, {0, 2}}));
  EXPECT_SAME(remote.Reshape({2, -1}).Fetch(), td.Reshape({2, -1}));
  EXPECT_SAME(remote.Flatten(1).Fetch(), td.Flatten(1));
  EXPECT_SAME(remote.Unflatten(0, {2, 2}).Fetch(), td.Unflatten(0, {2, 2}));
  EXPECT_SAME(remote.Squeeze().Fetch(), td.Squeeze());
  EXPECT_SAME(remote.Squeeze(0).Fetch(), td);
  EXPECT_SAME(remote.Unsqueeze(-1).Fetch(), td.Unsqueeze(-1));
}

TEST_P(RemoteViews, OnlyTheBoxOfANarrowedTensorTravels) {
  const at::Tensor w = Counting({256, 512});
  const RemoteTensorDict remote = Put(Dict({{"w", w}}));
  const int64_t before = client().traffic().received_bytes;
  const at::Tensor box = w.narrow(0, 8, 100).narrow(1, 500, 12);
  EXPECT_SAME(remote.Narrow({{"w", 0, 8, 100}, {"w", -1, -12, 12}}).Fetch(), Dict({{"w", box}}));
  EXPECT_LT(client().traffic().received_bytes - before, box.numel() * 8 + 200);
}

TEST_P(RemoteViews, ANarrowedViewOfAppendedRowsCanBeSavedAndAppendedTo) {
  const at::Tensor x = Counting({4, 6});
  for (int i = 0; i < 2; ++i)
    ASSERT_OK(client().Append("rows", Dict({{"x", x.narrow(0, 2 * i, 2)}}, {2})));
  ASSERT_OK(client()["rows"].Narrow({{"x", 1, 2, 3}}).Index(Slice{0, 3}).SaveAs("cut"));
  ASSERT_OK(client().Append("cut", Dict({{"x", x.narrow(1, 2, 3).narrow(0, 3, 1)}}, {1})));
  EXPECT_SAME(client()["cut"].Fetch(), Dict({{"x", x.narrow(1, 2, 3)}}, {4}));
  EXPECT_SAME(client()["rows"].Fetch(), Dict({{"x", x}}, {4}));
}

TEST_P(RemoteViews, KeysAreRenamedKeptAndDroppedInOneWrite) {
  const RemoteTensorDict td = Put(Dict({{"a", Scalar(1)}, {"b", Scalar(2)}, {"c", Scalar(3)}}));
  EXPECT_ERROR(td.RenameKey("a", "b", {.safe = true}), kKeyConflict, "exists already");
  EXPECT_ERROR(td.RenameKey("a", {"b", "x"}), kKeyConflict, "nothing can lie under it");
  EXPECT_ERROR(td.GetTensor("z"), kKeyNotFound, R"(the keys are "a", "b", "c")");
  const uint64_t version = td.RenameKey("a", {"a", "inner"}).value();
  ASSERT_OK(td.SelectInPlace({"a", "b"}));
  EXPECT_ERROR(td.ExcludeInPlace({"b"}, {.expected_version = version}), kVersionConflict, "");
  ASSERT_OK(td.ExcludeInPlace({"b"}));
  EXPECT_SAME(td.Fetch(), Dict({{{"a", "inner"}, Scalar(1)}}));
}

TEST_P(RemoteViews, AHandleIsCopiedOnItsServerAndPassesThroughTheClientOtherwise) {
  const TensorDict td = Dict({{"x", Counting({4, 1 << 14})}}, {4});
  const RemoteTensorDict source = Put(td);
  const Traffic before = client().traffic();
  ASSERT_OK(client().AppendFrom("copy", source.Index(Slice{0, 2})));
  ASSERT_OK(client()["copy"].UpdateFrom(source.Index(Slice{2, 4})));
  EXPECT_LT(client().traffic().sent_bytes - before.sent_bytes, 1000);
  EXPECT_LT(client().traffic().received_bytes - before.received_bytes, 1000);
  EXPECT_SAME(client()["copy"].Fetch(), td.Index(Slice{2, 4}));
  EXPECT_ERROR(client().AppendFrom("copy", client()["absent"]), kNameNotFound, R"("absent")");

  const TestServer other("cpu");
  ASSERT_OK(other.client().AppendFrom("far", source));
  EXPECT_SAME(other.client()["far"].Fetch(), td);
}

TEST_P(RemoteViews, SamplesAndGroupsArePadded) {
  const RemoteTensorDict td =
      Put(Dict({{"j", Jagged({{1}, {2, 3}, {4}})}, {"uid", Longs({0, 1, 0})}}, {3}));
  const PadOptions padding{.by_key = {{"j", 9}}};
  const PaddedSample sampled =
      td.SamplePadded(3, padding, {.replacement = false, .with_ids = true}).value();
  const Padded expected = td.Index(RowIndex::Rows(sampled.ids)).FetchPadded(padding).value();
  EXPECT_SAME(sampled.rows, expected.values);
  EXPECT_SAME(sampled.lengths, expected.lengths);
  const PaddedGroups groups = td.GroupBy("uid")->FetchPadded(padding).value();
  EXPECT_SAME(groups.values[0].GetTensor("j"), Longs({1, 9, 4, 9}).view({2, 2}));
  EXPECT_SAME(groups.lengths[1].GetTensor("j"), Longs({2}));
}

TEST_P(RemoteViews, ASharedValueStaysSharedOnRequest) {
  const TensorDict rows = Dict({{"error", NonTensor::Shared({})}}, {2});
  for (int i = 0; i < 2; ++i) ASSERT_OK(client().Append("td", rows, {.keep_shared = true}));
  EXPECT_SAME(client()["td"].Fetch(), Dict({{"error", NonTensor::Shared({})}}, {4}));
}

TEST_P(RemoteViews, TiedWeightsAreSentOnceAndStaySeparateEntries) {
  const at::Tensor weight = Counting({1 << 10, 1 << 8});
  const int64_t before = client().traffic().sent_bytes;
  const RemoteTensorDict td = Put(Dict({{"a", weight}, {"b", weight.detach()}}, {1 << 10}));
  EXPECT_LT(client().traffic().sent_bytes - before, weight.nbytes() * 3 / 2);
  // Enough writes that blocks are rewritten, which must not reuse memory that "b" still has.
  for (int64_t row = 0; row < 1 << 10; row += 64)
    ASSERT_OK(td.SetRows(Slice{row, row + 64}, Dict({{"a", weight.slice(0, 0, 64).neg()}}, {64})));
  EXPECT_SAME(td.GetTensor("b"), weight);
}

TEST_P(RemoteViews, ATensorWithoutMemoryIsRefusedByItsKey) {
  const at::Tensor freed = Counting({4});
  const TensorDict td = Dict({{"weight", freed}});
  freed.storage().unsafeGetStorageImpl()->reset();
  EXPECT_ERROR(client().Put("td", td), kWrongType, R"(key "weight": the tensor of shape [4])");
  EXPECT_ERROR(TensorDict().Set("grad", at::_efficientzerotensor({4})), kWrongType, "no memory");
}

TEST_P(RemoteViews, ATimeoutSaysWhatWasFound) {
  const auto timed_out = [&](WaitOptions options) {
    options.timeout = absl::Milliseconds(1);
    return std::string(client().Wait("td", options).status().message());
  };
  EXPECT_THAT(timed_out({}), HasSubstr("no such tensordict"));
  const uint64_t version = client().Append("td", Dict({}, {3}), {.max_rows = 8})->version;
  EXPECT_THAT(timed_out({.min_rows = 8}), HasSubstr("it has 3 of 8 rows"));
  EXPECT_THAT(timed_out({.newer_than = version}), HasSubstr(absl::StrCat("at version ", version)));
  EXPECT_ERROR(client().Wait("td", {.min_rows = 9}), kInvalidValue, "max_rows is 8");
}

}  // namespace
}  // namespace tdserve
