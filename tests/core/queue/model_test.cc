// A real queue and a plain model of docs/queues.md go through the same random histories.

#include <filesystem>
#include <map>
#include <random>

#include "core/base/names.h"
#include "tests/support/test_server.h"

namespace tdserve {
namespace {

constexpr int64_t kMaxRows = 30;
constexpr int64_t kMaxDeliveries = 3;
const std::vector<std::string> kConsumers = {"first", "second"};

enum Stage : uint8_t { kPending, kLeased, kFailed, kDone };

struct Row {
  int64_t serial = 0;  // Unlike a key, it is never used again.
  int64_t uid = 0;
  int64_t group = 0;
  std::map<std::string, int64_t> late;  // "policy" and "reward", once they have come.
  std::array<Stage, 2> stage{};
  std::array<int64_t, 2> deliveries{};
};

struct Ask {
  size_t consumer = 0;
  int64_t count = 1;
  bool needs_reward = false;
  std::optional<int64_t> min_policy;
  int64_t group_size = 0;  // 0 for single rows.
};

// Every question is answered by going through all rows.
struct Model {
  static bool HasColumns(const Row& row, const Ask& ask) {
    return !ask.needs_reward || row.late.contains("reward");
  }
  static bool IsReady(const Row& row, const Ask& ask) {
    return HasColumns(row, ask) && (!ask.min_policy || (row.late.contains("policy") &&
                                                        row.late.at("policy") >= *ask.min_policy));
  }
  static bool MayBecomeReady(const Row& row, const Ask& ask) {
    const bool is_stale =
        ask.min_policy && row.late.contains("policy") && row.late.at("policy") < *ask.min_policy;
    return IsReady(row, ask) || (!is_stale && std::ranges::count(row.stage, kFailed) == 0);
  }
  static int64_t UnitOf(const Row& row, const Ask& ask) {
    return ask.group_size > 0 ? row.group : row.serial;
  }

  Row* Find(int64_t value, int64_t Row::* field = &Row::uid) {
    const auto found = std::ranges::find(rows, value, field);
    return found == rows.end() ? nullptr : &*found;
  }

  std::vector<Row*> Pick(const Ask& ask) {
    const size_t size = std::max<int64_t>(ask.group_size, 1);
    std::vector<int64_t> order;
    std::map<int64_t, std::vector<Row*>> units;
    for (Row& row : rows) {
      if (row.stage.at(ask.consumer) != kPending || !HasColumns(row, ask)) continue;
      if (!units.contains(UnitOf(row, ask))) order.push_back(UnitOf(row, ask));
      std::vector<Row*>& unit = units[UnitOf(row, ask)];
      if (IsReady(row, ask) && unit.size() < size) unit.push_back(&row);
    }
    std::vector<Row*> picked;
    for (const int64_t unit : order) {
      if (units[unit].size() == size && picked.size() < ask.count * size)
        picked.insert(picked.end(), units[unit].begin(), units[unit].end());
    }
    if (ask.group_size > 0) std::ranges::stable_sort(picked, {}, &Row::group);
    return picked;
  }

  // Whether another row or group than those picked could yet be given.
  bool MayGetMore(const Ask& ask, const std::vector<Row*>& picked, bool with_leased) const {
    std::map<int64_t, int64_t> hopes;
    for (const Row& row : rows) {
      const Stage stage = row.stage.at(ask.consumer);
      if ((stage == kPending || (with_leased && stage == kLeased)) && MayBecomeReady(row, ask))
        ++hopes[UnitOf(row, ask)];
    }
    for (const Row* row : picked) hopes.erase(UnitOf(*row, ask));
    return std::ranges::any_of(hopes,
                               [&](const auto& hope) { return hope.second >= ask.group_size; });
  }

  void End(size_t consumer, const std::vector<int64_t>& serials, Stage stage) {
    for (const int64_t serial : serials) {
      Row* row = Find(serial, &Row::serial);
      if (row == nullptr) continue;
      const bool is_spent = stage == kPending && row->deliveries.at(consumer) >= kMaxDeliveries;
      row->stage.at(consumer) = is_spent ? kFailed : stage;
    }
    std::erase_if(rows, [](const Row& row) { return row.stage == std::array{kDone, kDone}; });
  }

  std::vector<Row> rows;
  bool is_finished = false;
};

std::vector<int64_t> LongsAt(const TensorDict& td, const NestedKey& key) {
  if (td.batch_size()[0] == 0) return {};
  const at::Tensor tensor = td.GetTensor(key).value().contiguous();
  return {tensor.const_data_ptr<int64_t>(), tensor.const_data_ptr<int64_t>() + tensor.numel()};
}

std::vector<int64_t> TokensOf(const Row& row) {
  return std::vector(1 + (row.serial % 4), row.serial);
}

class History {
 public:
  History(std::string device, uint64_t seed) : device_(std::move(device)), random_(seed) {
    Start();
  }
  ~History() {
    server_.reset();
    std::filesystem::remove_all(folder_);
  }
  History(const History&) = delete;
  History& operator=(const History&) = delete;

  void Step(bool may_finish) {
    const int64_t choice = Below(100);
    if (choice < 18) {
      Append();
    } else if (choice < 33) {
      Update();
    } else if (choice < 60) {
      Take();
    } else if (choice < 85) {
      EndWork();
    } else if (choice < 89) {
      PassTime();
    } else if (choice < 93) {
      Delete();
    } else if (choice < 96) {
      Retry();
    } else if (choice < 97) {
      Restart();
    } else if (choice < 99) {
      ASSERT_OK(server_->client().Checkpoint());
    } else if (may_finish) {
      ASSERT_OK(queue_->Finish());
      model_.is_finished = true;
    }
    Compare();
  }

 private:
  struct Held {
    RemoteWork work;
    size_t consumer;
    std::vector<int64_t> serials;
    int64_t ends_at_hour;
    bool has_ended = false;
  };

  int64_t Below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }

  void Start() {
    ServerOptions options{.data_dir = folder_, .clock = clock_.AsFunction()};
    server_ = std::make_unique<TestServer>(device_, options);
    queue_ =
        std::make_unique<RemoteQueue>(server_->client()
                                          .OpenQueue("queue", {.key = "uid",
                                                               .consumers = kConsumers,
                                                               .max_rows = kMaxRows,
                                                               .max_deliveries = kMaxDeliveries})
                                          .value());
  }

  void Restart() {
    server_.reset();
    held_.clear();
    for (Row& row : model_.rows) {
      for (size_t consumer = 0; consumer < 2; ++consumer) {
        if (row.stage.at(consumer) != kLeased) continue;
        row.stage.at(consumer) = kPending;
        --row.deliveries.at(consumer);
      }
    }
    Start();
  }

  std::vector<int64_t> SomeKeys(int64_t most) {
    std::vector<int64_t> keys;
    for (int64_t i = 1 + Below(most); i > 0; --i) {
      const bool is_present = !model_.rows.empty() && Below(5) > 0;
      const int64_t key = is_present ? model_.rows[Below(std::ssize(model_.rows))].uid : Below(300);
      if (std::ranges::count(keys, key) == 0) keys.push_back(key);
    }
    return keys;
  }

  void Append() {
    std::vector<Row> rows(1 + Below(5));
    const bool has_policy = Below(3) > 0;
    std::map<std::string, std::vector<int64_t>> columns;
    std::vector<std::vector<int64_t>> tokens;
    bool is_duplicate = false;
    for (Row& row : rows) {
      row = {.serial = ++last_serial_, .uid = Below(300), .group = Below(6)};
      is_duplicate |=
          model_.Find(row.uid) != nullptr || std::ranges::count(columns["uid"], row.uid) > 0;
      columns["uid"].push_back(row.uid);
      columns["group"].push_back(row.group);
      if (has_policy) columns["policy"].push_back(row.late["policy"] = Below(4));
      tokens.push_back(TokensOf(row));
    }
    TensorDict td = Dict({{"tokens", Jagged(tokens)}}, {std::ssize(rows)});
    for (const auto& [name, values] : columns) ASSERT_OK(td.Set(name, Longs(values)));
    const absl::Status status = queue_->Append(td, {.timeout = {}}).status();
    if (is_duplicate) {
      ASSERT_EQ(ReasonOf(status), Reason::kKeyConflict) << status;
    } else if (model_.is_finished) {
      ASSERT_EQ(ReasonOf(status), Reason::kLocked) << status;
    } else if (status.ok()) {
      // Past the bound, rows get in only if they add to a group, or a take of groups is stuck.
      const auto joins = [&](const Row& row) {
        return model_.Find(row.group, &Row::group) != nullptr;
      };
      ASSERT_TRUE(std::ssize(model_.rows) + std::ssize(rows) <= kMaxRows ||
                  std::ranges::all_of(rows, joins) || std::ranges::count(takes_groups_, true) > 0);
      model_.rows.insert(model_.rows.end(), rows.begin(), rows.end());
    } else {
      ASSERT_TRUE(absl::IsDeadlineExceeded(status)) << status;
      ASSERT_GT(std::ssize(model_.rows) + std::ssize(rows), kMaxRows);
    }
  }

  void Update() {
    const std::vector<int64_t> keys = SomeKeys(8);
    const std::string column = Below(3) > 0 ? "reward" : "policy";
    std::vector<int64_t> values;
    int64_t skipped = 0;
    for (const int64_t key : keys) {
      values.push_back(Below(4));
      if (Row* row = model_.Find(key))
        row->late[column] = values.back();
      else
        ++skipped;
    }
    ASSERT_EQ(queue_->Update(keys, Dict({{column, Longs(values)}})).value().skipped_count, skipped);
  }

  void Take() {
    Ask ask{.consumer = random_() % 2, .count = 1 + Below(4), .needs_reward = Below(2) == 0};
    WorkQuery query{.consumer = kConsumers[ask.consumer], .select = {{"tokens"}}};
    if (ask.needs_reward) query.select->emplace_back("reward");
    if (Below(2) == 0) query.where = Col("policy") >= ask.min_policy.emplace(Below(3));
    if (Below(2) == 0) {
      query.group_by = "group";
      query.group_size = ask.group_size = 2 + Below(2);
    }
    takes_groups_.at(ask.consumer) = ask.group_size > 0;
    const int64_t hours = 1 + Below(3);
    const absl::StatusOr<RemoteWork> work =
        queue_->Take(ask.count, query,
                     {.lease = absl::Hours(hours), .max_hold = absl::Hours(24), .timeout = {}});

    const std::vector<Row*> picked = model_.Pick(ask);
    if (std::ssize(picked) < ask.count * std::max<int64_t>(ask.group_size, 1)) {
      if (!model_.is_finished || model_.MayGetMore(ask, picked, /*with_leased=*/picked.empty())) {
        ASSERT_TRUE(absl::IsDeadlineExceeded(work.status())) << work.status();
        return;
      }
      if (picked.empty()) {
        ASSERT_EQ(ReasonOf(work.status()), Reason::kEndOfQueue) << work.status();
        return;
      }
    }
    ASSERT_OK(work);
    ExpectRows(*work, picked);
    Held& held = held_.emplace_back(*work, ask.consumer, std::vector<int64_t>(), hour_ + hours);
    for (Row* row : picked) {
      row->stage.at(ask.consumer) = kLeased;
      ++row->deliveries.at(ask.consumer);
      held.serials.push_back(row->serial);
    }
  }

  void EndWork() {
    if (held_.empty()) return;
    const auto held = held_.begin() + Below(std::ssize(held_));
    const Stage stage = std::array{kDone, kDone, kDone, kDone, kPending, kFailed}.at(Below(6));
    const bool writes = stage == kDone && Below(2) == 0;
    std::vector<int64_t> rewards(held->serials.size());
    for (int64_t& reward : rewards) reward = Below(100);
    const RemoteWork& work = held->work;
    absl::Status status;
    if (stage == kDone) status = writes ? work.Ack(Dict({{"reward", Longs(rewards)}})) : work.Ack();
    if (stage != kDone) status = stage == kFailed ? work.Reject() : work.Release();
    if (std::exchange(held->has_ended, true)) {
      ASSERT_EQ(ReasonOf(status), Reason::kLeaseLost) << status;
      held_.erase(held);
      return;
    }
    ASSERT_OK(status);
    for (size_t i = 0; writes && i < rewards.size(); ++i) {
      if (Row* row = model_.Find(held->serials[i], &Row::serial)) row->late["reward"] = rewards[i];
    }
    model_.End(held->consumer, held->serials, stage);
    if (Below(4) > 0) held_.erase(held);
  }

  // The client's renewals go by the real clock, so none comes.
  void PassTime() {
    ++hour_;
    clock_.Advance(absl::Hours(1));
    for (Held& held : held_) {
      if (held.ends_at_hour <= hour_ && !std::exchange(held.has_ended, true))
        model_.End(held.consumer, held.serials, kPending);
    }
    // Any take notices, without waiting for the server's next round.
    ASSERT_FALSE(
        queue_->Take(1, {.consumer = kConsumers[0], .where = Col("uid") < 0}, {.timeout = {}})
            .ok());
  }

  void Delete() {
    const std::vector<int64_t> keys = SomeKeys(4);
    const bool by_condition = Below(3) == 0;
    const size_t count = std::erase_if(model_.rows, [&](const Row& row) {
      if (!by_condition) return std::ranges::count(keys, row.uid) > 0;
      return row.late.contains("policy") && row.late.at("policy") < 1 &&
             !row.late.contains("reward");
    });
    ASSERT_EQ((by_condition ? queue_->DeleteWhere(!(Col("policy") >= 1 || Has("reward")))
                            : queue_->Delete(keys))
                  .value(),
              count);
  }

  void Retry() {
    const size_t consumer = random_() % 2;
    const std::vector<int64_t> keys = SomeKeys(10);
    const bool retries_all = Below(2) == 0;
    std::vector<Row*> failed;
    for (Row& row : model_.rows) {
      if (row.stage.at(consumer) == kFailed) failed.push_back(&row);
    }
    ExpectRows(queue_->Failed(kConsumers[consumer]).value(), failed);
    std::erase_if(failed, [&](const Row* row) {
      return !retries_all && std::ranges::count(keys, row->uid) == 0;
    });
    for (Row* row : failed) {
      row->stage.at(consumer) = kPending;
      row->deliveries.at(consumer) = 0;
    }
    ASSERT_EQ(
        queue_
            ->Retry(retries_all ? std::nullopt : std::optional<RowKeys>(keys), kConsumers[consumer])
            .value(),
        failed.size());
  }

  static void ExpectRows(const RemoteTensorDict& result, const std::vector<Row*>& rows) {
    const TensorDict td = result.Fetch().value();
    std::vector<int64_t> uids;
    std::vector<std::vector<int64_t>> tokens;
    for (const Row* row : rows) {
      uids.push_back(row->uid);
      tokens.push_back(TokensOf(*row));
    }
    ASSERT_EQ(LongsAt(td, "uid"), uids);
    if (rows.empty()) return;
    EXPECT_SAME(td.Get("tokens"), Jagged(tokens));
    for (const std::string column : {"policy", "reward"}) {
      if (td.Get(column).value().is_none()) continue;
      std::vector<int64_t> values;
      values.reserve(rows.size());
      for (const Row* row : rows) values.push_back(row->late.at(column));
      EXPECT_EQ(LongsAt(td, column), values) << column;
    }
  }

  void Compare() {
    const QueueCounts counts = queue_->Counts().value();
    ASSERT_EQ(counts.rows, model_.rows.size());
    ASSERT_EQ(counts.is_finished, model_.is_finished);
    for (size_t consumer = 0; consumer < 2; ++consumer) {
      std::array<int64_t, 4> in_stage{};
      for (const Row& row : model_.rows) ++in_stage.at(row.stage.at(consumer));
      const ConsumerCounts& own = counts.consumers[consumer];
      ASSERT_EQ((std::array{own.pending, own.leased, own.failed, in_stage[kDone]}), in_stage);
    }
    const std::string column = std::array{"uid", "policy", "reward"}.at(Below(3));
    std::vector<Row*> having;
    for (Row& row : model_.rows) {
      if (column == "uid" || row.late.contains(column)) having.push_back(&row);
    }
    ExpectRows(queue_->Where(Has(column)).value(), having);
  }

  const std::string device_;
  const std::filesystem::path folder_ = testing::TempDir() + RandomId();
  std::mt19937_64 random_;
  FakeClock clock_;
  int64_t hour_ = 0;
  int64_t last_serial_ = 0;
  std::array<bool, 2> takes_groups_{};  // By each consumer's latest take.
  Model model_;
  std::unique_ptr<TestServer> server_;
  std::unique_ptr<RemoteQueue> queue_;
  std::vector<Held> held_;
};

class QueueModel : public DeviceTest {};
ON_EACH_DEVICE(QueueModel);

TEST_P(QueueModel, AgreesThroughRandomHistories) {
  const char* given = std::getenv("TDSERVE_QUEUE_HISTORIES");  // NOLINT(concurrency-mt-unsafe)
  for (int seed = 0; seed < (given != nullptr ? std::stoi(given) : 12); ++seed) {
    History history(GetParam(), seed);
    for (int step = 0; step < 400; ++step) {
      history.Step(/*may_finish=*/step > 200);
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", step " << step;
    }
  }
}

}  // namespace
}  // namespace tdserve
