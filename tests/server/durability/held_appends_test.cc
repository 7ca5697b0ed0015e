// Logs of small appends, read back joined.

#include <filesystem>
#include <fstream>
#include <map>
#include <random>

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <absl/strings/str_join.h>

#include "core/base/names.h"
#include "server/durability/log_reader.h"
#include "server/durability/write_log.h"
#include "tdserve/v1/replay.pb.h"
#include "tdserve/v1/service.pb.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Each entry follows from the ids. Some have lengths that need padding, and one has no bytes.
TensorDict RowsWith(const at::Tensor& ids) {
  const int64_t count = ids.size(0);
  return Dict(
      {{"odd", ids.remainder(2).to(at::kBool)},
       {"none", at::zeros({count, 0})},
       {"next", Dict({{"obs", ids.unsqueeze(1).add(at::arange(3)).to(at::kShort)}}, {count})},
       {"id", ids}},
      {count});
}

v1::LoggedWrite AppendTo(const std::string& name, v1::AppendRequest request = {}) {
  request.set_name(name);
  v1::LoggedWrite write;
  write.set_name(name);
  write.set_method("Append");
  write.set_request(request.SerializeAsString());
  return write;
}

v1::LoggedWrite By(uint64_t caller, uint64_t number, std::string_view id, v1::LoggedWrite write) {
  write.mutable_caller()->set_name_hash(caller);
  write.mutable_caller()->set_call_number(number);
  write.set_request_id(id);
  return write;
}

class HeldAppendsTest : public DeviceTest {
 protected:
  struct Applied {
    v1::LoggedWrite write;
    TensorDict rows;
  };

  void SetUp() override {
    std::filesystem::create_directory(folder_);
    log_ = std::make_unique<WriteLog>(
        WriteLog::Options{.folder = folder_, .max_bytes = 1 << 30, .on_needs_checkpoint = [] {}},
        messages_);
    ASSERT_OK(log_->Cut());
    log_->EndCheckpoint(absl::OkStatus());
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::filesystem::path path() const { return folder_ / LogFileName(1); }

  // The versions count from 1. Returns where the write begins.
  LogPlace Write(v1::LoggedWrite write, const TensorDict& rows) {
    const LogPlace place{1, static_cast<int64_t>(std::filesystem::file_size(path()))};
    write.set_version(++version_);
    EXPECT_OK(log_->Append(std::move(write), ValueWriter::Create(rows).value().get()));
    return place;
  }
  LogPlace Write(v1::LoggedWrite write, int64_t count = 1) {
    next_id_ += count;
    return Write(std::move(write), RowsWith(at::arange(next_id_ - count, next_id_)));
  }

  absl::StatusOr<std::vector<Applied>> Read(
      std::optional<LogPlace> stop_at = {},
      const std::function<bool(const TensorDict&)>& refuses = nullptr) const {
    std::vector<Applied> applied;
    const auto apply = [&](const v1::LoggedWrite& write, const Value& value) {
      EXPECT_EQ(value.get<TensorDict>().device(), write.on_host() ? c10::kCPU : device());
      const TensorDict rows = value.get<TensorDict>().To(c10::kCPU).value();
      if (refuses && refuses(rows)) return absl::ResourceExhaustedError("refused");
      applied.push_back({write, rows});
      return absl::OkStatus();
    };
    if (const auto read = ReadLog({folder_, 1, device(), stop_at, apply}); !read.ok())
      return read.status();
    return applied;
  }

  static std::vector<int64_t> IdsIn(const TensorDict& rows) {
    const at::Tensor ids = rows.GetTensor("id").value();
    return HostValues(ids).vec();
  }

  // Such as "a v3: 0 1 2", with the request id if there is one.
  static std::vector<std::string> Describe(const std::vector<Applied>& applied) {
    std::vector<std::string> lines;
    lines.reserve(applied.size());
    for (const auto& [write, rows] : applied) {
      lines.push_back(absl::StrCat(write.name(), " v", write.version(),
                                   write.request_id().empty() ? "" : " ", write.request_id(), ": ",
                                   absl::StrJoin(IdsIn(rows), " ")));
    }
    return lines;
  }

  const std::filesystem::path folder_ = std::filesystem::temp_directory_path() / RandomId();
  Log messages_{nullptr};
  std::unique_ptr<WriteLog> log_;
  uint64_t version_ = 0;
  int64_t next_id_ = 0;
};
ON_EACH_DEVICE(HeldAppendsTest);

TEST_P(HeldAppendsTest, ThoseToOneNameBecomeOneWithTheLastVersion) {
  Write(AppendTo("a"), 1);
  Write(AppendTo("b"), 2);
  Write(AppendTo("a"), 3);
  Write(AppendTo("b"), 1);
  const std::vector<Applied> applied = Read().value();
  ASSERT_THAT(Describe(applied), ElementsAre("a v3: 0 3 4 5", "b v4: 1 2 6"));
  EXPECT_SAME(applied[0].rows, RowsWith(Longs({0, 3, 4, 5})).To(c10::kCPU));
  EXPECT_EQ(applied[0].write.request(), AppendTo("a").request());
}

TEST_P(HeldAppendsTest, OnesWhoseRepliesAreKeptStayAlone) {
  Write(By(7, 1, "early", AppendTo("a")));
  Write(By(7, 2, "early too", AppendTo("a")));
  Write(By(8, 5, "last", AppendTo("a")));
  Write(By(8, 4, "given up on", AppendTo("a")));
  Write(By(7, 1000, "old round.0", AppendTo("a")));
  Write(By(7, 2000, "round.0", AppendTo("a")));
  Write(By(7, 2002, "round.2", AppendTo("a")));
  v1::LoggedWrite without_caller = AppendTo("a");
  without_caller.set_request_id("no caller");
  Write(without_caller);
  Write(without_caller);
  EXPECT_THAT(Describe(Read().value()),
              ElementsAre("a v2: 0 1", "a v3 last: 2", "a v5: 3 4", "a v6 round.0: 5",
                          "a v7 round.2: 6", "a v8 no caller: 7", "a v9 no caller: 8"));
}

TEST_P(HeldAppendsTest, OnesThatCouldGiveAnotherOutcomeStayAlone) {
  v1::AppendRequest inferred;
  inferred.add_inferred();
  v1::AppendRequest conditional;
  conditional.set_expected_version(1);
  std::vector<v1::LoggedWrite> writes(3, AppendTo("a"));
  writes[0].set_method("AppendToQueue");
  writes[1].add_new_names("a");
  v1::AppendToReplayRequest with_priorities;
  for (const double priority : {1, 2}) with_priorities.add_priorities(priority);
  writes[2].set_method("AppendToReplay");
  writes[2].set_request(with_priorities.SerializeAsString());
  writes.push_back(AppendTo("a", inferred));
  writes.push_back(AppendTo("a", conditional));
  for (const v1::LoggedWrite& write : writes) {
    for (int i = 0; i < 2; ++i) Write(write);
  }
  for (const TensorDict& rows :
       {Dict({{"x", Jagged({{1, 2}})}}, {1}), Dict({{"x", Strings({"text"})}}, {1}),
        Stack({Dict({{"x", Scalar(1)}})}), Dict({{"x", Longs({})}}, {0}), Dict({}, {1 << 20}),
        Dict({{"x", Longs({1})}})}) {
    for (int i = 0; i < 2; ++i) Write(AppendTo("a"), rows);
  }
  const std::vector<Applied> applied = Read().value();
  ASSERT_EQ(applied.size(), version_);
  for (size_t i = 0; i < applied.size(); ++i) EXPECT_EQ(applied[i].write.version(), i + 1);
}

TEST_P(HeldAppendsTest, AChangeOfBoundPlaceOrDtypeStartsAnother) {
  v1::AppendRequest bounded;
  bounded.set_max_rows(3);
  v1::LoggedWrite on_host = AppendTo("a");
  on_host.set_on_host(true);
  for (const v1::LoggedWrite& write : {AppendTo("a", bounded), on_host, AppendTo("a")}) {
    for (int i = 0; i < 2; ++i) Write(write);
  }
  for (const c10::ScalarType dtype : {at::kInt, at::kFloat}) {
    for (int i = 0; i < 2; ++i)
      Write(AppendTo("a"), Dict({{"id", Longs({i})}, {"x", Counting({1}, dtype)}}, {1}));
  }
  EXPECT_THAT(Describe(Read().value()),
              ElementsAre("a v2: 0 1", "a v4: 2 3", "a v6: 4 5", "a v8: 0 1", "a v10: 0 1"));
}

TEST_P(HeldAppendsTest, AFailureNamesTheFirstAppendAtFaultAndTheLogCanBeDroppedFromThere) {
  std::vector<LogPlace> places;
  for (const char* name : {"a", "b", "a", "b", "a", "b"}) places.push_back(Write(AppendTo(name)));
  // That of "a" is met first, and lies later.
  const auto is_bad = [](const TensorDict& rows) {
    return std::ranges::any_of(IdsIn(rows), [](int64_t id) { return id == 3 || id == 4; });
  };
  EXPECT_THAT(Read({}, is_bad).status().message(),
              HasSubstr(absl::StrCat("refused. To keep the checkpoint and the 3 writes before that "
                                     "place and lose all later ones, start with --drop-log-from ",
                                     places[3].ToString())));
  EXPECT_THAT(Describe(Read(places[3], is_bad).value()), ElementsAre("a v3: 0 2", "b v2: 1"));
}

TEST_P(HeldAppendsTest, WhatIsRefusedAsOneIsAppliedSingly) {
  for (int i = 0; i < 3; ++i) Write(AppendTo("a"));
  const auto is_large = [](const TensorDict& rows) { return IdsIn(rows).size() > 1; };
  EXPECT_THAT(Describe(Read({}, is_large).value()), ElementsAre("a v1: 0", "a v2: 1", "a v3: 2"));
}

// It is long enough for several batches, and has writes of several frames.
TEST_P(HeldAppendsTest, NoRowPassesAnotherOfItsNameOrAnyOtherKindOfWrite) {
  using Stretch = std::map<std::string, std::vector<int64_t>>;  // Between two other writes.
  std::mt19937 chance(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<Stretch> expected(1);
  LogPlace late;
  for (int i = 0; i < 2000; ++i) {
    v1::LoggedWrite write = By(chance() % 4, i, "id", AppendTo(absl::StrCat(chance() % 3)));
    const bool is_other = chance() % 400 == 0;
    const int64_t count = chance() % 500 == 0 ? 100'000 : 1 + (chance() % 1500);
    if (is_other) write.set_method("Put");
    if (is_other) expected.emplace_back();
    for (int64_t row = 0; row < count; ++row)
      expected.back()[write.name()].push_back(next_id_ + row);
    const LogPlace place = Write(write, count);
    if (i == 1900) late = place;
  }
  ASSERT_GT(late.offset, 20 << 20);

  const std::vector<Applied> applied = Read().value();
  EXPECT_LT(applied.size(), 200);
  std::vector<Stretch> actual(1);
  for (const auto& [write, rows] : applied) {
    if (write.method() == "Put") actual.emplace_back();
    std::ranges::copy(IdsIn(rows), std::back_inserter(actual.back()[write.name()]));
    const TensorDict whole = RowsWith(rows.GetTensor("id").value());
    for (const NestedKey& key : {NestedKey("odd"), NestedKey({"next", "obs"})})
      ASSERT_TRUE(rows.GetTensor(key)->equal(whole.GetTensor(key).value()));
  }
  EXPECT_TRUE(actual == expected);

  std::fstream(path(), std::ios::in | std::ios::out).seekp(late.offset + 30).write("damage", 6);
  EXPECT_THAT(Read().status().message(),
              HasSubstr(absl::StrCat("at byte ", late.offset,
                                     ": it is damaged. To keep the checkpoint and the 1900")));
}

}  // namespace
}  // namespace tdserve
