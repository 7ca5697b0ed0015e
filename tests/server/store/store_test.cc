#include "server/store/store.h"

#include <thread>

#include "server/runtime/outcomes.h"
#include "server/runtime/worker_pool.h"
#include "server/store/write_queues.h"
#include "tests/support/fake_clock.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

constexpr auto kKeys = Store::Change::kKeys;

Table Holding(int64_t value) { return Table(Dict({{"x", Scalar(value)}})); }
Table WithRows(int64_t rows) { return Table(Dict({{"x", Counting({rows})}}, {rows})); }
int64_t ValueOf(const Table& table) {
  return table.Join(Demand::Everything())->GetTensor("x")->item<int64_t>();
}

absl::Status Increment(Table& table) {
  table = Holding(ValueOf(table) + 1);
  return absl::OkStatus();
}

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
  EXPECT_ERROR(store_.Update("a", kKeys, version + 1, Increment), kVersionConflict, "");
  EXPECT_ERROR(store_.Delete("a", version + 1), kVersionConflict, "");
  EXPECT_EQ(store_.Read("a")->number, version);
}

TEST_F(StoreTest, AReaderKeepsItsVersionAndAFailedWriteLeavesNoTrace) {
  ASSERT_OK(store_.Put("a", Holding(1), {}));
  const Version pinned = store_.Read("a").value();
  const auto fail_late = [](Table& table) {
    return Increment(table).ok() ? absl::AbortedError("") : absl::OkStatus();
  };
  EXPECT_FALSE(store_.Update("a", kKeys, {}, fail_late).ok());
  EXPECT_EQ(ValueOf(store_.Read("a")->content), 1);
  ASSERT_OK(store_.Update("a", kKeys, {}, Increment));
  EXPECT_EQ(ValueOf(pinned.content), 1);
  EXPECT_EQ(ValueOf(store_.Read("a")->content), 2);
}

TEST_F(StoreTest, ResultsLiveWhileUsedAndNamesUntilTheirTime) {
  const std::string used = store_.AddResult(Holding(1), 7).value();
  const std::string renewed = store_.AddResult(Holding(2), 7).value();
  const std::string abandoned = store_.AddResult(Holding(3), 7).value();
  ASSERT_OK(store_.Put("brief", Holding(4), {.ttl = absl::Seconds(60)}));
  ASSERT_OK(store_.SetLocked("brief", true));
  clock_.Advance(absl::Seconds(59));
  EXPECT_EQ(store_.Read(used)->number, 7);
  EXPECT_EQ(store_.Read("brief")->expires, store_.Now() + absl::Seconds(1));
  store_.Renew(renewed);
  clock_.Advance(absl::Seconds(1));
  EXPECT_OK(store_.Read(used));
  EXPECT_OK(store_.Read(renewed));
  EXPECT_ERROR(store_.Read(abandoned), kNameNotFound, "expired");
  EXPECT_OK(store_.Put("brief", Holding(5), {.expected_version = 0}));
}

TEST_F(StoreTest, ResultsAreReservedUnlistedAndTheOnlyThingReleased) {
  const std::string result = store_.AddResult(Holding(1), 1).value();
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
          EXPECT_OK(store_.Update("counter", kKeys, {}, Increment));
        }
      });
    }
  }
  EXPECT_EQ(ValueOf(store_.Read("counter")->content), 1600);
}

TEST_F(StoreTest, AWaiterGetsTheFirstVersionThatMeetsItsCondition) {
  std::vector<int64_t> seen;
  const auto note = [&](const Version& version) { seen.push_back(version.content.rows()); };
  store_.Await("a", {}, note);
  store_.Await("a", {.min_rows = 3}, note);
  const uint64_t cancelled = store_.Await("a", {.min_rows = 3}, note);
  EXPECT_EQ(store_.Count().waiters, 3);
  EXPECT_TRUE(store_.CancelWait("a", cancelled));
  const uint64_t first = store_.Put("a", WithRows(1), {}).value();
  const uint64_t served = store_.Await("a", {.newer_than = first}, note);
  for (const int64_t rows : {2, 4, 5}) ASSERT_OK(store_.Put("a", WithRows(rows), {}));
  store_.Await("a", {.newer_than = first}, note);
  EXPECT_THAT(seen, testing::ElementsAre(1, 2, 4, 5));
  EXPECT_FALSE(store_.CancelWait("a", served));
  EXPECT_EQ(store_.Read("a")->content.ids().value_or(RowIds()).first, 1 + 2 + 4);
}

TEST_F(StoreTest, OnlyAsManyTakersAreWokenAsTheRowsServe) {
  std::vector<int> woken;
  for (int i = 0; i < 4; ++i)
    store_.Await("a", {.min_rows = 2, .takes_rows = true},
                 [&woken, i](const Version&) { woken.push_back(i); });
  ASSERT_OK(store_.Put("a", WithRows(3), {}));
  EXPECT_THAT(woken, testing::ElementsAre(0));
  store_.PassOn("a");
  EXPECT_THAT(woken, testing::ElementsAre(0, 1));
}

TEST_F(StoreTest, ASnapshotFindsMovedRowsUnderExactlyOneName) {
  ASSERT_OK(store_.Put("a", WithRows(1), {}));
  const std::jthread mover([&] {
    for (int round = 0; round < 2000; ++round) {
      EXPECT_OK(store_.Move(round % 2 == 0 ? "a" : "z", round % 2 == 0 ? "z" : "a",
                            [](Table& table) { return table.TakeFront(1); }));
    }
  });
  for (int i = 0; i < 2000; ++i) {
    int64_t rows = 0;
    for (const auto& [name, version] : store_.TakeSnapshot().names) rows += version.content.rows();
    ASSERT_EQ(rows, 1);
  }
}

TEST_F(StoreTest, AMoveThatEitherNameRefusesChangesNeither) {
  const auto take_one = [](Table& table) { return table.TakeFront(1); };
  const uint64_t version = store_.Put("from", WithRows(3), {}).value();
  ASSERT_OK(store_.Put("to", WithRows(2), {}));
  ASSERT_OK(store_.SetLocked("to", true));
  EXPECT_ERROR(store_.Move("from", "to", take_one), kLocked, R"(saving as "to")");
  EXPECT_ERROR(store_.Move("to", "from", take_one), kLocked, "");
  EXPECT_EQ(store_.Read("from")->number, version);
  EXPECT_EQ(store_.Read("to")->content.rows(), 2);
}

// Each row's entries agree, so a reader notices a torn one. This is what ThreadSanitizer runs on.
TEST_F(StoreTest, AppendsTakesAndRowWritesRaceWithReadersAndWaiters) {
  const auto rows_of = [](const std::vector<int64_t>& values) {
    std::vector<std::vector<int64_t>> ragged;
    std::vector<TensorDict> members;
    for (const int64_t value : values) {
      ragged.emplace_back(value % 3, value);
      members.push_back(Dict({{"x", Scalar(value)}}));
    }
    return Dict({{"a", Longs(values)},
                 {"b", Longs(values)},
                 {"j", Jagged(ragged)},
                 {"s", NonTensor::Stack({values.begin(), values.end()})},
                 {"stack", Stack(members)}},
                {std::ssize(values)});
  };
  const auto check = [&](const Table& table) {
    if (table.rows() == 0) return;
    const TensorDict td = table.Sample({.count = 5}).value().rows;
    EXPECT_SAME(td, rows_of(HostValues(td.GetTensor("a").value()).vec()));
  };
  const auto write = [&](int thread, int64_t i, Table& table) {
    if (thread < 3 || table.rows() < 2) return table.Append(rows_of({i, i + 1}), 60);
    if (thread == 3) return table.SetRows(RowIndex::Rows({0, -1}), rows_of({i, i}));
    const Table taken = table.TakeFront(1).value();
    store_.Release(store_.AddResult(taken, 1).value());
    return absl::OkStatus();
  };
  ASSERT_OK(store_.Put("a", Table(rows_of({0})), {}));
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 5; ++thread) {
    threads.emplace_back([&, thread] {
      for (int64_t i = 0; i < 200; ++i) {
        const auto change = thread == 3 ? Store::Change::kOverwriteRows : Store::Change::kAppend;
        EXPECT_OK(
            store_.Update("a", change, {}, [&](Table& table) { return write(thread, i, table); }));
      }
    });
    threads.emplace_back([&] {
      for (int i = 0; i < 200; ++i) {
        const Version version = store_.Read("a").value();
        const uint64_t wait =
            store_.Await("a", {.newer_than = version.number}, [](const Version&) {});
        check(i % 2 == 0 ? version.content : version.content.Share());
        store_.CancelWait("a", wait);
        store_.RemoveExpired();
        EXPECT_EQ(store_.TakeSnapshot().names.size(), 1);
      }
    });
  }
}

TEST(Outcomes, AnIdAppliesOnceWithinTheWindowAndFailuresAreNotKept) {
  FakeClock clock;
  Outcomes outcomes(absl::Seconds(10), clock.AsFunction());
  std::atomic<int> applied = 0;
  const auto apply = [&]() -> absl::StatusOr<std::string> { return absl::StrCat(++applied); };
  EXPECT_FALSE(outcomes.Once("id", [] { return absl::AbortedError(""); }).ok());
  {
    std::vector<std::jthread> attempts(8);
    for (std::jthread& attempt : attempts)
      attempt = std::jthread([&] { EXPECT_EQ(outcomes.Once("id", apply).value(), "1"); });
  }
  clock.Advance(absl::Seconds(9));
  outcomes.RemoveExpired();
  EXPECT_EQ(outcomes.Recall("id"), "1");
  clock.Advance(absl::Seconds(1));
  outcomes.RemoveExpired();
  EXPECT_EQ(outcomes.Recall("id"), std::nullopt);
}

TEST(Outcomes, ACallersLatestCallNeverAppliesAgain) {
  FakeClock clock;
  Outcomes outcomes(absl::Seconds(10), clock.AsFunction());
  const auto apply = []() -> absl::StatusOr<std::string> { return "reply"; };
  const auto number = [](uint64_t value) { return Outcomes::Caller{7, value}; };
  ASSERT_OK(outcomes.Once("first", apply, number(0)));
  EXPECT_OK(outcomes.Once("first", apply, number(0)));
  clock.Advance(absl::Hours(1000));
  outcomes.RemoveExpired();
  EXPECT_ERROR(outcomes.Once("first", apply, number(0)), kUnknownOutcome, "kept for only 10s");
  EXPECT_OK(outcomes.Once("third", apply, number(2)));
  EXPECT_ERROR(outcomes.Once("given up", apply, number(1)), kUnknownOutcome, "");
}

TEST(WriteQueues, ANameIsWrittenInOrderWhileOthersGoOnWithTheRestOfTwoWorkers) {
  std::vector<int> order;
  std::atomic<bool> is_held = false;
  std::atomic<bool> other_has_run = false;
  std::optional<WorkerPool> pool(std::in_place, 2, 100);
  WriteQueues queues(*pool);
  pool->Post([&] {
    queues.Run("busy", [&] {
      is_held = true;
      EXPECT_TRUE(Eventually([&] { return other_has_run.load(); }));
    });
  });
  EXPECT_TRUE(Eventually([&] { return is_held.load(); }));
  for (int i = 0; i < 24; ++i)
    pool->Post([&, i] { queues.Run("busy", [&order, i] { order.push_back(i); }); });
  pool->Post([&] {
    EXPECT_EQ(queues.parked_count(), 24);
    queues.Run("other", [&] { other_has_run = true; });
  });
  pool.reset();
  EXPECT_EQ(order.size(), 24);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

TEST(WriteQueues, WritesToTwoNamesHoldNoWorkerAndNeverMeetWhicheverComesFirst) {
  std::array<std::atomic<int>, 3> writers = {};
  std::atomic<int> done = 0;
  std::optional<WorkerPool> pool(std::in_place, 3, 1000);
  WriteQueues queues(*pool);
  for (int i = 0; i < 600; ++i) {
    pool->Post([&, one = i % 3, other = (i + 1 + (i / 3 % 2)) % 3] {
      queues.Run(absl::StrCat(one), absl::StrCat(other), [&, one, other] {
        for (const int name : {one, other}) EXPECT_EQ(++writers.at(name), 1);
        std::this_thread::yield();
        for (const int name : {one, other}) --writers.at(name);
        ++done;
      });
    });
  }
  pool.reset();
  EXPECT_EQ(done, 600);
}

TEST_F(StoreTest, NothingButAnotherWriteWaitsForAWrite) {
  const std::string result = store_.AddResult(WithRows(2), 1).value();
  // On the writer's own thread, any of these would wait for ever.
  ASSERT_OK(store_.Update(result, Store::Change::kOverwriteRows, {}, [&](Table&) {
    EXPECT_OK(store_.CheckUpdate(result, Store::Change::kOverwriteRows, {}));
    EXPECT_EQ(store_.Read(result)->content.rows(), 2);
    EXPECT_THAT(store_.TakeSnapshot().names, testing::IsEmpty());
    store_.Renew(result);
    store_.Release(result);
    return absl::OkStatus();
  }));
  EXPECT_ERROR(store_.Read(result), kNameNotFound, "released");
  store_.RemoveExpired();
  EXPECT_EQ(store_.Count().results, 0);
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

TEST(StoreOfReplays, ASnapshotHasThePrioritiesOfItsVeryRows) {
  Store store({});
  const ReplaySettings settings{.max_rows = 50};
  std::vector<std::jthread> writers;
  for (const char* name : {"a", "b"}) {
    writers.emplace_back([&, name](const std::stop_token& stop) {
      ASSERT_OK(store.MakeReplay(name, Replay::Create(settings).value()));
      for (int64_t id = 0; !stop.stop_requested(); ++id) {
        const auto append = [&](Table& table) {
          return table.Append(Dict({{"x", Longs({id})}}, {1}), {});
        };
        ASSERT_OK(
            store.Update(name, Store::Change::kAppend, {}, append, {static_cast<double>(id)}));
      }
    });
  }
  for (int compared = 0; compared < 200;) {
    const Store::Snapshot snapshot = store.TakeSnapshot();
    for (const auto& [name, version] : snapshot.names) {
      if (version.content.rows() == 0) continue;
      const at::Tensor priorities =
          snapshot.replays.at(name).state.value().GetTensor("priorities").value();
      EXPECT_SAME(priorities.to(at::kLong),
                  version.content.Join(Demand::Everything()).value().Get("x"));
      ++compared;
    }
  }
}

}  // namespace
}  // namespace tdserve
