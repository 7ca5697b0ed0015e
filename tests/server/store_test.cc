#include "server/store.h"

#include <thread>

#include "server/worker_pool.h"
#include "tests/support/test_server.h"

namespace tdserve {
namespace {

TensorDict Holding(int64_t value) { return Dict({{"x", Scalar(value)}}); }

class StoreTest : public testing::Test {
 protected:
  FakeClock clock_;
  Store store_{{.result_ttl = absl::Seconds(60), .clock = clock_.AsFunction()}};
};

TEST_F(StoreTest, VersionsNeverRepeatEvenAcrossDeletionsAndRestarts) {
  const uint64_t first = store_.Put("a", Holding(1), {}).value();
  ASSERT_OK(store_.Delete("a", first));
  const uint64_t second = store_.Put("a", Holding(2), {}).value();
  EXPECT_GT(second, first);
  clock_.Advance(absl::Milliseconds(1));
  EXPECT_GT(Store({.clock = clock_.AsFunction()}).Put("a", Holding(3), {}).value(), second);
}

TEST_F(StoreTest, ExpectedVersionsGuardEveryWrite) {
  const uint64_t version = store_.Put("a", Holding(1), {.expected_version = 0}).value();
  EXPECT_ERROR(store_.Put("a", Holding(2), {.expected_version = 0}), kVersionConflict,
               "expected no such name");
  EXPECT_ERROR(store_.Put("b", Holding(2), {.expected_version = version}), kVersionConflict,
               "found no such name");
  EXPECT_ERROR(store_.Update("a", version + 1, [](auto&) { return absl::OkStatus(); }),
               kVersionConflict, "");
  EXPECT_ERROR(store_.Delete("a", version + 1), kVersionConflict, "");
  EXPECT_EQ(store_.Read("a")->number, version);
}

TEST_F(StoreTest, AReaderKeepsItsVersionAndAFailedWriteLeavesNoTrace) {
  ASSERT_OK(store_.Put("a", Holding(1), {}));
  const Version pinned = store_.Read("a").value();
  EXPECT_FALSE(store_
                   .Update("a", {},
                           [](auto& td) {
                             return td.Set("x", Scalar(2)).ok() ? absl::AbortedError("")
                                                                : absl::OkStatus();
                           })
                   .ok());
  EXPECT_SAME(store_.Read("a")->content, Holding(1));
  ASSERT_OK(store_.Update("a", {}, [](auto& td) { return td.Set("x", Scalar(3)); }));
  EXPECT_SAME(pinned.content, Holding(1));
  EXPECT_SAME(store_.Read("a")->content, Holding(3));
}

TEST_F(StoreTest, ResultsLiveWhileUsedAndNamesUntilTheirTime) {
  const std::string used = store_.AddResult(Holding(1), 7);
  const std::string renewed = store_.AddResult(Holding(2), 7);
  const std::string abandoned = store_.AddResult(Holding(3), 7);
  ASSERT_OK(store_.Put("brief", Holding(4), {.ttl = absl::Seconds(60)}));
  ASSERT_OK(store_.SetLocked("brief", true));
  clock_.Advance(absl::Seconds(59));
  EXPECT_EQ(store_.Read(used)->number, 7);
  EXPECT_EQ(store_.Read("brief")->expires_in, absl::Seconds(1));
  store_.Renew(renewed);
  clock_.Advance(absl::Seconds(1));
  EXPECT_OK(store_.Read(used));
  EXPECT_OK(store_.Read(renewed));
  EXPECT_ERROR(store_.Read(abandoned), kNameNotFound, "expired");
  EXPECT_OK(store_.Put("brief", Holding(5), {.expected_version = 0}));
}

TEST_F(StoreTest, ResultsAreReservedUnlistedAndTheOnlyThingReleased) {
  const std::string result = store_.AddResult(Holding(1), 1);
  for (const char* name : {"b", "é", "a"}) ASSERT_OK(store_.Put(name, Holding(1), {}));
  store_.Release("a");
  EXPECT_THAT(store_.List("", 10),
              testing::ElementsAre(testing::Key("a"), testing::Key("b"), testing::Key("é")));
  EXPECT_THAT(store_.List("a", 1), testing::ElementsAre(testing::Key("b")));
  EXPECT_ERROR(store_.Put(result, Holding(1), {}), kInvalidValue, "reserved");
  EXPECT_ERROR(store_.Put("", Holding(1), {}), kInvalidValue, "empty");
  store_.Release(result);
  EXPECT_EQ(store_.Count().results, 0);
}

TEST_F(StoreTest, WritesToOneNameDoNotOverlap) {
  ASSERT_OK(store_.Put("counter", Holding(0), {}));
  {
    std::vector<std::jthread> writers(8);
    for (std::jthread& writer : writers) {
      writer = std::jthread([&] {
        for (int i = 0; i < 200; ++i) {
          EXPECT_OK(store_.Update("counter", {},
                                  [](auto& td) { return td.Set("x", td.GetTensor("x")->add(1)); }));
        }
      });
    }
  }
  EXPECT_SAME(store_.Read("counter")->content, Holding(1600));
}

TEST(WorkerPool, FillsUpAndRunsWhatIsLeftBeforeItStops) {
  std::vector<int> order;
  {
    std::atomic<bool> released = false;
    WorkerPool pool(1, 3);
    pool.Post([&] { EXPECT_TRUE(Eventually([&] { return released.load(); })); });
    EXPECT_FALSE(pool.IsFull());
    for (int i = 0; i < 3; ++i) pool.Post([&order, i] { order.push_back(i); });
    EXPECT_TRUE(pool.IsFull());
    released = true;
    ASSERT_TRUE(Eventually([&] { return !pool.IsFull(); }));
  }
  EXPECT_THAT(order, testing::ElementsAre(0, 1, 2));
}

}  // namespace
}  // namespace tdserve
