// Drawing from a replay buffer, and the rate limiter.
//
// The limiter tests the backlog before it counts a call's own rows. A sample waits below -slack and
// an append above slack, so whatever their sizes, it never holds both back. A sample may also wait
// for rows that it can draw, and then appends go on.

#include <algorithm>
#include <cmath>
#include <random>

#include "core/base/limits.h"
#include "core/replay/replay.h"

namespace tdserve {
namespace {

// Every write pays for each. A sample whose length was dropped reads all rows to make it anew.
constexpr size_t kMaxSliceLengths = 4;

// From 0 up to 1. The standard fixes the engine's output, but not that of its distributions.
double Uniform(std::mt19937_64& random) { return static_cast<double>(random() >> 11) * 0x1p-53; }

}  // namespace

absl::Status Replay::Check(const Request& request) const {
  const auto invalid = [](const auto&... parts) { return Error(Reason::kInvalidValue, parts...); };
  if (request.count < 0) return invalid("cannot sample ", request.count, " rows");
  if (request.slice_len < 1 || request.slice_len > settings_.max_rows)
    return invalid("slice_len must be from 1 to max_rows, got ", request.slice_len);
  if (request.slice_len > 1 && !settings_.episode)
    return invalid("slices need a replay buffer that was opened with an episode key");
  if (!request.replacement && request.count > settings_.max_rows - request.slice_len + 1)
    return invalid("a sample of ", request.count,
                   " without replacement would never end: max_rows is ", settings_.max_rows);
  int64_t rows = 0;
  if (__builtin_mul_overflow(request.count, request.slice_len, &rows)) rows = INT64_MAX;
  return CheckLimit(&Limits::max_index_rows, rows, "rows to draw");
}

double Replay::Backlog() const {
  if (!settings_.samples_per_insert) return 0;
  return (*settings_.samples_per_insert * static_cast<double>(inserted_ - settings_.min_rows)) -
         static_cast<double>(sampled_);
}

bool Replay::MustAppendWait() const {
  return Backlog() > settings_.slack && size() >= settings_.min_rows && !is_starved_;
}

WeightTree& Replay::WeightsFor(int64_t slice_len) {
  if (slice_len == 1) return weights_;
  if (const auto found = std::ranges::find(slices_, slice_len, &Slices::length);
      found != slices_.end()) {
    slices_.splice(slices_.begin(), slices_, found);
  } else {
    if (slices_.size() == kMaxSliceLengths) slices_.pop_back();
    slices_.push_front(MakeSlices(slice_len));
  }
  return slices_.front().weights;
}

std::optional<Replay::Drawn> Replay::Draw(const Request& request) {
  if (size() < settings_.min_rows || Backlog() < -settings_.slack) return std::nullopt;
  WeightTree& weights = WeightsFor(request.slice_len);
  // It stays starved until the next append, even if samples of other shapes can go on.
  if (weights.positive_count() < (request.replacement ? 1 : std::max<int64_t>(request.count, 1))) {
    is_starved_ = true;
    return std::nullopt;
  }
  const double total = weights.sum();
  Drawn drawn{.min_probability = weights.min_positive() / total};
  drawn.rows.reserve(request.count * request.slice_len);
  drawn.probabilities.reserve(request.count);
  std::vector<std::pair<int64_t, double>> removed;
  removed.reserve(request.replacement ? 0 : request.count);

  std::mt19937_64 random(request.seed);
  std::vector<double> masses(request.replacement ? request.count : 0);
  for (double& mass : masses) mass = Uniform(random) * total;
  const std::vector<int64_t> found = weights.FindEach(std::move(masses));
  for (int64_t i = 0; i < request.count; ++i) {
    const int64_t slot =
        request.replacement ? found[i] : weights.Find(Uniform(random) * weights.sum());
    const int64_t row = SlotOf(slot - first_);
    drawn.probabilities.push_back(weights[slot] / total);
    if (request.slice_len == 1) {
      drawn.rows.push_back(row);
    } else {
      for (const int64_t number : StepsFrom(first_ + row).first(request.slice_len))
        drawn.rows.push_back(number - first_);
    }
    if (request.replacement) continue;
    removed.emplace_back(slot, weights[slot]);
    weights.Set(slot, 0);
    weights.Refresh();
  }
  for (const auto& [slot, weight] : removed) weights.Set(slot, weight);
  weights.Refresh();

  sampled_ += std::ssize(drawn.rows);
  ++revision_;
  return drawn;
}

std::string Replay::DescribeShortfall(const Request& request) const {
  const std::string_view waiting = "the sample waited for appends: ";
  if (size() < settings_.min_rows)
    return absl::StrCat(waiting, "it has ", size(), " rows, and min_rows is ", settings_.min_rows);
  if (Backlog() < -settings_.slack) {
    return absl::StrCat(waiting, "samples are ", std::ceil(-Backlog()),
                        " rows ahead of samples_per_insert, and the slack is ", settings_.slack);
  }
  return absl::StrCat(
      waiting,
      request.replacement ? "there are no "
                          : absl::StrCat("there are fewer than ", request.count, " "),
      request.slice_len == 1 ? "rows" : absl::StrCat("slices of ", request.slice_len, " steps"),
      " with a priority above 0");
}

std::string Replay::DescribeBacklog() const {
  return absl::StrCat("the append waited for samples: they are ", std::ceil(Backlog()),
                      " rows behind samples_per_insert, and the slack is ", settings_.slack);
}

}  // namespace tdserve
