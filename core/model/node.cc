#include "core/model/node.h"

#include <algorithm>
#include <array>
#include <utility>

#include <absl/functional/overload.h>

#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/base/text.h"

namespace tdserve {
namespace {

// Up to here a scan beats hashing, and members of lazy stacks stay small.
constexpr size_t kMaxScannedItems = 8;

bool IsJagged(const Value& value) { return value.get_if<JaggedTensor>() != nullptr; }

}  // namespace

int64_t EntryMap::WeightOf(std::string_view name, bool is_jagged) {
  return static_cast<int64_t>(sizeof(Item) + ((is_jagged ? 2 : 1) * sizeof(c10::TensorImpl)) +
                              (2 * name.size()));
}

size_t EntryMap::PositionOf(std::string_view name) const {
  if (items_.size() > kMaxScannedItems) {
    const auto found = positions_.find(name);
    return found == positions_.end() ? items_.size() : found->second;
  }
  const auto matches = [&](const Item& item) { return item.name == name && IsPresent(item); };
  return std::ranges::find_if(items_, matches) - items_.begin();
}

const Value* EntryMap::Find(std::string_view name) const {
  const size_t position = PositionOf(name);
  return position == items_.size() ? nullptr : &items_[position].value;
}

Value* EntryMap::Find(std::string_view name) {
  const size_t position = PositionOf(name);
  return position == items_.size() ? nullptr : &items_[position].value;
}

void EntryMap::Put(std::string_view name, Value value) {
  const int64_t weight = WeightOf(name, IsJagged(value));
  if (Value* existing = Find(name)) {
    charge_.Add(weight - WeightOf(name, IsJagged(*existing)));
    *existing = std::move(value);
    return;
  }
  charge_.Add(weight);
  items_.push_back({std::string(name), std::move(value)});
  ++size_;
  if (items_.size() == kMaxScannedItems + 1 || items_.size() > (2 * size_) + kMaxScannedItems) {
    Reindex();
  } else if (items_.size() > kMaxScannedItems) {
    positions_.emplace(items_.back().name, items_.size() - 1);
  }
}

Value EntryMap::Take(std::string_view name) {
  Value* value = Find(name);
  if (value == nullptr) return {};
  charge_.Add(-WeightOf(name, IsJagged(*value)));
  positions_.erase(name);
  --size_;
  return std::exchange(*value, Value());
}

void EntryMap::Reindex() {
  std::erase_if(items_, [](const Item& item) { return !IsPresent(item); });
  positions_.clear();
  if (items_.size() <= kMaxScannedItems) return;
  for (size_t i = 0; i < items_.size(); ++i) positions_.emplace(items_[i].name, i);
}

TensorDict Access::Make(Node node) {
  // An empty tensordict is free, so that making one never throws.
  size_t bytes = node.members.size() * (sizeof(TensorDict) + sizeof(Node));
  for (const auto& name : node.names) bytes += sizeof(name) + (name ? name->size() : 0);
  node.charge.Add(static_cast<int64_t>(bytes) - node.charge.bytes());
  return TensorDict(std::make_shared<Node>(std::move(node)));
}

Node& Access::Write(TensorDict& td) {
  if (td.node_.use_count() > 1) td.node_ = std::make_shared<Node>(*td.node_);
  // use_count() orders nothing. Dropping a reference does, so this puts our writes after the reads
  // of a thread that has just let go of the node.
  std::shared_ptr<Node>(td.node_).reset();
  td.node_->members_are_alike.Forget();
  return *td.node_;
}

Shape ShapeOf(const Value& entry) {
  if (const auto* tensor = entry.get_if<at::Tensor>()) return tensor->sizes().vec();
  if (const auto* jagged = entry.get_if<JaggedTensor>()) return jagged->shape();
  if (const auto* non_tensor = entry.get_if<NonTensor>()) return non_tensor->batch_size();
  return entry.get<TensorDict>().batch_size();
}

const at::Tensor& DataOf(const Value& entry) {
  const auto* jagged = entry.get_if<JaggedTensor>();
  return jagged != nullptr ? JaggedAccess::Packed(*jagged) : entry.get<at::Tensor>();
}

Value WithData(const Value& entry, at::Tensor data) {
  const auto* jagged = entry.get_if<JaggedTensor>();
  if (jagged == nullptr) return data;
  return JaggedAccess::Make(std::move(data), jagged->offsets(), jagged->ragged_dim());
}

int64_t TensorBytes(const TensorDict& td) {
  int64_t bytes = 0;
  for (const TensorDict& member : td.members()) bytes += TensorBytes(member);
  for (const auto& [name, value] : EntriesOf(td).items()) {
    if (IsTensor(value.kind())) bytes += static_cast<int64_t>(DataOf(value).nbytes());
    if (const auto* nested = value.get_if<TensorDict>()) bytes += TensorBytes(*nested);
  }
  return bytes;
}

int64_t NonTensorBytes(const TensorDict& td) {
  int64_t bytes = 0;
  for (const TensorDict& member : td.members()) bytes += NonTensorBytes(member);
  for (const auto& [name, value] : EntriesOf(td).items()) {
    if (const auto* nested = value.get_if<TensorDict>()) bytes += NonTensorBytes(*nested);
    if (const auto* data = value.get_if<NonTensor>())
      bytes += static_cast<int64_t>(CopiedBytes(*data, 0, std::ssize(data->values())));
  }
  return bytes;
}

Node HeaderOf(const TensorDict& td) {
  const Node& node = Access::Read(td);
  return {.batch_size = node.batch_size,
          .device = node.device,
          .names = node.names,
          .lazy = node.lazy,
          .stack_dim = node.stack_dim,
          .stack_dim_name = node.stack_dim_name};
}

int64_t CountEntries(const TensorDict& td) {
  int64_t count = 1;
  for (const TensorDict& member : td.members()) count += CountEntries(member);
  for (const auto& item : EntriesOf(td).items()) {
    const auto* nested = item.value.get_if<TensorDict>();
    count += nested != nullptr ? CountEntries(*nested) : 1;
  }
  return count;
}

TensorDict WithOwnNodes(const TensorDict& td) {
  Node node = HeaderOf(td);
  for (const TensorDict& member : td.members()) node.members.push_back(WithOwnNodes(member));
  for (const auto& [name, value] : EntriesOf(td).items()) {
    const auto* nested = value.get_if<TensorDict>();
    node.entries.Put(name, nested != nullptr ? WithOwnNodes(*nested) : value);
  }
  return Access::Make(std::move(node));
}

TensorDict EmptyLike(const TensorDict& td) {
  Node node = HeaderOf(td);
  node.members.reserve(td.members().size());
  for (const TensorDict& member : td.members()) node.members.push_back(EmptyLike(member));
  return Access::Make(std::move(node));
}

TensorDict Restack(const TensorDict& model, std::vector<TensorDict> members, int64_t stack_dim) {
  Shape batch_size = members.front().batch_size();
  std::optional<c10::Device> device = members.front().device();
  for (TensorDict& member : members) {
    member.Unlock();
    MergeShape(batch_size, member.batch_size());
    if (member.device() != device) device.reset();
  }
  return Access::Make(
      {.batch_size = Inserted(std::move(batch_size), stack_dim, std::ssize(members)),
       .device = device,
       .lazy = true,
       .stack_dim = stack_dim,
       .stack_dim_name = Access::Read(model).stack_dim_name,
       .members = std::move(members)});
}

absl::Status LockedError() {
  return Error(Reason::kLocked, "the tensordict is locked; unlock it to change it");
}

absl::Status CheckUnlocked(const TensorDict& td) {
  return td.is_locked() ? LockedError() : absl::OkStatus();
}

absl::Status CheckName(std::string_view name) {
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_key_bytes, std::ssize(name), "bytes in a key's name"));
  if (!IsUtf8(name)) return Error(Reason::kInvalidValue, "name ", Quote(name), " is not UTF-8");
  return absl::OkStatus();
}

absl::Status CheckKey(const NestedKey& key) {
  if (key.empty()) return Error(Reason::kKeyNotFound, "a key needs at least one name");
  return CheckDepth(key.size());
}

absl::Status CheckDepth(size_t levels) {
  return CheckLimit(&Limits::max_key_depth, static_cast<int64_t>(levels), "levels of nesting");
}

size_t DepthOf(const TensorDict& td) {
  size_t below = 0;
  for (const TensorDict& member : td.members()) below = std::max(below, DepthOf(member));
  for (const auto& [name, value] : EntriesOf(td).items()) {
    if (const auto* nested = value.get_if<TensorDict>()) below = std::max(below, DepthOf(*nested));
  }
  return below + 1;
}

TensorDict::TensorDict() {
  static const auto* const empty = new std::shared_ptr<Node>(std::make_shared<Node>());
  node_ = *empty;
}

const Shape& TensorDict::batch_size() const { return node_->batch_size; }
int64_t TensorDict::batch_dims() const { return std::ssize(node_->batch_size); }
std::optional<c10::Device> TensorDict::device() const { return node_->device; }
bool TensorDict::is_lazy_stack() const { return node_->lazy; }
int64_t TensorDict::stack_dim() const { return node_->stack_dim; }
absl::Span<const TensorDict> TensorDict::members() const { return node_->members; }

DimNames TensorDict::names() const {
  if (!is_lazy_stack()) return node_->names.empty() ? DimNames(batch_dims()) : node_->names;
  return Inserted(members().empty() ? DimNames(batch_dims() - 1) : members().front().names(),
                  stack_dim(), node_->stack_dim_name);
}

std::string_view KindName(Kind kind) {
  constexpr std::array<std::string_view, 9> kNames = {"tensor",
                                                      "jagged tensor",
                                                      "non-tensor value",
                                                      "non-tensor stack",
                                                      "tensordict",
                                                      "lazy stack",
                                                      "none",
                                                      "list",
                                                      "strided nested tensor"};
  return kNames.at(static_cast<size_t>(kind));
}

Kind Value::kind() const {
  return std::visit(absl::Overload{
                        [](const std::monostate&) { return Kind::kNone; },
                        [](const at::Tensor&) { return Kind::kTensor; },
                        [](const JaggedTensor&) { return Kind::kJaggedTensor; },
                        [](const NonTensor& data) {
                          return data.is_stack() ? Kind::kNonTensorStack : Kind::kNonTensorData;
                        },
                        [](const TensorDict& td) {
                          return td.is_lazy_stack() ? Kind::kLazyStack : Kind::kTensorDict;
                        },
                        [](const List&) { return Kind::kList; },
                        [](const StridedNestedTensor&) { return Kind::kStridedNestedTensor; },
                    },
                    data_);
}

absl::StatusOr<TensorDict> AsTensorDict(const Value& value) {
  if (const auto* td = value.get_if<TensorDict>()) return *td;
  return Error(Reason::kWrongType, "expected a tensordict, got a ", KindName(value.kind()));
}

}  // namespace tdserve
