#include "core/queue/shares.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

namespace tdserve {
namespace {

// A number counts as itself, and anything else as its length.
double LoadOf(const QueueRow::Cell& cell) {
  const Cells& cells = cell.chunk->cells;
  if (const auto* jagged = cells.rows.get_if<JaggedTensor>()) {
    const c10::IntArrayRef offsets = HostValues(jagged->offsets());
    return static_cast<double>(offsets[cell.row + 1] - offsets[cell.row]);
  }
  const Datum datum = cells.DatumAt(cell.row);
  if (const auto* integer = std::get_if<int64_t>(&datum)) return static_cast<double>(*integer);
  if (const auto* number = std::get_if<double>(&datum)) return std::isfinite(*number) ? *number : 0;
  if (const auto* text = std::get_if<std::string>(&datum)) return static_cast<double>(text->size());
  const auto* data = cells.rows.get_if<NonTensor>();
  const auto* list = data != nullptr ? (*data)[cell.row].get_if<NonTensorValue::List>() : nullptr;
  // The rows of a dense tensor are equally long, so any number will do for them.
  return list != nullptr ? static_cast<double>(list->size()) : 0;
}

}  // namespace

// The heaviest unit first, each to the lightest share that still has room.
std::vector<std::vector<Unit>> Deal(std::vector<Unit> units, int64_t size, const RowStore& store,
                                    std::optional<size_t> balance_by) {
  std::vector<double> loads(units.size());
  for (size_t i = 0; i < units.size(); ++i) {
    for (const RowId id : units[i])
      loads[i] += balance_by ? LoadOf(*store.rows().at(id).Find(*balance_by)) : 1;
    if (!std::isfinite(loads[i])) loads[i] = 0;
  }
  std::vector<size_t> order(units.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return loads[i]; });

  std::vector<std::vector<Unit>> shares(size);
  const auto room_of = [&](int64_t rank) {
    return (std::ssize(units) / size) + (rank < std::ssize(units) % size ? 1 : 0);
  };
  using Open = std::pair<double, int64_t>;  // A share's load and its rank.
  std::priority_queue<Open, std::vector<Open>, std::greater<>> open;
  for (int64_t rank = 0; rank < size && room_of(rank) > 0; ++rank) open.emplace(0, rank);
  for (const size_t i : order) {
    const auto [load, rank] = open.top();
    open.pop();
    shares[rank].push_back(std::move(units[i]));
    if (std::ssize(shares[rank]) < room_of(rank)) open.emplace(load + loads[i], rank);
  }
  for (std::vector<Unit>& share : shares) std::ranges::sort(share);
  return shares;
}

}  // namespace tdserve
