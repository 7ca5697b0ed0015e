#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include <absl/container/node_hash_map.h>

#include "core/queue/datum.h"
#include "core/replay/weight_tree.h"
#include "core/table/table.h"
#include "tdserve/replay_types.h"

namespace tdserve {

// What makes a Table a replay buffer: each row's priority and episode, and the counts of the rate
// limiter. It holds no rows. Its owner has it follow each change of the table, so that it always
// has the same rows in the same order. docs/replay.md has the rules.
//
// Rows are numbered in order of arrival, and lie in a ring by those numbers. There is a WeightTree
// over the ring for each length of slice that is in use, in which a row has its weight if enough
// steps follow it. Rows only leave at the front, so no later step of a present row is ever missing.
//
// Not thread-safe. Methods that need memory throw if the budget has none, before they change a row.
class Replay {
 public:
  // How a table differs from the one that was followed last.
  struct Change {
    int64_t dropped = 0;
    int64_t inserted = 0;            // With those that were dropped at once.
    std::vector<double> priorities;  // Of the new rows that are present.
    std::vector<Datum> episodes;     // Likewise, if there is such a setting.
    int64_t next_id = 0;
  };
  struct Request {
    int64_t count = 0;
    int64_t slice_len = 1;
    bool replacement = true;
    uint64_t seed = 0;
  };
  struct Drawn {
    std::vector<int64_t> rows;          // Positions in the table, slice after slice.
    std::vector<double> probabilities;  // Of each slice.
    double min_probability = 0;         // Among all slices that could be drawn.
  };

  // In replay.cc.

  static absl::StatusOr<Replay> Create(ReplaySettings settings);

  const ReplaySettings& settings() const { return settings_; }
  int64_t size() const { return end_ - first_; }
  ReplayCounts Count() const;
  // Rises with every change that Save would show.
  uint64_t revision() const { return revision_; }

  // `priorities` are those of the appended rows: one each, one for all, or none for the default.
  absl::StatusOr<Change> Prepare(const Table& table, absl::Span<const double> priorities);
  void Apply(const Change& change);

  // Whether SetPriorities would succeed.
  absl::Status CheckNewPriorities(const Table& table, absl::Span<const int64_t> ids,
                                  absl::Span<const double> priorities) const;
  // Returns how many of the rows have gone. Of several priorities for one row, the last wins.
  absl::StatusOr<int64_t> SetPriorities(const Table& table, absl::Span<const int64_t> ids,
                                        absl::Span<const double> priorities);

  void ResetCounts();

  // For a restart: the count of drawn rows, and the id to which the table's have skipped.
  void RestoreSampled(int64_t rows);
  void SkipIdsTo(int64_t next_id) { next_id_ = next_id; }

  // For a checkpoint. Restore needs the very rows that were followed then, or gives kMalformed.
  absl::StatusOr<TensorDict> Save() const;
  absl::Status Restore(const TensorDict& saved, const Table& table);

  // In replay_draws.cc.

  absl::Status Check(const Request& request) const;
  // Gives nothing if the sample must wait.
  std::optional<Drawn> Draw(const Request& request);
  bool MustAppendWait() const;

  // Why they must wait.
  std::string DescribeShortfall(const Request& request) const;
  std::string DescribeBacklog() const;

 private:
  struct Episode {
    std::vector<int64_t> steps;  // The numbers of its rows, of which the first may have gone.
    int64_t forgotten = 0;       // How many steps came before those.
  };
  using Episodes = absl::node_hash_map<Datum, Episode>;
  struct Step {
    Episodes::value_type* episode = nullptr;
    int64_t index = 0;  // Among all steps that the episode has had.
  };
  struct Slices {
    int64_t length = 0;
    WeightTree weights;
    MetadataCharge charge;
  };

  explicit Replay(ReplaySettings settings) : settings_(std::move(settings)) {}

  int64_t SlotOf(int64_t number) const { return number & (capacity_ - 1); }
  // The numbers of this row and the later steps of its episode.
  absl::Span<const int64_t> StepsFrom(int64_t number) const;

  // In replay.cc.
  double WeightOf(double priority) const;
  absl::Status CheckPriorities(absl::Span<const double> priorities, int64_t rows) const;
  void ReserveRows(int64_t rows);
  void ReserveEpisodes(int64_t count);
  Slices MakeSlices(int64_t length) const;
  void SetPriority(int64_t number, double priority, double weight);
  void DropFirst();
  void AddStep(int64_t number, const Datum& episode);
  void Refresh();

  // In replay_draws.cc.
  WeightTree& WeightsFor(int64_t slice_len);
  // How many more rows should have been drawn by now. Negative if the samples are ahead.
  double Backlog() const;

  ReplaySettings settings_;
  int64_t first_ = 0;  // The numbers of the present rows.
  int64_t end_ = 0;
  int64_t next_id_ = 0;  // The table's.
  int64_t inserted_ = 0;
  int64_t sampled_ = 0;
  uint64_t revision_ = 0;
  bool is_starved_ = false;  // A sample has found too little to draw since the last append.

  int64_t capacity_ = 0;  // Of the ring: a power of two.
  WeightTree priorities_;
  WeightTree weights_;
  std::vector<Step> steps_;
  Episodes episodes_;
  std::list<Slices> slices_;  // The latest first.
  MetadataCharge ring_charge_;
  MetadataCharge episode_charge_;
};

}  // namespace tdserve
