#include "tdserve/batches.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "client/cpp/handle.h"

namespace tdserve {

absl::StatusOr<BatchStream<TensorDict>> BatchesOf(const RemoteTensorDict& td, int64_t batch_size,
                                                  const BatchOptions& options) {
  if (batch_size < 1)
    return Error(Reason::kInvalidValue, "the batch size must be positive, got ", batch_size);
  if (options.part.rank < 0 || options.part.rank >= options.part.size)
    return Error(Reason::kInvalidValue, "expected 0 <= rank < size, got ", options.part.rank,
                 " and ", options.part.size);
  // A snapshot of the view itself would gather all its rows.
  const Handle& handle = Handle::Of(td);
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict whole,
                      Handle::ToName(handle.connection, td.name()).Snapshot(options.download.call));
  const RemoteTensorDict pinned = Handle::Of(whole).WithStepsOf(handle.view);
  TD_ASSIGN_OR_RETURN(const TensorDictInfo info, pinned.Stat(options.download.call));
  if (info.batch_size.empty() || info.batch_size[0] == kRagged)
    return Error(Reason::kIncompatible,
                 "cannot make batches of a tensordict without a number of rows");

  std::vector<int64_t> order(info.batch_size[0]);
  std::iota(order.begin(), order.end(), 0);
  if (options.shuffle_seed) std::ranges::shuffle(order, std::mt19937_64(*options.shuffle_seed));
  if (options.drop_last)
    order.resize(std::ssize(order) / options.part.size / batch_size * batch_size *
                 options.part.size);
  auto source = [pinned, order = std::move(order), batch_size, options, next = options.part.rank](
                    const std::stop_token& stop) mutable -> BatchStream<TensorDict>::Item {
    std::vector<int64_t> rows;
    for (; next < std::ssize(order) && std::ssize(rows) < batch_size;
         next += std::min(options.part.size, std::ssize(order)))
      rows.push_back(order[next]);
    if (rows.empty()) return std::nullopt;
    DownloadOptions download = options.download;
    download.call.stop_token = stop;
    return pinned.Index(RowIndex::Rows(std::move(rows))).Fetch(download);
  };
  return BatchStream<TensorDict>(std::move(source), options.prefetch);
}

}  // namespace tdserve
