#include "server/durability/queue_files.h"

#include <algorithm>
#include <ranges>

namespace tdserve {
namespace {

// Small chunks are joined into a file of about this size, which is made in memory first.
constexpr int64_t kFileBytes = int64_t{16} << 20;

}  // namespace

absl::StatusOr<CheckpointIndex::Queue> QueueFiles::Save(
    absl::FunctionRef<absl::StatusOr<SavedQueue>()> read, uint64_t version, Disk disk) {
  if (version == entry_.version && disk.is_intact(entry_.state) &&
      std::ranges::all_of(entry_.cells, disk.is_intact))
    return entry_;
  TD_ASSIGN_OR_RETURN(const SavedQueue saved, read());
  absl::btree_map<uint64_t, const SavedQueue::LiveChunk*> unsaved;
  for (const SavedQueue::LiveChunk& live : saved.chunks) unsaved.emplace(live.chunk->number, &live);

  // A file that is mostly dead is written anew, so that the folder stays within twice the data.
  std::vector<CellFile> files;
  for (CellFile& file : files_) {
    int64_t live_weight = 0;
    for (const uint64_t number : file.chunks) {
      if (const auto found = unsaved.find(number); found != unsaved.end())
        live_weight += found->second->weight;
    }
    if (2 * live_weight < file.weight || !disk.is_intact(file.part)) continue;
    for (const uint64_t number : file.chunks) unsaved.erase(number);
    files.push_back(std::move(file));
  }
  for (auto next = unsaved.begin(); next != unsaved.end();) {
    CellFile& file = files.emplace_back();
    std::vector<const SavedQueue::LiveChunk*> chunks;
    for (; next != unsaved.end() &&
           (chunks.empty() || file.weight + next->second->weight <= kFileBytes);
         ++next) {
      chunks.push_back(next->second);
      file.chunks.push_back(next->first);
      file.weight += next->second->weight;
    }
    TD_ASSIGN_OR_RETURN(const TensorDict cells, Queue::Pack(chunks));
    TD_ASSIGN_OR_RETURN(file.part, disk.save(cells));
  }
  entry_ = {.version = version, .settings = saved.settings, .is_finished = saved.is_finished};
  TD_ASSIGN_OR_RETURN(entry_.state, disk.save(saved.state));
  for (const CellFile& file : files) entry_.cells.push_back(file.part);
  files_ = std::move(files);
  return entry_;
}

absl::StatusOr<Queue> QueueFiles::Restore(
    const CheckpointIndex::Queue& entry, c10::Device device, absl::Time now,
    absl::FunctionRef<absl::StatusOr<TensorDict>(const Part&, c10::Device)> load) {
  TD_ASSIGN_OR_RETURN(Queue queue, Queue::Create(entry.settings, device));
  TD_ASSIGN_OR_RETURN(const TensorDict state, load(entry.state, c10::kCPU));
  TD_RETURN_IF_ERROR(WithContext(queue.RestoreState(state), entry.state.file));
  for (const Part& part : std::views::reverse(entry.cells)) {
    TD_ASSIGN_OR_RETURN(const TensorDict cells, load(part, device));
    TD_ASSIGN_OR_RETURN(const auto chunks, WithContext(queue.Unpack(cells), part.file));
    CellFile& file = files_.emplace_back(CellFile{part, {}, /*weight=*/1});
    for (const std::shared_ptr<const LogChunk>& chunk : chunks) {
      file.chunks.push_back(chunk->number);
      file.weight += chunk->weight;
    }
  }
  std::ranges::reverse(files_);
  TD_RETURN_IF_ERROR(queue.Resume(now));
  if (entry.is_finished) queue.Finish();
  entry_ = entry;
  return queue;
}

}  // namespace tdserve
