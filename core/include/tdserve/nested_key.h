#pragma once

#include <compare>
#include <initializer_list>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tdserve {

// The path to an entry: a list of names, never a joined string. "a.b" and {"a", "b"} differ.
class NestedKey {
 public:
  NestedKey() = default;
  NestedKey(const char* name) : parts_{name} {}
  NestedKey(std::string name) : parts_{std::move(name)} {}
  NestedKey(std::initializer_list<std::string> parts) : parts_(parts) {}
  explicit NestedKey(std::vector<std::string> parts) : parts_(std::move(parts)) {}

  const std::vector<std::string>& parts() const { return parts_; }
  size_t size() const { return parts_.size(); }
  bool empty() const { return parts_.empty(); }
  const std::string& operator[](size_t index) const { return parts_[index]; }

  // Whether this key equals `prefix` or lies under it.
  bool StartsWith(const NestedKey& prefix) const;

  std::string Join(std::string_view separator) const;

  // For messages: "a" or ("a", "b"), with control characters escaped and long names cut.
  std::string ToString() const;

  friend bool operator==(const NestedKey&, const NestedKey&) = default;
  friend std::strong_ordering operator<=>(const NestedKey&, const NestedKey&) = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const NestedKey& key) {
    return Hash::combine(std::move(hash), key.parts_);
  }
  template <typename Sink>
  friend void AbslStringify(Sink& sink, const NestedKey& key) {
    sink.Append(key.ToString());
  }
  friend std::ostream& operator<<(std::ostream& out, const NestedKey& key) {
    return out << key.ToString();
  }

 private:
  std::vector<std::string> parts_;
};

}  // namespace tdserve
