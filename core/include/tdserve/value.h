// IWYU pragma: private, include <tdserve/tensor_dict.h>
#pragma once

#include <iterator>
#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "tdserve/tensor_dict.h"

namespace tdserve {

// Tensors of one rank and any shapes, like a torch.strided nested tensor.
struct StridedNestedTensor {
  std::vector<at::Tensor> tensors;
};

// An entry of a TensorDict, or a result of Get. Copies share storage.
class Value {
 public:
  using List = std::vector<Value>;

  Value() = default;  // None.
  Value(at::Tensor tensor) : data_(std::move(tensor)) {}
  Value(JaggedTensor jagged) : data_(std::move(jagged)) {}
  Value(NonTensor non_tensor) : data_(std::move(non_tensor)) {}
  Value(TensorDict td) : data_(std::move(td)) {}
  Value(StridedNestedTensor nested) : data_(std::move(nested)) {}
  explicit Value(List list) : data_(std::move(list)) {}

  Kind kind() const;
  bool is_none() const { return data_.index() == 0; }

  // Returns null if the value is not a T.
  template <typename T>
  const T* get_if() const {
    return std::get_if<T>(&data_);
  }
  template <typename T>
  T* get_if() {
    return std::get_if<T>(&data_);
  }

  // The value must be a T.
  template <typename T>
  const T& get() const {
    return std::get<T>(data_);
  }

 private:
  std::variant<std::monostate, at::Tensor, JaggedTensor, NonTensor, TensorDict, List,
               StridedNestedTensor>
      data_;
};

struct GetOptions {
  // Returned for a missing key. With one, even a none, a path through a tensor is missing too.
  std::optional<Value> default_value;
  // Ignored for dense tensors, tensordicts and non-tensor data.
  GetAs as = GetAs::kStored;
  PadOptions padding;
};

struct SplitKeysOptions {
  // Whether a missing key is an error. If not, it is filled with `default_value` or, if that is
  // none, skipped.
  bool strict = true;
  Value default_value;
  // Give every part the whole tree of nested tensordicts, and prune none from the remainder.
  bool reproduce_struct = false;
};

struct Grouped {
  // The sorted distinct values: a tensor, or for a non-tensor key a one-dimensional stack, of lists
  // if each row holds several values.
  Value values;
  Groups<TensorDict> groups;
  // For each of groups.rows(), the row that it came from. On the key's device.
  at::Tensor indices;
};

struct Padded {
  TensorDict values;
  // For each padded leaf, on the host: the length of each row of a jagged tensor, or the size of
  // the first dimension in each member of a lazy stack.
  TensorDict lengths;
};

// The keys of a TensorDict as they are when the view is used.
class KeysView {
 public:
  class Iterator {
   public:
    using value_type = NestedKey;
    using difference_type = std::ptrdiff_t;

    const NestedKey& operator*() const { return (*keys_)[position_]; }
    Iterator& operator++() {
      ++position_;
      return *this;
    }
    void operator++(int) { ++position_; }
    bool operator==(std::default_sentinel_t /*end*/) const { return position_ == keys_->size(); }

   private:
    friend class KeysView;
    Iterator(std::shared_ptr<const std::vector<NestedKey>> keys) : keys_(std::move(keys)) {}

    std::shared_ptr<const std::vector<NestedKey>> keys_;
    size_t position_ = 0;
  };

  std::vector<NestedKey> List() const;

  // As in Python, a dense tensordict ignores `leaves_only` here, and a lazy stack finds a key of
  // two names even with neither option set. kWrongType for an empty key.
  absl::StatusOr<bool> Contains(const NestedKey& key) const;

  // Each begin() lists the keys anew, and its iterator owns that list.
  Iterator begin() const { return {std::make_shared<const std::vector<NestedKey>>(List())}; }
  static std::default_sentinel_t end() { return {}; }

 private:
  friend class TensorDict;
  KeysView(std::shared_ptr<const TensorDict> td, KeysOptions options)
      : td_(std::move(td)), options_(std::move(options)) {}

  std::shared_ptr<const TensorDict> td_;
  KeysOptions options_;
};

}  // namespace tdserve
