#include "core/replay/replay.h"

#include <cmath>
#include <deque>
#include <map>
#include <random>

#include "tests/support/testing.h"

namespace tdserve {
namespace {

// Far enough out, at six standard deviations, that no seed is lucky or unlucky.
void ExpectFits(const std::map<int64_t, int64_t>& seen, const std::map<int64_t, double>& weights) {
  double total = 0;
  int64_t draws = 0;
  for (const auto& [id, weight] : weights) total += weight;
  for (const auto& [id, count] : seen) {
    ASSERT_TRUE(weights.contains(id)) << "row " << id << " must not be drawn";
    draws += count;
  }
  double chi_squared = 0;
  for (const auto& [id, weight] : weights) {
    const double expected = static_cast<double>(draws) * weight / total;
    chi_squared +=
        std::pow((seen.contains(id) ? static_cast<double>(seen.at(id)) : 0) - expected, 2) /
        expected;
  }
  const auto freedom = static_cast<double>(weights.size() - 1);
  EXPECT_NEAR(chi_squared, freedom, 6 * std::sqrt(2 * freedom));
}

// A Replay with its table, beside a plain list of the same rows.
class Buffer {
 public:
  explicit Buffer(const ReplaySettings& settings) : replay_(Replay::Create(settings).value()) {
    table_.set_max_rows(settings.max_rows);
    Follow({});
  }

  Replay& replay() { return replay_; }
  int64_t next_id() const { return table_.next_id(); }

  void Append(const std::vector<int64_t>& episodes, const std::vector<double>& priorities) {
    for (size_t i = 0; i < episodes.size(); ++i)
      rows_.push_back({next_id() + static_cast<int64_t>(i), episodes[i], priorities[i]});
    ASSERT_OK(table_.Append(Dict({{"episode", Longs(episodes)}}, {std::ssize(episodes)}), {}));
    Follow(priorities);
  }

  void Take(int64_t count) {
    ASSERT_OK(table_.TakeFront(count));
    Follow({});
  }

  void Update(const std::vector<int64_t>& ids, const std::vector<double>& priorities) {
    int64_t gone = 0;
    for (size_t i = 0; i < ids.size(); ++i) {
      const int64_t row = ids[i] - rows_.front().id;
      if (row >= 0) rows_[row].priority = priorities[i];
      gone += row < 0 ? 1 : 0;
    }
    ASSERT_EQ(replay_.SetPriorities(table_, ids, priorities).value(), gone);
  }

  void SaveAndRestore() {
    Replay restored = Replay::Create(replay_.settings()).value();
    ASSERT_OK(restored.Restore(replay_.Save().value(), table_));
    replay_ = std::move(restored);
  }

  void ExpectRightDraws(int64_t length, uint64_t seed) {
    std::map<int64_t, std::vector<int64_t>> slices;  // By the id of the first step.
    std::map<int64_t, double> weights;
    double total = 0;
    double least = INFINITY;
    for (int64_t start = 0; start < std::ssize(rows_); ++start) {
      std::vector<int64_t> steps;
      for (int64_t row = start; row < std::ssize(rows_) && std::ssize(steps) < length; ++row) {
        if (rows_[row].episode == rows_[start].episode) steps.push_back(row);
      }
      if (std::ssize(steps) < length || rows_[start].priority == 0) continue;
      slices[rows_[start].id] = steps;
      const double weight = weights[rows_[start].id] =
          std::pow(rows_[start].priority, replay_.settings().alpha);
      total += weight;
      least = std::min(least, weight);
    }
    const int64_t count = 60'000;
    const Replay::Drawn drawn =
        replay_.Draw({.count = count, .slice_len = length, .seed = seed}).value_or(Replay::Drawn());
    ASSERT_EQ(std::ssize(drawn.rows), count * length);
    EXPECT_NEAR(drawn.min_probability * total / least, 1, 1e-12);
    std::map<int64_t, int64_t> seen;
    for (int64_t i = 0; i < count; ++i) {
      const auto steps = absl::MakeConstSpan(drawn.rows).subspan(i * length, length);
      const int64_t id = rows_.at(steps[0]).id;
      ++seen[id];
      ASSERT_TRUE(steps == slices[id]) << "the slice from " << id;
      ASSERT_NEAR(drawn.probabilities[i] * total / weights.at(id), 1, 1e-12);
    }
    ExpectFits(seen, weights);
  }

 private:
  struct Row {
    int64_t id;
    int64_t episode;
    double priority;
  };

  void Follow(const std::vector<double>& priorities) {
    replay_.Apply(replay_.Prepare(table_, priorities).value());
    while (std::ssize(rows_) > table_.rows()) rows_.pop_front();
  }

  Table table_;
  Replay replay_;
  std::deque<Row> rows_;
};

double SomePriority(std::mt19937_64& random) {
  return random() % 8 == 0 ? 0 : 1 + static_cast<double>(random() % 900) / 100;
}

// Four actors interleave their steps, and each starts another episode now and then.
void AppendSome(Buffer& buffer, std::array<int64_t, 4>& episodes, std::mt19937_64& random) {
  std::vector<int64_t> steps(1 + (random() % 30));
  std::vector<double> priorities;
  for (int64_t& step : steps) {
    int64_t& episode = episodes.at(random() % 4);
    step = episode += random() % 15 == 0 ? 4 : 0;
    priorities.push_back(SomePriority(random));
  }
  buffer.Append(steps, priorities);
}

TEST(Replay, RowsAndSlicesAreDrawnInProportionThroughWrapsTakesAndRestores) {
  for (const double alpha : {0.0, 0.6, 1.0}) {
    std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
    Buffer buffer({.max_rows = 300, .alpha = alpha, .episode = "episode"});
    std::array<int64_t, 4> episodes = {0, 1, 2, 3};
    for (int round = 0; round < 8; ++round) {
      for (int i = 0; i < 12; ++i) AppendSome(buffer, episodes, random);
      if (round == 3) buffer.Take(100);
      if (round == 5) buffer.SaveAndRestore();
      for (int i = 0; i < 100; ++i)
        buffer.Update({static_cast<int64_t>(random() % buffer.next_id())}, {SomePriority(random)});
      // The first two lengths are kept up to date, and the third is new each time.
      for (const int64_t length : {1, 3, 4 + round}) buffer.ExpectRightDraws(length, random());
      ASSERT_FALSE(HasFailure()) << "alpha " << alpha << ", round " << round;
    }
  }
}

TEST(Replay, TenMillionUpdatesLeaveNoTrace) {
  std::mt19937_64 random(2);  // NOLINT(bugprone-random-generator-seed)
  Buffer buffer({.max_rows = 300, .episode = "episode"});
  std::array<int64_t, 4> episodes = {0, 1, 2, 3};
  for (int i = 0; i < 50; ++i) AppendSome(buffer, episodes, random);
  buffer.ExpectRightDraws(3, 0);
  std::vector<int64_t> ids(100);
  std::vector<double> priorities(100);
  // Sums that were adjusted by differences would keep the rounding errors of the huge ones.
  for (int update = 0; update < 100'000; ++update) {
    for (size_t i = 0; i < ids.size(); ++i) {
      ids[i] = buffer.next_id() - 1 - static_cast<int64_t>(random() % 300);
      priorities[i] = SomePriority(random) * (update < 99'000 && i % 10 == 0 ? 1e15 : 1);
    }
    buffer.Update(ids, priorities);
  }
  buffer.ExpectRightDraws(1, 1);
  buffer.ExpectRightDraws(3, 2);
}

TEST(Replay, NoMixOfBatchSizesHoldsBothSidesBack) {
  std::mt19937_64 random(3);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 60; ++trial) {
    const double ratio = std::array{0.25, 1.0, 8.0}.at(trial % 3);
    const double slack = std::array{0.0, 1.0, 50.0, 3.0}.at(trial % 4);
    const int64_t min_rows = 1 + static_cast<int64_t>(random() % 50);
    Buffer buffer({.max_rows = 100,
                   .episode = "episode",
                   .min_rows = min_rows,
                   .samples_per_insert = ratio,
                   .slack = slack});
    Replay& replay = buffer.replay();
    const int64_t length = trial % 5 == 0 ? 40 : 1;
    for (int turn = 0; turn < 200; ++turn) {
      const Replay::Request request{.count = 1 + static_cast<int64_t>(random() % 200),
                                    .slice_len = length};
      const size_t rows = 1 + (random() % 30);
      const bool prefers_append = random() % 2 == 0 && !replay.MustAppendWait();
      if (!prefers_append && replay.Draw(request)) continue;
      ASSERT_FALSE(replay.MustAppendWait())
          << "trial " << trial << ": " << replay.DescribeShortfall(request);
      buffer.Append(std::vector<int64_t>(rows, turn / 10), std::vector<double>(rows, 1));
    }
    const ReplayCounts counts = replay.Count();
    const double backlog = (ratio * static_cast<double>(counts.inserted - min_rows)) -
                           static_cast<double>(counts.sampled);
    EXPECT_GE(backlog, -slack - (200.0 * length));
    if (length == 1) {
      EXPECT_LE(backlog, slack + (30 * ratio));
    }
  }
}

TEST(WeightTree, FindsAPositiveWeightAtEitherEnd) {
  std::vector<double> weights(1000);
  weights[17] = 0.1;
  weights[700] = 0.2;
  const WeightTree tree(weights);
  EXPECT_EQ(tree.Find(0), 17);
  EXPECT_EQ(tree.Find(tree.sum()), 700);
  EXPECT_EQ(tree.Find(2 * tree.sum()), 700);
}

}  // namespace
}  // namespace tdserve
