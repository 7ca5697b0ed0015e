#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "tdserve/remote_tensor_dict.h"

namespace tdserve {

// Batches in order, which a thread of its own downloads while the earlier ones are being used.
//
//   while (true) {
//     auto batch = stream.Next();
//     if (!batch.ok()) return batch.status();
//     if (!*batch) break;
//     Train(**batch);
//   }
//
// Destroying it cancels the download under way. One thread at a time may call Next.
template <typename Batch>
class BatchStream {
 public:
  // Gives nothing at the end.
  using Item = absl::StatusOr<std::optional<Batch>>;
  using Source = std::function<Item(const std::stop_token&)>;

  // Keeps up to `prefetch` batches ready. With 0 it has no thread.
  BatchStream(Source source, int prefetch) : state_(std::make_unique<State>(std::move(source))) {
    if (prefetch > 0)
      state_->thread = std::jthread(Prefetch, std::ref(*state_), static_cast<size_t>(prefetch));
  }

  // After the end, or a failure, it gives the same again.
  Item Next() {
    std::unique_lock lock(state_->mutex);
    if (!state_->thread.joinable() && state_->ready.empty())
      state_->ready.push_back(state_->source({}));
    state_->changed.wait(lock, [&] { return !state_->ready.empty(); });
    if (IsLast(state_->ready.front())) return state_->ready.front();
    Item item = std::move(state_->ready.front());
    state_->ready.pop_front();
    state_->changed.notify_all();
    return item;
  }

 private:
  struct State {
    explicit State(Source given) : source(std::move(given)) {}

    Source source;
    std::mutex mutex;
    std::condition_variable_any changed;
    std::deque<Item> ready;
    std::jthread thread;  // Last, so that it ends before the others go.
  };

  static bool IsLast(const Item& item) { return !item.ok() || !item->has_value(); }

  static void Prefetch(const std::stop_token& stop, State& state, size_t most) {
    while (!stop.stop_requested()) {
      Item item = state.source(stop);
      std::unique_lock lock(state.mutex);
      state.ready.push_back(std::move(item));
      state.changed.notify_all();
      if (IsLast(state.ready.back())) return;
      state.changed.wait(lock, stop, [&] { return state.ready.size() < most; });
    }
  }

  std::unique_ptr<State> state_;
};

// For BatchesOf.
struct BatchOptions {
  // A share of the rows: every `size`th, from `rank` on.
  struct Part {
    int64_t rank = 0;
    int64_t size = 1;
  };

  // If set, the rows come in a random order, which this decides.
  std::optional<uint64_t> shuffle_seed;
  Part part;  // All ranks need the same seed.
  // Leave out the last rows, so that every rank has as many batches, all of them whole.
  bool drop_last = false;
  int prefetch = 2;
  DownloadOptions download;  // Its stop token is replaced by the stream's.
};

// Goes once through the rows of the present version of `td`, in batches of `batch_size`. Fails with
// kInvalidValue for a size or a rank that is out of range, and with kIncompatible if it has no rows
// to count.
absl::StatusOr<BatchStream<TensorDict>> BatchesOf(const RemoteTensorDict& td, int64_t batch_size,
                                                  const BatchOptions& options = {});

}  // namespace tdserve
