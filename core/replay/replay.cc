// Keeping a replay buffer's priorities and episodes in step with its rows.

#include "core/replay/replay.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include <ATen/ops/from_blob.h>
#include <absl/container/flat_hash_set.h>

#include "core/base/check.h"
#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/queue/incoming.h"
#include "core/table/conform.h"

namespace tdserve {
namespace {

// So that no sum of weights overflows.
constexpr double kMaxWeight = 1e280;
// Estimates: a row's Step and its number in its episode, with room to grow; and an episode's node.
constexpr int64_t kStepBytes = 40;
constexpr int64_t kEpisodeBytes = 320;
constexpr size_t kMaxEpisodeTextBytes = 128;

bool IsFiniteFrom(double number, double least) { return std::isfinite(number) && number >= least; }

absl::StatusOr<std::vector<Datum>> EpisodesIn(const Value& column, int64_t count) {
  Cells cells{column};
  const bool has_values = IsNonTensor(column.kind()) && ShapeOf(column).size() == 1;
  if (!has_values && (!HasOneNumberPerRow(column) || DataOf(column).is_floating_point()))
    return Error(Reason::kWrongType, "it needs an integer or a string in each row, got ",
                 DescribeForm(column));
  TD_RETURN_IF_ERROR(CopyNumbersToHost({&cells}));
  std::vector<Datum> episodes;
  episodes.reserve(count);
  for (int64_t row = 0; row < count; ++row) {
    const Datum& episode = episodes.emplace_back(cells.DatumAt(row));
    const auto* text = std::get_if<std::string>(&episode);
    if (text != nullptr ? text->size() > kMaxEpisodeTextBytes
                        : !std::holds_alternative<int64_t>(episode)) {
      return Error(Reason::kWrongType, "it needs an integer, or a string of at most ",
                   kMaxEpisodeTextBytes, " bytes, in each row, got ", Format(episode));
    }
  }
  return episodes;
}

absl::StatusOr<std::vector<Datum>> EpisodesOfLast(const Table& table, int64_t count,
                                                  const NestedKey& key) {
  const Demand demand = Demand::Entry(key);
  TD_ASSIGN_OR_RETURN(const Table last,
                      table.View({RowIndex(Slice{table.rows() - count, table.rows()})}, demand));
  TD_ASSIGN_OR_RETURN(const TensorDict rows, last.Join(demand));
  TD_ASSIGN_OR_RETURN(const Value column, rows.Get(key));
  if (column.is_none()) return Error(Reason::kKeyNotFound, "the rows do not have it");
  return EpisodesIn(column, count);
}

}  // namespace

absl::StatusOr<Replay> Replay::Create(ReplaySettings settings) {
  const auto invalid = [](const auto&... parts) { return Error(Reason::kInvalidValue, parts...); };
  if (settings.max_rows < 1) return invalid("max_rows must be positive, got ", settings.max_rows);
  if (settings.min_rows < 1 || settings.min_rows > settings.max_rows)
    return invalid("min_rows must be from 1 to max_rows, got ", settings.min_rows);
  if (!IsFiniteFrom(settings.alpha, 0))
    return invalid("alpha must be finite and not negative, got ", settings.alpha);
  if (const double ratio = settings.samples_per_insert.value_or(1);
      !IsFiniteFrom(ratio, 0) || ratio == 0)
    return invalid("samples_per_insert must be finite and positive, got ", ratio);
  if (!IsFiniteFrom(settings.slack, 0))
    return invalid("slack must be finite and not negative, got ", settings.slack);
  if (settings.slack > 0 && !settings.samples_per_insert)
    return invalid("slack needs samples_per_insert");
  if (settings.episode) TD_RETURN_IF_ERROR(CheckKey(*settings.episode));
  return Replay(std::move(settings));
}

ReplayCounts Replay::Count() const {
  return {.settings = settings_,
          .rows = size(),
          .inserted = inserted_,
          .sampled = sampled_,
          .episodes = std::ssize(episodes_),
          .max_priority = priorities_.max()};
}

// Zero stays zero whatever alpha is, and nothing else becomes zero.
double Replay::WeightOf(double priority) const {
  return priority == 0
             ? 0
             : std::max(std::pow(priority, settings_.alpha), std::numeric_limits<double>::min());
}

absl::Status Replay::CheckPriorities(absl::Span<const double> priorities, int64_t rows) const {
  if (priorities.size() != 1 && std::ssize(priorities) != rows)
    return Error(Reason::kInvalidValue, "got ", priorities.size(), " priorities for ", rows,
                 " rows");
  const double most = std::pow(kMaxWeight, 1 / std::max(settings_.alpha, 1.0));
  for (size_t i = 0; i < priorities.size(); ++i) {
    if (IsFiniteFrom(priorities[i], 0) && priorities[i] <= most) continue;
    return Error(Reason::kInvalidValue, "priority ", i, " is ", priorities[i],
                 "; it must be from 0 to ", most);
  }
  return absl::OkStatus();
}

absl::Span<const int64_t> Replay::StepsFrom(int64_t number) const {
  const Step& step = steps_[SlotOf(number)];
  const Episode& episode = step.episode->second;
  return absl::MakeConstSpan(episode.steps).subspan(step.index - episode.forgotten);
}

Replay::Slices Replay::MakeSlices(int64_t length) const {
  Slices slices{length};
  slices.charge.Add(capacity_ * WeightTree::kBytesPerWeight);
  std::vector<double> weights(capacity_);
  for (int64_t number = first_; number < end_; ++number) {
    if (std::ssize(StepsFrom(number)) >= length) weights[SlotOf(number)] = weights_[SlotOf(number)];
  }
  slices.weights = WeightTree(std::move(weights));
  return slices;
}

void Replay::ReserveEpisodes(int64_t count) {
  if (episode_charge_.bytes() > 2 * count * kEpisodeBytes) episode_charge_ = {};
  episode_charge_.Add(std::max<int64_t>((count * kEpisodeBytes) - episode_charge_.bytes(), 0));
}

void Replay::ReserveRows(int64_t rows) {
  if (rows <= capacity_) return;
  const auto capacity = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
  MetadataCharge charge;
  charge.Add(capacity * ((2 * WeightTree::kBytesPerWeight) + (settings_.episode ? kStepBytes : 0)));
  std::vector<double> priorities(capacity);
  std::vector<double> weights(capacity);
  std::vector<Step> steps(settings_.episode ? capacity : 0);
  for (int64_t number = first_; number < end_; ++number) {
    const int64_t slot = number & (capacity - 1);
    priorities[slot] = priorities_[SlotOf(number)];
    weights[slot] = weights_[SlotOf(number)];
    if (settings_.episode) steps[slot] = steps_[SlotOf(number)];
  }
  std::tie(priorities_, weights_) =
      std::pair(WeightTree(std::move(priorities)), WeightTree(std::move(weights)));
  steps_ = std::move(steps);
  capacity_ = capacity;
  ring_charge_ = std::move(charge);
  slices_.clear();  // The next sample of each length makes its own anew.
}

absl::StatusOr<Replay::Change> Replay::Prepare(const Table& table,
                                               absl::Span<const double> priorities) {
  if (table.max_rows() != settings_.max_rows) {
    return Error(Reason::kInvalidValue, "it is a replay buffer, whose max_rows stays ",
                 settings_.max_rows);
  }
  Change change{.inserted = table.next_id() - next_id_, .next_id = table.next_id()};
  if (revision_ == 0) change.inserted = table.rows();  // The name may have had rows before these.
  const int64_t added = std::min(change.inserted, table.rows());
  change.dropped = size() + added - table.rows();
  if (added < 0 || change.dropped < 0 || change.dropped > size())
    return Error(Reason::kIncompatible,
                 "it is a replay buffer, whose rows can only be appended and dropped");
  if (!priorities.empty()) TD_RETURN_IF_ERROR(CheckPriorities(priorities, change.inserted));
  if (added == 0) return change;
  ReserveRows(table.rows());  // First, because rows without bytes cost their sender nothing.

  if (priorities.size() > 1) {
    change.priorities.assign(priorities.end() - added, priorities.end());
  } else {
    const double fallback = priorities_.max() > 0 ? priorities_.max() : 1;
    change.priorities.assign(added, priorities.empty() ? fallback : priorities[0]);
  }
  if (settings_.episode) {
    TD_ASSIGN_OR_RETURN(change.episodes,
                        WithContext(EpisodesOfLast(table, added, *settings_.episode),
                                    absl::StrCat("the episode's key, ", *settings_.episode)));
    absl::flat_hash_set<Datum> begun;
    for (const Datum& episode : change.episodes) {
      if (!episodes_.contains(episode)) begun.insert(episode);
    }
    ReserveEpisodes(std::ssize(episodes_) + std::ssize(begun));
  }
  return change;
}

void Replay::SetPriority(int64_t number, double priority, double weight) {
  const int64_t slot = SlotOf(number);
  priorities_.Set(slot, priority);
  weights_.Set(slot, weight);
  for (Slices& slices : slices_) {
    if (std::ssize(StepsFrom(number)) >= slices.length) slices.weights.Set(slot, weight);
  }
}

void Replay::DropFirst() {
  SetPriority(first_, 0, 0);
  const int64_t number = first_++;
  if (!settings_.episode) return;
  const auto left = std::ssize(StepsFrom(number)) - 1;
  auto& [name, episode] = *steps_[SlotOf(number)].episode;
  if (left == 0) {
    episodes_.erase(Datum(name));
  } else if (const int64_t gone = std::ssize(episode.steps) - left; gone > left) {
    episode.steps = {episode.steps.begin() + gone, episode.steps.end()};
    episode.forgotten += gone;
  }
}

void Replay::AddStep(int64_t number, const Datum& name) {
  auto& entry = *episodes_.try_emplace(name).first;
  std::vector<int64_t>& steps = entry.second.steps;
  steps_[SlotOf(number)] = {&entry, entry.second.forgotten + std::ssize(steps)};
  steps.push_back(number);
  // It completes one slice of each length, unless the start of that has gone.
  for (Slices& slices : slices_) {
    if (std::ssize(steps) < slices.length) continue;
    const int64_t start = *(steps.end() - slices.length);
    if (start >= first_) slices.weights.Set(SlotOf(start), weights_[SlotOf(start)]);
  }
}

void Replay::Refresh() {
  priorities_.Refresh();
  weights_.Refresh();
  for (Slices& slices : slices_) slices.weights.Refresh();
  ++revision_;
}

void Replay::Apply(const Change& change) {
  for (int64_t i = 0; i < change.dropped; ++i) DropFirst();
  double weight = 0;
  for (size_t i = 0; i < change.priorities.size(); ++i) {
    const double priority = change.priorities[i];
    // New rows mostly have one priority, and a power is slow to take.
    if (i == 0 || priority != change.priorities[i - 1]) weight = WeightOf(priority);
    if (settings_.episode) AddStep(end_, change.episodes[i]);
    SetPriority(end_++, priority, weight);
  }
  TD_DCHECK(size() <= capacity_) << "no two rows share a slot";
  if (episodes_.empty()) episode_charge_ = {};
  inserted_ += change.inserted;
  next_id_ = change.next_id;
  is_starved_ &= change.inserted == 0;
  Refresh();
}

absl::Status Replay::CheckNewPriorities(const Table& table, absl::Span<const int64_t> ids,
                                        absl::Span<const double> priorities) const {
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_index_rows, std::ssize(ids), "rows to write"));
  TD_RETURN_IF_ERROR(CheckPriorities(priorities, std::ssize(ids)));
  return table.CheckWereGiven(ids);
}

absl::StatusOr<int64_t> Replay::SetPriorities(const Table& table, absl::Span<const int64_t> ids,
                                              absl::Span<const double> priorities) {
  TD_RETURN_IF_ERROR(CheckNewPriorities(table, ids, priorities));
  const RowIds own = table.ids().value_or(RowIds());
  int64_t skipped = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (const std::optional<int64_t> row = own.RowOf(ids[i], size())) {
      const double priority = priorities[priorities.size() == 1 ? 0 : i];
      SetPriority(first_ + *row, priority, WeightOf(priority));
    } else {
      ++skipped;
    }
  }
  Refresh();
  return skipped;
}

void Replay::ResetCounts() {
  inserted_ = size();
  sampled_ = 0;
  ++revision_;
}

void Replay::RestoreSampled(int64_t rows) {
  sampled_ = rows;
  ++revision_;
}

absl::StatusOr<TensorDict> Replay::Save() const {
  std::vector<double> priorities;
  std::vector<int64_t> episodes;
  std::vector<NonTensorValue> names;
  absl::flat_hash_map<const Episodes::value_type*, int64_t> places;
  for (int64_t number = first_; number < end_; ++number) {
    priorities.push_back(priorities_[SlotOf(number)]);
    if (!settings_.episode) continue;
    const auto* episode = steps_[SlotOf(number)].episode;
    const auto [place, is_new] = places.try_emplace(episode, std::ssize(names));
    episodes.push_back(place->second);
    if (!is_new) continue;
    const auto* text = std::get_if<std::string>(&episode->first);
    names.push_back(text != nullptr ? NonTensorValue(*text) : std::get<int64_t>(episode->first));
  }
  return TensorDict::FromEntries(
      {{"priorities", at::from_blob(priorities.data(), {size()}, at::kDouble).clone()},
       {"episodes", HostTensor(episodes)},
       {"episode_names", NonTensor::Stack(std::move(names))},
       {"counts", HostTensor({inserted_, sampled_})}});
}

absl::Status Replay::Restore(const TensorDict& saved, const Table& table) {
  const auto tensor = [&](const char* key, c10::ScalarType dtype,
                          int64_t size) -> absl::StatusOr<at::Tensor> {
    const absl::StatusOr<at::Tensor> found = saved.GetTensor(key);
    if (found.ok() && found->scalar_type() == dtype && found->sizes() == c10::IntArrayRef{size})
      return found->contiguous();
    return Malformed("its ", key, " do not fit the rows");
  };
  const int64_t rows = table.rows();
  TD_ASSIGN_OR_RETURN(const at::Tensor priorities, tensor("priorities", at::kDouble, rows));
  TD_ASSIGN_OR_RETURN(const at::Tensor episodes,
                      tensor("episodes", at::kLong, settings_.episode ? rows : 0));
  TD_ASSIGN_OR_RETURN(const at::Tensor counts, tensor("counts", at::kLong, 2));
  TD_ASSIGN_OR_RETURN(const NonTensor stack, saved.GetNonTensor("episode_names"));
  TD_ASSIGN_OR_RETURN(const std::vector<Datum> names,
                      EpisodesIn(stack, std::ssize(stack.values())));
  const double* first = priorities.const_data_ptr<double>();
  Change change{.priorities = {first, first + rows}, .next_id = table.next_id()};
  TD_RETURN_IF_ERROR(CheckPriorities(change.priorities, rows));
  for (const int64_t place : HostValues(episodes)) {
    if (place < 0 || place >= std::ssize(names)) return Malformed("a row has no episode");
    change.episodes.push_back(names[place]);
  }
  for (const int64_t count : HostValues(counts)) {
    if (count < 0 || !CountElements({count}).ok()) return Malformed("a count is out of range");
  }
  ReserveRows(rows);
  ReserveEpisodes(std::ssize(names));
  Apply(change);
  inserted_ = HostValues(counts)[0];
  sampled_ = HostValues(counts)[1];
  return absl::OkStatus();
}

}  // namespace tdserve
