#pragma once

#include <compare>
#include <initializer_list>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tdserve {

// The path to an entry of a TensorDict: one name for each level of nesting. Names are never split
// or joined implicitly, so "a.b" and {"a", "b"} are different keys.
//
//   td.Get("reward");         // A top-level entry.
//   td.Get({"next", "obs"});  // The entry "obs" of the nested tensordict "next".
//
// A name is any UTF-8 text, even the empty string. The constructors check nothing: it is TensorDict
// that refuses a key without names, or one that is not UTF-8 or passes a limit. Keys compare name
// by name, and work with absl::Hash, absl::StrCat and streams. No method changes a key, so many
// threads may use one at once.
class NestedKey {
 public:
  NestedKey() = default;  // Has no names, and so refers to no entry.
  NestedKey(const char* name) : parts_{name} {}
  NestedKey(std::string name) : parts_{std::move(name)} {}
  NestedKey(std::initializer_list<std::string> parts) : parts_(parts) {}
  explicit NestedKey(std::vector<std::string> parts) : parts_(std::move(parts)) {}

  // The names, outermost first. size(), empty() and operator[] refer to this list.
  const std::vector<std::string>& parts() const { return parts_; }
  size_t size() const { return parts_.size(); }
  bool empty() const { return parts_.empty(); }
  const std::string& operator[](size_t index) const { return parts_[index]; }

  // Whether the first names of this key are those of `prefix`. Every key starts with itself.
  bool StartsWith(const NestedKey& prefix) const;

  // Returns the names with `separator` between them. Nothing is escaped.
  std::string Join(std::string_view separator) const;

  // Formats the key for a message, as "a" or ("a", "b"). Control characters are escaped and long
  // names are shortened.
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
