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

// Tensors that have one dtype and one rank but any shapes, like a torch.strided nested tensor. Get
// returns it for GetAs::kStridedNestedTensor. It cannot be an entry of a TensorDict.
struct StridedNestedTensor {
  std::vector<at::Tensor> tensors;
};

// Holds anything that TensorDict::Set accepts or TensorDict::Get returns; kind() says which. Every
// type of entry converts to a Value implicitly.
//
//   absl::StatusOr<Value> value = td.Get("reward");
//   if (!value.ok()) return value.status();
//   if (const at::Tensor* reward = value->get_if<at::Tensor>()) Use(*reward);
//
// Copies share tensor storage. One object may be read by many threads at once, or changed by one.
class Value {
 public:
  // The result of GetAs::kList: a tensor for each member or row, or a further list for a member
  // that is itself stacked or jagged.
  using List = std::vector<Value>;

  Value() = default;  // None, which is what Get returns for a missing key.
  Value(at::Tensor tensor) : data_(std::move(tensor)) {}
  Value(JaggedTensor jagged) : data_(std::move(jagged)) {}
  Value(NonTensor non_tensor) : data_(std::move(non_tensor)) {}
  Value(TensorDict td) : data_(std::move(td)) {}
  Value(StridedNestedTensor nested) : data_(std::move(nested)) {}
  explicit Value(List list) : data_(std::move(list)) {}

  Kind kind() const;
  bool is_none() const { return data_.index() == 0; }

  // Returns a pointer to the content if it is a T, and otherwise nullptr. T is the parameter type
  // of one of the constructors.
  template <typename T>
  const T* get_if() const {
    return std::get_if<T>(&data_);
  }
  template <typename T>
  T* get_if() {
    return std::get_if<T>(&data_);
  }

  // Returns the content, which must be a T. Throws std::bad_variant_access if it is not.
  template <typename T>
  const T& get() const {
    return std::get<T>(data_);
  }

 private:
  std::variant<std::monostate, at::Tensor, JaggedTensor, NonTensor, TensorDict, List,
               StridedNestedTensor>
      data_;
};

// What Get returns for a missing key, and the form in which it returns ragged data.
struct GetOptions {
  // If set, this is returned for a missing key. Setting it, even to a Value that is none, also
  // makes a key that continues past a tensor count as missing instead of failing.
  std::optional<Value> default_value;
  // Applies to jagged tensors and to the tensors of a lazy stack. Other entries ignore it.
  GetAs as = GetAs::kStored;
  // Used only with GetAs::kPaddedTensor.
  PadOptions padding;
};

// How SplitKeys treats missing keys and nested tensordicts.
struct SplitKeysOptions {
  // Whether a missing key fails with kKeyNotFound.
  bool strict = true;
  // If `strict` is false, a part gets this in place of a missing entry, so it must fit the batch
  // size. If it is none, missing keys are skipped.
  Value default_value;
  // If true, every part has all of the source's nested tensordicts, even those in which it has no
  // leaf. If false, a part has only the parents of its entries, and nested tensordicts that hold no
  // leaf are removed from the last part.
  bool reproduce_struct = false;
};

// The result of TensorDict::GroupBy.
struct Grouped {
  // The distinct values in sorted order; row i is the value of group i. This is a tensor if the
  // grouping entry is one. Otherwise it is a one-dimensional NonTensor stack, whose values are
  // lists if each row of the entry holds several values.
  Value values;
  Groups<TensorDict> groups;
  // For each row of groups.rows(), its position in the source, as int64. It is on the device of the
  // grouping entry, or on the host if that entry is non-tensor data.
  at::Tensor indices;
};

// The result of TensorDict::Pad and RemoteTensorDict::FetchPadded.
struct Padded {
  // The content, with a dense tensor in place of each ragged entry.
  TensorDict values;
  // The lengths before padding, as an int64 tensor on the host under the key of each padded leaf.
  // For a jagged tensor it has the length of each row. For a tensor of a lazy stack it has the size
  // of the first dimension in each member; scalars have no such size, and are left out.
  TensorDict lengths;
};

// The keys of a TensorDict, as returned by TensorDict::Keys. The view stores no keys. It looks at
// the tensordict each time that it is used, and so shows changes made since it was created.
//
//   for (const NestedKey& key : td.Keys({.include_nested = true})) std::cout << key << '\n';
//
// Using the view reads the tensordict: many threads may do so at once, but not while another thread
// changes the tensordict. TensorDict::Keys says how long a view stays valid.
class KeysView {
 public:
  // Goes through a list of the keys that was made by begin(). Later changes to the tensordict
  // neither show in it nor invalidate it.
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

  // Returns the keys that the tensordict has now, filtered and ordered as the KeysOptions say.
  std::vector<NestedKey> List() const;

  // Whether `key` is in the view. This follows Python's tensordict library, and so differs from
  // searching List() in two ways:
  //  - A dense tensordict ignores `leaves_only`, and tests only that the key exists.
  //  - A lazy stack finds a key of two names without `include_nested`, if `leaves_only` is off.
  //
  // Fails with kWrongType if the key has no names.
  absl::StatusOr<bool> Contains(const NestedKey& key) const;

  // Each call of begin() lists the keys again.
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
